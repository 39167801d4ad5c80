"""Pointers and variables of the kernel language."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from octavo.dtypes.elements import Element
from octavo.jit.values import BOOL, I64, U8, Index, Number, Vec, llvm_type, widen

if TYPE_CHECKING:
    from octavo.jit.builder import Builder, Span


class Pointer:
    """The address of elements of one dtype. Adding to it counts elements.

    A load or store with a `count` touches only that many lanes, and the rest load as zero.
    """

    __slots__ = ("b", "dtype", "ir")

    def __init__(self, b: Builder, ir: str, dtype: Element) -> None:
        self.b, self.ir, self.dtype = b, ir, dtype

    @classmethod
    def at(cls, address: Vec, dtype: Element) -> Pointer:
        return cls(address.b, address.b.emit(f"inttoptr {address.typed} to ptr"), dtype)

    @property
    def address(self) -> Vec:
        return Vec(self.b, self.b.emit(f"ptrtoint ptr {self.ir} to i64"), I64)

    def view(self, dtype: Element) -> Pointer:
        return Pointer(self.b, self.ir, dtype)

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        unit, count = 8 * self.dtype.itemsize, self.b.index(offset).ir
        moved = self.b.emit(f"getelementptr i{unit}, ptr {self.ir}, i64 {count}")
        return Pointer(self.b, moved, self.dtype)

    def __getitem__(self, offset: Index) -> Vec:
        return (self + offset).load(1)

    def __setitem__(self, offset: Index, value: Number) -> None:
        scalar = value if isinstance(value, Vec) else self.b.constant(value, self.dtype)
        (self + offset).store(scalar)

    def load(self, lanes: int, count: Index | None = None) -> Vec:
        b, dtype = self.b, self.dtype
        if dtype == BOOL:
            return self.view(U8).load(lanes, count).differs(0)
        if count is None:
            loaded = b.emit(f"load {llvm_type(dtype, lanes)}, ptr {self.ir}, align 1")
            return Vec(b, loaded, dtype, lanes)
        if isinstance(count, int):
            return widen(self.load(count), lanes) if count else b.constant(0, dtype, lanes)
        zeros = b.constant(0, dtype, lanes)
        if dtype.itemsize in b.target.masked_sizes:
            if lanes != _maskable(lanes):
                return self.load(_maskable(lanes), count)[:lanes]
            operands = [f"ptr {self.ir}", b.first_lanes(count, lanes).typed, zeros.typed]
            name = f"llvm.masked.load.{zeros.suffix}.p0"
            return zeros.like(b.intrinsic(name, zeros.type, operands))
        staging = b.stack(dtype, lanes)
        staging.store(zeros)
        for lane in b.range(count):
            staging[lane] = self[lane]
        return staging.load(lanes)

    def store(self, value: Vec, count: Index | None = None) -> None:
        b = self.b
        if value.dtype != self.dtype:
            raise TypeError(f"cannot store {value.dtype} as {self.dtype}")
        if value.dtype == BOOL:
            self.view(U8).store(value.cast(U8), count)
        elif count is None:
            b.write(f"store {value.typed}, ptr {self.ir}, align 1")
        elif isinstance(count, int):
            if count:
                self.store(value[:count])
        elif value.dtype.itemsize in b.target.masked_sizes:
            value = widen(value, _maskable(value.lanes))
            operands = [value.typed, f"ptr {self.ir}", b.first_lanes(count, value.lanes).typed]
            b.intrinsic(f"llvm.masked.store.{value.suffix}.p0", "void", operands)
        else:
            staging = b.stack(value.dtype, value.lanes)
            staging.store(value)
            for lane in b.range(count):
                self[lane] = staging[lane]

    def copy_from(self, source: Pointer, count: Index) -> None:
        """Copy elements. A known count ends with one overlapping move instead of a tail."""
        target, source, size = self.view(U8), source.view(U8), count * self.dtype.itemsize
        if not isinstance(size, int):
            for span in self._spans(count):
                elements = (source.view(self.dtype) + span.start).load(span.lanes, span.count)
                (self + span.start).store(elements, span.count)
        elif size:
            width = min(64, 1 << (size.bit_length() - 1))
            whole = size - size % width
            for offset in (range if whole <= 256 else self.b.range)(0, whole, width):
                (target + offset).store((source + offset).load(width))
            if size > whole:
                width = 1 << (size - whole - 1).bit_length()
                (target + (size - width)).store((source + (size - width)).load(width))

    def fill(self, value: Vec, count: Index) -> None:
        for span in self._spans(count):
            (self + span.start).store(value.splat(span.lanes), span.count)

    def _spans(self, count: Index) -> Iterator[Span]:
        """Cover elements with the widest moves that need no tail, if any do."""
        widths = [size // self.dtype.itemsize for size in (64, 32, 16)]
        exact = (n for n in widths if isinstance(rest := count % n, int) and not rest)
        return self.b.spans(count, lanes=next(exact, widths[0]))

    def prefetch(self, *, to_write: bool = False, level: int = 2) -> None:
        """Start reading this line into the cache of this level; any address is harmless."""
        operands = [f"ptr {self.ir}", f"i32 {int(to_write)}", f"i32 {4 - level}", "i32 1"]
        self.b.intrinsic("llvm.prefetch.p0", "void", operands)

    def acquire(self) -> Vec:
        kind, size = llvm_type(self.dtype), self.dtype.itemsize
        loaded = self.b.emit(f"load atomic {kind}, ptr {self.ir} acquire, align {size}")
        return Vec(self.b, loaded, self.dtype)

    def release(self, value: Vec) -> None:
        size = self.dtype.itemsize
        self.b.write(f"store atomic {value.typed}, ptr {self.ir} release, align {size}")

    def atomic(self, operation: str, value: Vec) -> Vec:
        """Apply an `atomicrmw` operation, and return what was there before."""
        text = f"atomicrmw {operation} ptr {self.ir}, {value.typed} acq_rel"
        return value.like(self.b.emit(text))

    def compare_and_swap(self, expected: Vec, value: Vec) -> Vec:
        """Store a value if the expected one is there, and return what was there before."""
        operands = f"ptr {self.ir}, {expected.typed}, {value.typed}"
        pair = self.b.emit(f"cmpxchg {operands} acq_rel acquire")
        return value.like(self.b.emit(f"extractvalue {{{value.type}, i1}} {pair}, 0"))


def _maskable(lanes: int) -> int:
    """Round up to a power of two. LLVM builds any other mask a bit at a time."""
    return 1 << (lanes - 1).bit_length()


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    __slots__ = ("_block", "_last", "_slot")

    def __init__(self, first: Vec) -> None:
        self._last = first
        self._slot = first.b.allocate(first.type)
        self.value = first

    @property
    def value(self) -> Vec:
        last = self._last
        if last.b.block == self._block:  # No branch lies between here and the assignment.
            return last
        return last.like(last.b.emit(f"load {last.type}, ptr {self._slot}"))

    @value.setter
    def value(self, value: Number) -> None:
        b = self._last.b
        self._last, self._block = self._last.paired(value)[1], b.block
        b.write(f"store {self._last.typed}, ptr {self._slot}")


class InMemory:
    """Stands in for a `Variable` for which there is no register."""

    def __init__(self, place: Pointer, first: Vec) -> None:
        self._place, self._lanes = place, first.lanes
        place.store(first)

    @property
    def value(self) -> Vec:
        return self._place.load(self._lanes)

    @value.setter
    def value(self, value: Vec) -> None:
        self._place.store(value)
