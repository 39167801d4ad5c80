"""A binary heap in scratch memory, and the integers that order any numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from octavo.dtypes.elements import Element
from octavo.graph.dims import Index
from octavo.jit.builder import Builder
from octavo.jit.memory import Pointer
from octavo.jit.values import I32, I64, U32, Vec
from octavo.kernels.access import load_span

# So that a position and a 32-bit key fit in one word.
MAX_POSITIONS = 2**31 - 1

Entry = tuple[Vec, ...]


def rank(x: Vec) -> Vec:
    """Return int32 or int64 in the order of the numbers. Zeros are equal, and NaN is highest."""
    signed = np.dtype(f"i{x.dtype.itemsize}")
    limits = np.iinfo(signed)
    if x.dtype.kind == "f":
        bits, infinity = x.view(signed), int(np.array(np.inf, x.dtype).view(signed))
        magnitude = bits & limits.max
        x = (magnitude > infinity).select(limits.max, (bits < 0).select(-magnitude, magnitude))
    elif x.dtype.kind == "u":
        x = x.view(signed) ^ limits.min
    return x.cast(I64 if signed == I64 else I32)


def words_per_entry(dtype: Element) -> int:
    """How many int64 a heap needs for each number of this type."""
    return 2 if dtype.itemsize == 8 else 1


def positions_where(
    first: Pointer, stride: Index, count: Index, test: Callable[[Vec], Vec]
) -> Iterator[Vec]:
    """Loop over the elements that pass a test, which is made a vector at a time."""
    b = first.b
    for span in b.spans(count):
        passed = test(load_span(first, stride, span))
        lanes = b.variable((passed & b.first_lanes(span.used)).bits())
        with b.loop() as proceed_if:
            left = lanes.value
            proceed_if(left.differs(0))
            lanes.value = left & (left - 1)
            yield (~left & (left - 1)).apply("ctpop") + span.start


class Heap:
    """Entries are a key and a position, compared in that order, and the least is on top.

    A position is any int32. `dtype` is that of the numbers whose ranks are the keys.
    """

    def __init__(self, memory: Pointer, dtype: Element) -> None:
        self._b: Builder = memory.b
        self._memory, self._words = memory, words_per_entry(dtype)

    def entry(self, key: Vec, position: Index) -> Entry:
        place = self._b.index(position)
        return (key, place) if self._words == 2 else ((key.cast(I64) << 32) + (place + 2**31),)

    def top(self) -> tuple[Vec, Vec]:
        """Return the key and the position of the least entry."""
        first, *second = self[0]
        if second:
            return first, second[0]
        return (first >> 32).cast(I32), first.cast(U32).cast(I64) - 2**31

    def __getitem__(self, slot: Index) -> Entry:
        return tuple(self._memory[slot * self._words + i] for i in range(self._words))

    def __setitem__(self, slot: Index, entry: Entry) -> None:
        for i, word in enumerate(entry):
            self._memory[slot * self._words + i] = word

    def arrange(self, size: Index) -> None:
        """Make a heap of the entries that have been stored in the first slots."""
        for i in self._b.range(size // 2):
            slot = size // 2 - 1 - i
            self.sink(self[slot], size, slot)

    def sink(self, entry: Entry, size: Index, slot: Index = 0) -> None:
        """Put an entry in place of the one in a slot, and move it down to where it belongs."""
        hole = self._b.variable(slot)
        with self._b.loop() as proceed_if:
            left = hole.value * 2 + 1
            proceed_if(left < size)
            right = (left + 1).at_most(size - 1)
            children = self[left], self[right]
            goes_right = _precedes(children[1], children[0])
            child = tuple(goes_right.select(y, x) for x, y in zip(*children, strict=True))
            proceed_if(_precedes(child, entry))
            self[hole.value] = child
            hole.value = left + goes_right.cast(I64)
        self[hole.value] = entry

    def drop_top(self, size: Index) -> None:
        """Remove the least of `size` entries."""
        self.sink(self[size - 1], size - 1)


def _precedes(x: Entry, y: Entry) -> Vec:
    less = x[0] < y[0]
    return less if len(x) == 1 else less | (x[0].equals(y[0]) & (x[1] < y[1]))
