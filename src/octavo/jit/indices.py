"""Arithmetic on an `Index` that its operators do not cover. It serves while planning too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast, overload

from octavo.graph import dims
from octavo.graph.dims import Index, Size
from octavo.jit.values import Vec

if TYPE_CHECKING:
    from octavo.jit.builder import Builder


@overload
def min_size(a: Vec, b: Index) -> Vec: ...
@overload
def min_size(a: Index, b: Index) -> Index: ...
def min_size(a: Index, b: Index) -> Index:
    if isinstance(a, Vec):
        return a.at_most(b)
    return b.at_most(a) if isinstance(b, Vec) else dims.minimum(planned(a), planned(b))


@overload
def max_size(a: Vec, b: Index) -> Vec: ...
@overload
def max_size(a: Index, b: Index) -> Index: ...
def max_size(a: Index, b: Index) -> Index:
    if isinstance(a, Vec):
        return a.at_least(b)
    return b.at_least(a) if isinstance(b, Vec) else dims.maximum(planned(a), planned(b))


def planned(index: Index) -> Size:
    """Return an index of a kernel that is being planned, and so holds no generated value."""
    assert not isinstance(index, Vec)
    return cast("Size", index)


def is_constant(index: Index, value: int) -> bool:
    """Whether an index is compiled in as this value."""
    return isinstance(index, int) and index == value


def is_at_least(index: Index, bound: int) -> Vec | bool:
    """Compare in generated code, or at once if the index is compiled in."""
    assert isinstance(index, Vec | int)
    return index >= bound


def unravel(index: Index, shape: Sequence[Index]) -> list[Index]:
    """Split a flat position into one coordinate for each axis."""
    coordinates: list[Index] = []
    for size in reversed(shape[1:]):
        coordinates.append(index % size)
        index = index // size
    return [index, *reversed(coordinates)][: len(shape)]


def offset(coordinates: Sequence[Index], strides: Sequence[Index]) -> Index:
    total: Index = 0
    for coordinate, stride in zip(coordinates, strides, strict=False):
        if not is_constant(stride, 0) and not is_constant(coordinate, 0):
            total = coordinate * stride + total
    return total


class Odometer:
    """Walks through the consecutive positions of a shape without dividing."""

    def __init__(self, b: Builder, shape: Sequence[Index], first: Index) -> None:
        self._b, self._shape = b, shape
        self._position = [b.variable(b.index(x)) for x in unravel(first, shape)]

    @property
    def position(self) -> list[Vec]:
        return [variable.value for variable in self._position]

    def advance(self, steps: Vec | int = 1) -> None:
        """Go on along the last axis, at most to the start of its next turn."""
        carry = self._b.index(steps)
        for position, size in zip(self._position[:0:-1], self._shape[:0:-1], strict=True):
            if not is_constant(size, 1):
                moved = position.value + carry
                position.value = (moved < size).select(moved, 0)
                carry = self._b.index(moved >= size)
        self._position[0].value += carry
