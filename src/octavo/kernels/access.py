"""Strided operands, and vectors loaded from or stored to them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from octavo.dtypes.elements import Element
from octavo.jit.builder import Span
from octavo.jit.indices import is_constant, offset
from octavo.jit.memory import Pointer
from octavo.jit.values import Index, Vec, join
from octavo.runtime.buffers import Address, View

# An `Address` while a plan is made, and a `Pointer` while a kernel is emitted.
StagedPointer: TypeAlias = Address | Pointer


def emitted(pointer: StagedPointer) -> Pointer:
    """Return a pointer of a kernel that is being emitted."""
    assert isinstance(pointer, Pointer)
    return pointer


@dataclass(frozen=True)
class Access:
    """An operand's first element, and its stride along each of the kernel's axes."""

    pointer: StagedPointer
    strides: tuple[Index, ...] = ()

    @classmethod
    def of(cls, view: View) -> Access:
        return cls(view.address, view.strides)

    @property
    def dtype(self) -> Element:
        return self.pointer.dtype

    def at(self, *coordinates: Index) -> Pointer:
        """Return the element at these coordinates along the leading axes."""
        return emitted(self.pointer) + offset(coordinates, self.strides)

    def within(self, coordinates: Sequence[Index]) -> Access:
        """Return the part at these coordinates, without the leading axes."""
        return Access(self.at(*coordinates), self.strides[len(coordinates) :])


def load_span(first: Pointer, stride: Index, span: Span) -> Vec:
    """Load a span of elements that lie `stride` apart."""
    b, start, lanes, count = first.b, span.start, span.lanes, span.count
    if is_constant(stride, 0):
        return first[0].splat(lanes)
    first += start * stride
    if is_constant(stride, 1):
        return first.load(lanes, count)
    if count is not None:
        staging = b.stack(first.dtype, lanes)
        staging.store(b.constant(0, first.dtype, lanes))
        for lane in b.range(count):
            staging[lane] = first[lane * stride]
        return staging.load(lanes)
    if isinstance(stride, int) and 0 < stride * first.dtype.itemsize <= 16 and stride <= 8:
        # Two loads, the second ending on the last element, so that nothing beyond it is read.
        half = lanes // 2
        low, high = (p.load(half * stride) for p in (first, first + ((half - 1) * stride + 1)))
        order = [lane * stride + (stride - 1) * (lane >= half) for lane in range(lanes)]
        return low.shuffle(order, high)
    return join([first[lane * stride] for lane in range(lanes)])


def store_span(first: Pointer, stride: Index, span: Span, value: Vec) -> None:
    """Store a span of elements `stride` apart."""
    first += span.start * stride
    if is_constant(stride, 1):
        first.store(value, span.count)
        return
    staging = first.b.stack(first.dtype, span.lanes)
    staging.store(value)
    for lane in first.b.range(span.lanes if span.count is None else span.count):
        first[lane * stride] = staging[lane]
