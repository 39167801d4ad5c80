"""The most that this machine can do, measured with tiny kernels in the kernel language."""

import ctypes
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from operator import add

import numpy as np

from octavo.jit import targets
from octavo.jit.builder import Builder
from octavo.jit.compile import compile_object, link
from octavo.jit.math import fma
from octavo.jit.memory import Pointer
from octavo.jit.values import LANES, Vec
from octavo.runtime.pool import aligned

I8, U8, I16, I32, F32 = map(np.dtype, "bBhif")
VECTOR_BYTES = 4 * LANES
# A round lasts tens of milliseconds, so that the scheduler has time to spread the threads.
TURNS, BYTES_PER_ROUND, ROUNDS = 30_000_000, 2 * 10**9, 12
STREAMS = 4  # One stream leaves the prefetchers idle part of the time.


def integer_peak(threads: int) -> float:
    """Return 8-bit multiply-adds a second, with the instructions that do the most of them."""
    target = targets.current()

    def step(total: Vec, weights: Vec) -> Vec:
        if target.has_dot:
            return target.dot(total, total.view(target.dot_input), weights.view(I8))
        return (total.view(I16) + target.pair_products(total.view(U8), weights.view(I8))).view(I32)

    return VECTOR_BYTES * _steps_a_second(step, I32, threads)


def float_peak(threads: int) -> float:
    """Return float32 multiply-adds a second."""
    return LANES * _steps_a_second(lambda total, half: fma(total, half, half), F32, threads)


def reading_seconds(size: int, threads: int) -> float:
    """Return the time to read this many bytes again and again, with what help the caches give."""

    def emit(b: Builder) -> None:
        data, length = Pointer.at(b.arguments[0], U8), b.arguments[1]
        totals = [b.variable(b.constant(0, I32, LANES)) for _ in range(STREAMS)]
        for offset in b.range(0, length, VECTOR_BYTES):
            for stream, total in enumerate(totals):
                total.value += (data + offset + stream * length).view(I32).load(LANES)
        b.ret(reduce(add, (total.value for total in totals)).reduce(add))

    length = size // (threads * STREAMS * VECTOR_BYTES) * VECTOR_BYTES
    shares = [aligned(STREAMS * length) for _ in range(threads)]
    for share in shares:
        share.fill(1)  # Pages that were never written are all one page.
    arguments = [(share.ctypes.data, length) for share in shares]
    return _fastest(emit, arguments, repeats=1 + BYTES_PER_ROUND // size)


def _steps_a_second(step: Callable[[Vec, Vec], Vec], dtype: np.dtype, threads: int) -> float:
    """Each result feeds its next step, so that nothing can be hoisted or needs a load. The chains
    fill three quarters of the registers, which hides their latency."""
    chains = targets.current().registers * 3 // 4

    def emit(b: Builder) -> None:
        data = Pointer.at(b.arguments[0], dtype)
        other, *firsts = [(data + i * LANES).load(LANES) for i in range(chains + 1)]
        totals = [b.variable(first) for first in firsts]
        for _ in b.range(b.arguments[1]):
            for total in totals:
                total.value = step(total.value, other)
        b.ret(reduce(add, (total.value.view(I32) for total in totals)).reduce(add))

    data = np.full((chains + 1) * LANES, 0.5, F32)
    return threads * chains * TURNS / _fastest(emit, [(data.ctypes.data, TURNS)] * threads)


def _fastest(
    emit: Callable[[Builder], None], arguments: Sequence[tuple[int, int]], repeats: int = 1
) -> float:
    """Return the least time of a call when all threads make theirs at once, as cores may share."""
    image = compile_object(lambda function: emit(function("peak", 2)), targets.current())
    library = link(image, ["peak"])
    native = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(library["peak"])
    together = threading.Barrier(len(arguments))

    def rounds(own: tuple[int, int]) -> list[tuple[float, float]]:
        spans = []
        for _ in range(ROUNDS):
            together.wait()
            start = time.perf_counter()
            for _ in range(repeats):
                native(*own)
            spans.append((start, time.perf_counter()))
        return spans

    with ThreadPoolExecutor(len(arguments)) as pool:
        starts, ends = np.transpose(list(pool.map(rounds, arguments)), (2, 0, 1))
    return float((ends.max(axis=0) - starts.min(axis=0)).min()) / repeats
