"""Worker threads. They are Python threads that wait in native code, without the GIL."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import TooLargeError
from octavo.jit import cache as code_cache
from octavo.jit import targets
from octavo.jit.targets.target import Target
from octavo.runtime import frame

_pools: dict[int, Pool] = {}


class Pool:
    """`threads - 1` workers, which the active runs share. With more runs than one, as many
    workers sleep as keep the callers and the rest within `threads` cores.

    `resting` has a function for each worker that is asleep or not yet started, which rouses it.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._memory = aligned(8 * frame.queue_words(threads))
        self._queue, self.queue = self._memory.data.cast("q"), self._memory.ctypes.data
        self.reset()

    def reset(self) -> None:
        """Begin with no workers, as a forked process must."""
        self._memory[:] = 0
        self._queue[frame.THREADS], self._queue[frame.YIELD] = self.threads, _yield_function()
        self._workers: list[threading.Thread] = []
        self.resting: dict[int, Callable[[], None]] = {
            number: partial(self._start, number) for number in range(1, self.threads)
        }

    def wake(self) -> None:
        """Rouse a worker for a run that is about to start. That one rouses the others."""
        for number in range(1, self.threads - self._queue[frame.ACTIVE]):
            if self._rouse(number):
                return

    def close(self) -> None:
        self._queue[frame.CLOSED] = 1
        for number in range(1, self.threads):
            self._rouse(number)
        for worker in filter(threading.Thread.is_alive, self._workers):
            worker.join(timeout=1)

    def _rouse(self, number: int) -> bool:
        if rouse := self.resting.pop(number, None):
            rouse()
        return rouse is not None

    def _start(self, number: int) -> None:
        if self._queue[frame.CLOSED]:
            return
        worker = threading.Thread(target=self._serve, args=(number,), name="octavo", daemon=True)
        self._workers.append(worker)
        with suppress(RuntimeError):  # The system has no more threads; the others do its share.
            worker.start()

    def _serve(self, number: int) -> None:
        work, queue, alarm = native("octavo_work"), self._queue, threading.Lock()
        alarm.acquire()
        while not queue[frame.CLOSED]:
            for other in range(number + 1, self.threads + 1 - max(1, queue[frame.ACTIVE])):
                self._rouse(other)
            work(ctypes.c_void_p(self.queue), number)
            self.resting[number] = alarm.release
            # A run or the closing may have begun as this thread left, and not seen it asleep.
            if queue[frame.CLOSED] or 0 < queue[frame.ACTIVE] <= self.threads - number:
                self._rouse(number)
            alarm.acquire()


def pool_of(threads: int) -> Pool:
    """Return the pool that all sessions with this many threads share."""
    return _pools.get(threads) or _pools.setdefault(threads, Pool(threads))


@cache
def native(name: str) -> Callable[..., int]:
    """Return a function of the entry point's module, which takes a pointer and then C ints.

    Declaring the arguments' types would double the cost of a call.
    """
    key = load_entry_point(targets.current())
    return ctypes.CFUNCTYPE(ctypes.c_int)(code_cache.address(key, name))


def load_entry_point(target: Target) -> str:
    """Make sure that the entry point's module is compiled, and return its key."""

    def generate(function: Any) -> None:
        from octavo.runtime.entry_point import generate

        generate(function)

    key = code_cache.key_of("entry point", target)
    code_cache.load(key, generate, target)
    return key


def aligned(size: int, allocate: Callable[..., Array] = np.empty) -> Array:
    """Return bytes that start on a cache line."""
    try:
        memory = allocate(size + 128, np.uint8)
    except MemoryError:
        raise TooLargeError(f"this process cannot get {size:,} bytes of memory") from None
    start = -memory.ctypes.data % 128
    return memory[start : start + size]


@cache
def _yield_function() -> int:
    if sys.platform == "win32":
        return ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value or 0
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0


@atexit.register
def _close_pools() -> None:
    """Let workers leave native code before the interpreter frees it."""
    for pool in _pools.values():
        pool.close()


def _reset_pools() -> None:
    for pool in _pools.values():
        pool.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pools)
