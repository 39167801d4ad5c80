"""A plan: what to run for a model, as plain data that holds for every size of its inputs.

A size is an index into the table that `Plan.sizes` computes. An address is a *base*, which is a
word of the run's frame, and a size that is the offset from it in bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from octavo.graph.dims import symbol
from octavo.runtime.sizes import SizeProgram

# The symbols that a run's caller sets, beside those of the inputs' shapes: the number of threads,
# each one's second-level cache or 0 if that is not known, and the unused capacity of the KV caches
# that come in and of those that go out, in rows. The first two decide only how work is divided.
THREADS, CACHE_BYTES = symbol("thread count"), symbol("cache bytes")
SPARE_ROWS = (symbol("spare rows in"), symbol("spare rows out"))
SETTINGS = (THREADS, CACHE_BYTES, *SPARE_ROWS)

# A KV cache grows along this axis. The last rows of each head's storage belong to the kernel that
# appends, which records there how many rows hold tokens.
ROWS_AXIS, RECORD_ROWS = 2, 2


class Tensor(NamedTuple):
    """Where a tensor lies. Its strides count bytes."""

    dtype: str
    base: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Summary(NamedTuple):
    """What a step does, for people. `results` are the model's own values that it produces."""

    kind: str
    arithmetic: str
    name: str
    reason: str
    shape: tuple[int, ...]
    multiply_adds: int
    results: tuple[tuple[str, Tensor], ...]


class NativeStep(NamedTuple):
    """A kernel's key in the code cache, and a base and a size for each of its arguments."""

    summary: Summary
    code: str
    tasks: int
    cycles: int
    slots: tuple[int, ...]


class HostStep(NamedTuple):
    """Python code, `Plan.functions[function]`, which computes arrays from arrays."""

    summary: Summary
    function: int
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


class JumpStep(NamedTuple):
    """Go on at step `target`, unless there is a `condition`, a base and a size, that is true."""

    summary: Summary
    target: int
    condition: tuple[int, ...]


@dataclass
class Plan:
    """`inputs` has each input's shape, and `settings` the size that each of `SETTINGS` is. The
    first sizes are the symbols, and `symbols` has the input and axis that give each. The settings
    count there as the input after the last.

    The plan holds only if no size in `guards` is negative. The frame's bases are the arena, then
    `constants`, then the inputs and the outputs. The arena has `zeroed_bytes` that each run clears,
    the buffers up to `scratch_start`, and then each thread's scratch memory.
    """

    inputs: list[tuple[int, ...]]
    settings: list[int]
    symbols: list[tuple[int, int]]
    guards: list[int]
    sizes: SizeProgram
    outputs: list[tuple[str, tuple[int, ...]]]
    steps: list[NativeStep | HostStep | JumpStep]
    zeroed_bytes: int
    scratch_start: int
    scratch_stride: int
    arena_bytes: int
    constants: list[Any]
    functions: list[Any]
    # The input and the output of each KV cache that may grow in place.
    caches: Sequence[tuple[int, int]] = ()
    # The inputs of one element whose value is a symbol. It counts as a last axis of their shapes.
    scalars: Sequence[int] = ()

    def kernels(self) -> list[str]:
        """Return the keys of the kernels, in the order of the frame's `CODE`."""
        return list(dict.fromkeys(s.code for s in self.steps if isinstance(s, NativeStep)))
