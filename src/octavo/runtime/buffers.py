"""Memory as a plan sees it: buffers whose sizes may be symbolic, and strided views of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from octavo.dtypes.elements import Element
from octavo.graph.dims import Shape, Size, product, typical

Kind = Literal["arena", "zeroed", "constant", "input", "output"]


@dataclass(eq=False)
class Buffer:
    """`size` bytes. A zeroed buffer is cleared before each run; a constant has its `source`.
    One that has a `home` takes no memory of its own, but lies there."""

    size: Size
    kind: Kind = "arena"
    source: Any = None
    home: Address | None = None

    @property
    def owner(self) -> Buffer:
        return self.home.buffer.owner if self.home else self


@dataclass(frozen=True)
class Address:
    """A place in a buffer, `offset` elements in. A kernel receives it as a pointer."""

    buffer: Buffer
    offset: Size
    dtype: Element


@dataclass(frozen=True)
class View:
    """A tensor in a buffer. Strides count elements, and are 0 along a broadcast axis."""

    address: Address
    shape: Shape
    strides: Shape

    @classmethod
    def dense(
        cls, dtype: Element, shape: Shape, order: Sequence[int] | None = None, kind: Kind = "arena"
    ) -> View:
        """Return a view of a new buffer, with its axes laid out outermost first in `order`."""
        buffer = Buffer(product(shape) * dtype.itemsize, kind)
        return cls(Address(buffer, 0, dtype), shape, dense_strides(shape, order))

    @property
    def dtype(self) -> Element:
        return self.address.dtype

    @property
    def buffer(self) -> Buffer:
        return self.address.buffer

    def order(self) -> list[int]:
        """Return the axes from outermost to innermost. One of length 1 stays with its neighbour."""
        keys: list[float] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            placed = size != 1 and stride != 0
            keys.append(-abs(typical(stride)) if placed else keys[-1] if keys else -float("inf"))
        return sorted(range(len(keys)), key=keys.__getitem__)

    def is_unit(self, axis: int) -> bool:
        """Whether neighbours along an axis are neighbours in memory."""
        return self.shape[axis] == 1 or self.strides[axis] == 1

    def is_contiguous(self) -> bool:
        return [stride for _, (stride,) in merge_axes(self.shape, [self.strides])] in ([], [1])

    def transpose(self, order: Sequence[int]) -> View:
        shape, strides = (
            tuple(sizes[axis] for axis in order) for sizes in (self.shape, self.strides)
        )
        return View(self.address, shape, strides)

    def broadcast_to(self, shape: Shape) -> View:
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return View(self.address, shape, (*[0] * (len(shape) - len(own)), *own))

    def window(self, axis: int, first: Size, length: Size, step: int = 1) -> View:
        """Return `length` positions along an axis."""
        shape, strides = list(self.shape), list(self.strides)
        address = replace(self.address, offset=self.address.offset + first * strides[axis])
        shape[axis], strides[axis] = length, strides[axis] * step
        return View(address, tuple(shape), tuple(strides))

    def reshape(self, shape: Shape) -> View | None:
        """Return the same elements in another shape, if that needs no copy."""
        if 0 in shape:
            return View(self.address, shape, dense_strides(shape))
        runs = merge_axes(self.shape, [self.strides])
        strides: list[Size] = []
        covered: Size = 1
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            if not runs:
                return None
            length, (stride,) = runs[-1]
            strides.append(stride * covered)
            covered = covered * size
            if covered == length:
                runs.pop()
                covered = 1
        # Element counts are equal, so a single run is used up however its length is written.
        whole = not runs or len(merge_axes(self.shape, [self.strides])) == 1
        return View(self.address, shape, tuple(reversed(strides))) if whole else None

    def as_bits(self) -> View:
        """Return the view as a type that stands for all of its width, so that they share
        kernels."""
        bits = np.dtype({1: "u1", 2: "u2", 4: "f4", 8: "u8"}[self.dtype.itemsize])
        return replace(self, address=replace(self.address, dtype=bits))


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = 0 if shape[axis] == 1 else step
        step = step * shape[axis]
    return tuple(strides)


def merge_axes(shape: Shape, strides: Sequence[Shape]) -> list[tuple[Size, Shape]]:
    """Merge neighbouring axes that every operand steps through evenly, and drop those of length 1.

    Return each remaining axis as its length and the operands' strides along it.
    """
    merged: list[tuple[Size, Shape]] = []
    for axis, size in enumerate(shape):
        steps = tuple(operand[axis] for operand in strides)
        if size == 1:
            continue
        if merged and merged[-1][1] == tuple(step * size for step in steps):
            size = merged.pop()[0] * size
        merged.append((size, steps))
    return merged
