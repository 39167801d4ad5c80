"""The checksum of a weights file. It finds accidents and mix-ups, and is not a signature.

Every open reads the whole file, and SHA-256 would take several times as long as a first run.
This is the round of XXH64 on four lanes. It is one-to-one, so any change to a single word shows.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import numpy as np

from octavo.dtypes.elements import Array
from octavo.jit import targets
from octavo.jit.builder import Builder
from octavo.jit.compile import compile_object, link
from octavo.jit.memory import Pointer
from octavo.jit.values import I64, U8, Vec

WORDS = 4
_PRIMES = (0x9E3779B185EBCA87 - 2**64, 0xC2B2AE3D27D4EB4F - 2**64)


def emit_checksum(b: Builder, start: Vec, size: Vec, result: Pointer) -> None:
    lanes = [b.variable(size + lane) for lane in range(WORDS)]

    def absorb(words: Pointer) -> None:
        for position, lane in enumerate(lanes):
            mixed = lane.value + words[position] * _PRIMES[1]
            lane.value = mixed.apply("fshl", mixed, 31) * _PRIMES[0]

    whole, contents = size - size % (8 * WORDS), Pointer.at(start, U8)
    for offset in b.range(0, whole, 8 * WORDS):
        absorb((contents + offset).view(I64))
    tail = b.stack(U8, 8 * WORDS)
    tail.store((contents + whole).load(8 * WORDS, size - whole))
    absorb(tail.view(I64))
    for position, lane in enumerate(lanes):
        result[position] = lane.value


def checksum_of(contents: Array) -> list[int]:
    """Run the library's code here, on an array of bytes."""

    def generate(function: Callable[[str, int], Builder]) -> None:
        b = function("octavo_checksum", 3)
        start, size, result = b.arguments
        emit_checksum(b, start, size, Pointer.at(result, I64))
        b.ret(0)

    code = link(compile_object(generate, targets.named("generic")), ["octavo_checksum"])
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(code["octavo_checksum"])
    result = np.empty(WORDS, np.int64)
    function(contents.ctypes.data, contents.size, result.ctypes.data)
    return result.tolist()
