"""A plan's sizes for the shapes of its inputs, as the native entry point works them out."""

from __future__ import annotations

import ctypes
import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array, Element, element
from octavo.errors import TooLargeError
from octavo.runtime import frame
from octavo.runtime.limits import cache_bytes, physical_memory
from octavo.runtime.plan import Plan
from octavo.runtime.pool import native, pool_of
from octavo.runtime.table import plan_table

Shapes = tuple[tuple[int, ...], ...]
Output = tuple[tuple[int, ...], Element]

_BINDINGS_KEPT = 256
_Header = ctypes.c_int64 * frame.FRAME_HEADER


@dataclass(slots=True, eq=False)
class Binding:
    """A plan's sizes for one set of input shapes. `words` are those shapes as the frame takes them.

    `with_capacity` has the bindings that differ from this one only in the KV caches' spare rows.
    """

    sizes: array[int]
    shapes: Shapes
    words: array[int]
    outputs: Sequence[Output]
    output_bytes: int
    memory: int
    shared: bool
    with_capacity: dict[tuple[int, int], Binding]

    def new_outputs(self) -> list[Array]:
        return allocate_outputs(self.outputs)


class Bindings(dict[Shapes, Binding | None]):
    """The binding for any input shapes, or None if the plan does not hold for them."""

    def __init__(self, plan: Plan, threads: int) -> None:
        self._plan, self._threads, self._queue = plan, threads, pool_of(threads).queue
        self.table, self._run = plan_table(plan), native("octavo_run")
        self._no_sizes = array("q", [0] * len(plan.sizes.initial))
        # A decoder has new shapes on every call, so what its layers have in common is done once.
        outputs = Counter(plan.outputs)
        self._output_types = [
            (picker(indices), element(name), element(name).itemsize * count)
            for (name, indices), count in outputs.items()
        ]
        self._each_output = picker(list(map(list(outputs).index, plan.outputs)))

    def __missing__(self, shapes: Shapes) -> Binding | None:
        if len(self) >= _BINDINGS_KEPT:
            self.clear()
        binding = self[shapes] = self._bind(shapes, self.shape_words(shapes))
        return binding

    def with_spare_rows(self, binding: Binding, spare_rows: tuple[int, int]) -> Binding:
        if spare_rows not in binding.with_capacity:
            resized = self._bind(binding.shapes, binding.words[:-2] + array("q", spare_rows))
            assert resized, "no guard depends on the spare rows"
            binding.with_capacity[spare_rows] = resized
        return binding.with_capacity[spare_rows]

    def shape_words(self, shapes: Iterable[Sequence[int]]) -> array[int]:
        words: list[int] = []
        for shape in (*shapes, (self._threads, cache_bytes(), 0, 0)):
            words.append(len(shape))
            words += shape
        return array("q", words)

    def work_out(self, words: array[int]) -> tuple[int, array[int], bool]:
        """Return the status, the sizes and whether the run is worth sharing among threads."""
        header = self.header(words, sizes := self._no_sizes[:])
        return self._run(header), sizes, bool(header[frame.SHARED])

    def header(self, words: array[int], sizes: array[int]) -> ctypes.Array[ctypes.c_int64]:
        """Return a frame with which the entry point only works out `sizes` from `words`."""
        header = _Header()
        header[frame.TABLE], header[frame.SIZES] = address_of(self.table), address_of(sizes)
        header[frame.SHAPES], header[frame.SHAPE_WORDS] = words.buffer_info()
        header[frame.QUEUE] = self._queue
        header[frame.ARENA_BYTES] = -(2**63)  # With too little memory, nothing runs.
        return header

    def _bind(self, shapes: Shapes, words: array[int]) -> Binding | None:
        status, sizes, shared = self.work_out(words)
        if status == frame.SHAPES_DO_NOT_FIT:
            return None
        if status == frame.SIZES_OVERFLOW:
            raise _too_large(shapes, "make sizes of more than 64 bits")
        outputs, output_bytes = [], 0
        for shape_in, dtype, bytes_each in self._output_types:
            outputs.append((shape := shape_in(sizes), dtype))
            output_bytes += bytes_each * math.prod(shape)
        memory = sizes[self._plan.arena_bytes]
        if (needed := memory + output_bytes) > physical_memory():
            limit = f"this machine has {physical_memory():,}"
            raise _too_large(shapes, f"need {needed:,} bytes, but {limit}")
        if status == frame.STEP_TOO_LONG:
            raise _too_large(shapes, "make too long a step")
        return Binding(
            sizes, shapes, words, self._each_output(outputs), output_bytes, memory, shared, {}
        )


def guard_values(plan: Plan, shapes: Sequence[Sequence[int]]) -> list[int]:
    """Return the sizes that must not be negative if the plan is to hold for these shapes."""
    bindings = Bindings(plan, 1)
    _, sizes, _ = bindings.work_out(bindings.shape_words(shapes))
    return [sizes[index] for index in plan.guards]


def allocate_outputs(outputs: Iterable[Output]) -> list[Array]:
    arrays = []
    try:
        for shape, dtype in outputs:  # For a few, this takes half the time of `starmap`.
            arrays.append(np.empty(shape, dtype))
    except MemoryError as error:
        raise TooLargeError(f"there is no memory for an output: {error}") from None
    return arrays


def address_of(words: array[int]) -> int:
    return words.buffer_info()[0]


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Return `itemgetter(*positions)`, but one that gives a tuple however few they are."""
    if len(positions) > 1:
        return itemgetter(*positions)
    if not positions:
        return lambda _: ()
    (position,) = positions
    return lambda items: (items[position],)


def _too_large(shapes: Shapes, cause: str) -> TooLargeError:
    return TooLargeError(f"inputs of shapes {[*map(list, shapes)]} {cause}; use smaller ones")
