"""Typed scalars and vectors whose Python operators emit LLVM IR.

Integer arithmetic wraps and floats follow IEEE 754 strictly: no flag ever loosens either.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from octavo.dtypes.elements import Element
from octavo.graph.dims import Index as Index

if TYPE_CHECKING:
    from octavo.jit.builder import Builder

# Vectors are this long on every target, which is why float sums are the same everywhere.
LANES = 16

BOOL, I8, U8, I16, U16, I32, U32, I64, F16, F32, F64 = map(np.dtype, "?bBhHiIqefd")


Number: TypeAlias = "Index | float"
_Operator: TypeAlias = Callable[["Vec", Number], "Vec"]


@cache
def llvm_type(dtype: Element, lanes: int = 1) -> str:
    """Return the register type. float16 is held as its bits, so that moving it needs no support."""
    scalar = {F32: "float", F64: "double", BOOL: "i1"}.get(dtype, f"i{8 * dtype.itemsize}")
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def llvm_constant(values: Any, dtype: Element, lanes: int) -> str:
    """Return the text of one number in every lane, or of a sequence with a number for each."""
    if isinstance(values, list | tuple | range):
        scalar = llvm_type(dtype)
        return "<" + ", ".join([f"{scalar} {_number(value, dtype)}" for value in values]) + ">"
    text = _number(values, dtype)
    return text if lanes == 1 else f"splat ({llvm_type(dtype)} {text})"


def _number(value: float, dtype: Element) -> str:
    if dtype.kind != "f":
        return str(int(value))
    if dtype == F16:
        return str(np.float16(value).view(U16))
    return "0x" + struct.pack(">d", dtype.type(value)).hex()


@cache
def _mask(order: tuple[int, ...]) -> str:
    return f"<{len(order)} x i32> {llvm_constant(order, I32, len(order))}"


def _arithmetic(
    real: str, signed: str, unsigned: str = "", neutral: int | None = None
) -> tuple[_Operator, _Operator]:
    """Return an operator and its reflection. The `neutral` integer emits nothing on the right."""
    names, commutes = {"f": real, "i": signed}, signed in ("add", "mul")

    def forward(x: Vec, other: Number) -> Vec:
        if type(other) is int and other == neutral and x.dtype.kind != "f":
            return x
        a, b = x.paired(other)
        name = names.get(a.dtype.kind, unsigned or signed)
        return a.like(a.b.emit(f"{name} {a.type} {a.ir}, {b.ir}"))

    def reflected(x: Vec, other: Number) -> Vec:
        return forward(x, other) if commutes else forward(x.paired(other)[1], x)

    return forward, reflected


def _comparison(real: str, signed: str, unsigned: str) -> Callable[[Vec, Number], Vec]:
    names = {"f": f"fcmp {real}", "i": f"icmp {signed}"}

    def compare(x: Vec, other: Number) -> Vec:
        a, b = x.paired(other)
        name = names.get(a.dtype.kind) or f"icmp {unsigned}"
        return a.like(a.b.emit(f"{name} {a.type} {a.ir}, {b.ir}"), BOOL)

    return compare


class Vec:
    """A value of `lanes` elements; one lane is a scalar, and spreads to match a vector.

    `ir` is its text as an operand: the name of a register, or a constant.
    """

    __slots__ = ("b", "dtype", "halves", "ir", "lanes", "scalar", "type")

    def __init__(self, b: Builder, ir: str, dtype: Element, lanes: int = 1) -> None:
        self.b, self.ir, self.dtype, self.lanes = b, ir, dtype, lanes
        self.type = llvm_type(dtype, lanes)
        # What this was joined from, which saves instructions when it is taken apart again.
        self.halves: tuple[Vec, ...] = ()
        # What this repeats in every lane, which LLVM loses sight of in a long vector.
        self.scalar: Vec | None = None

    def like(self, ir: str, dtype: Element | None = None) -> Vec:
        return Vec(self.b, ir, self.dtype if dtype is None else dtype, self.lanes)

    @property
    def typed(self) -> str:
        return f"{self.type} {self.ir}"

    @property
    def is_zero(self) -> bool:
        """Whether this is an integer vector that is known to be all zeros."""
        return self.ir.endswith(" 0)")

    def paired(self, other: Number) -> tuple[Vec, Vec]:
        """Return this value and another with one dtype and one length."""
        if not isinstance(other, Vec):
            return self, self.b.constant(other, self.dtype, self.lanes)
        if other.dtype != self.dtype:
            raise TypeError(f"{self.dtype} and {other.dtype} need a cast")
        if other.lanes == self.lanes:
            return self, other
        lanes = max(self.lanes, other.lanes)
        return self.splat(lanes), other.splat(lanes)

    __add__, __radd__ = _arithmetic("fadd", "add", neutral=0)
    __sub__, __rsub__ = _arithmetic("fsub", "sub", neutral=0)
    __mul__, __rmul__ = _arithmetic("fmul", "mul", neutral=1)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "")
    # These two truncate, so they are Python's only for operands that are not negative.
    __floordiv__, __rfloordiv__ = _arithmetic("", "sdiv", "udiv", neutral=1)
    __mod__, __rmod__ = _arithmetic("", "srem", "urem")
    __and__, __rand__ = _arithmetic("", "and")
    __or__, __ror__ = _arithmetic("", "or")
    __xor__, __rxor__ = _arithmetic("", "xor")
    __lshift__, __rlshift__ = _arithmetic("", "shl", neutral=0)
    __rshift__, __rrshift__ = _arithmetic("", "ashr", "lshr", neutral=0)
    __lt__, __le__ = _comparison("olt", "slt", "ult"), _comparison("ole", "sle", "ule")
    __gt__, __ge__ = _comparison("ogt", "sgt", "ugt"), _comparison("oge", "sge", "uge")
    equals, differs = _comparison("oeq", "eq", "eq"), _comparison("une", "ne", "ne")

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known in Python; use Builder.when or select")

    def __neg__(self) -> Vec:
        return self.like(self.b.emit(f"fneg {self.typed}")) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Vec:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __abs__(self) -> Vec:
        if self.dtype.kind == "f":
            return self.apply("fabs")
        return (self < 0).select(-self, self) if self.dtype.kind == "i" else self

    def apply(self, intrinsic: str, *others: Number) -> Vec:
        """Call an LLVM intrinsic whose operands and result all have this value's type."""
        lanes = max(x.lanes for x in (self, *others) if isinstance(x, Vec))
        first = self.splat(lanes)
        operands = [first.typed, *(first.paired(other)[1].typed for other in others)]
        name = f"llvm.{intrinsic}.{first.suffix}"
        return first.like(self.b.intrinsic(name, first.type, operands))

    @property
    def suffix(self) -> str:
        """How LLVM spells this type in an intrinsic's name."""
        scalar = llvm_type(self.dtype)
        scalar = {"float": "f32", "double": "f64"}.get(scalar, scalar)
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def select(self, chosen: Number, otherwise: Number) -> Vec:
        """Choose by this condition. Two Python integers are indices."""
        if isinstance(chosen, Vec):
            x, y = chosen.paired(otherwise)
        elif isinstance(otherwise, Vec):
            y, x = otherwise.paired(chosen)
        else:
            x, y = self.b.constant(chosen, I64).paired(otherwise)
        x, y = (v.splat(max(self.lanes, v.lanes)) for v in (x, y))
        return x.like(self.b.emit(f"select {self.typed}, {x.typed}, {y.typed}"))

    def at_least(self, bound: Number) -> Vec:
        """Return the larger of the two; if either is NaN, the bound."""
        if self.dtype.kind == "f":
            return (self > bound).select(self, bound)
        return self.apply("smax" if self.dtype.kind == "i" else "umax", bound)

    def at_most(self, bound: Number) -> Vec:
        """Return the smaller of the two; if either is NaN, the bound."""
        if self.dtype.kind == "f":
            return (self < bound).select(self, bound)
        return self.apply("smin" if self.dtype.kind == "i" else "umin", bound)

    def cast(self, dtype: Element) -> Vec:
        """Convert as C does. A float must fit the integer type that it becomes."""
        source = self.dtype
        if source == dtype:
            return self
        if F16 in (source, dtype):
            return self._cast_half(dtype)
        if dtype == BOOL:
            return self.differs(0)
        if source.kind == "f" and dtype.kind == "f":
            convert = "fpext" if dtype == F64 else "fptrunc"
        elif source.kind == "f":
            convert = "fptosi" if dtype.kind == "i" else "fptoui"
        elif dtype.kind == "f":
            if source.itemsize < 4:
                return self.cast(I32).cast(dtype)
            convert = "sitofp" if source.kind == "i" else "uitofp"
        elif dtype.itemsize < source.itemsize:
            convert = "trunc"
        else:
            convert = "sext" if source.kind == "i" else "zext"
        return self._converted(convert, dtype, self.lanes)

    def _cast_half(self, dtype: Element) -> Vec:
        emit, half = self.b.emit, "half" if self.lanes == 1 else f"<{self.lanes} x half>"
        if self.dtype == F16:
            narrow = emit(f"bitcast {self.typed} to {half}")
            wide = emit(f"fpext {half} {narrow} to {llvm_type(F32, self.lanes)}")
            return self.like(wide, F32).cast(dtype)
        narrow = emit(f"fptrunc {self.cast(F32).typed} to {half}")
        return self.like(emit(f"bitcast {half} {narrow} to {llvm_type(F16, self.lanes)}"), F16)

    def view(self, dtype: Element) -> Vec:
        """Reinterpret the bits, across widths too."""
        return self._converted("bitcast", dtype, self.lanes * self.dtype.itemsize // dtype.itemsize)

    def _converted(self, instruction: str, dtype: Element, lanes: int) -> Vec:
        result = llvm_type(dtype, lanes)
        same = result == self.type
        ir = self.ir if same else self.b.emit(f"{instruction} {self.typed} to {result}")
        return Vec(self.b, ir, dtype, lanes)

    def bits(self) -> Vec:
        """Return an index whose bits are the lanes of this condition."""
        packed = self.b.emit(f"bitcast {self.typed} to i{self.lanes}")
        if self.lanes < 64:
            packed = self.b.emit(f"zext i{self.lanes} {packed} to i64")
        return Vec(self.b, packed, I64)

    def splat(self, lanes: int = LANES) -> Vec:
        if self.lanes == lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"{self.lanes} lanes do not match {lanes}")
        repeated = self.shuffle([0] * lanes)
        repeated.scalar = self
        return repeated

    def shuffle(self, order: Sequence[int], other: Vec | None = None) -> Vec:
        """Pick lanes; those past this vector's end come from `other`."""
        if len(order) == 1:
            return self[order[0]]
        unused = f"<{self.lanes} x {llvm_type(self.dtype)}> undef"
        second = unused if other is None else other._as_vector()
        ir = self.b.emit(f"shufflevector {self._as_vector()}, {second}, {_mask(tuple(order))}")
        return Vec(self.b, ir, self.dtype, len(order))

    def __getitem__(self, lanes: int | slice) -> Vec:
        if isinstance(lanes, slice):
            order, half = range(self.lanes)[lanes], self.lanes // 2
            if self.scalar is not None:
                return self.scalar.splat(len(order))
            if self.halves and order in (range(half), range(half, self.lanes)):
                return self.halves[order.start > 0]
            return self if order == range(self.lanes) else self.shuffle(order)
        if self.lanes == 1:
            return self
        return Vec(self.b, self.b.emit(f"extractelement {self.typed}, i32 {lanes}"), self.dtype)

    def reduce(self, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        """Combine the lanes into a scalar by halves, in an order that no target changes."""
        half = self.lanes // 2
        return combine(self[:half], self[half:]).reduce(combine) if half else self

    def _as_vector(self) -> str:
        if self.lanes > 1:
            return self.typed
        vector = f"<1 x {self.type}>"
        return f"{vector} {self.b.emit(f'insertelement {vector} undef, {self.typed}, i32 0')}"


class Multiple(Vec):
    """A size that is known only at run time, but is known to be a multiple of `unit`."""

    __slots__ = ("unit",)

    def __init__(self, size: Vec, unit: int) -> None:
        super().__init__(size.b, (size & -(unit & -unit)).ir, size.dtype)
        self.unit = unit

    def __mul__(self, other: Number) -> Vec:
        result = Vec.__mul__(self, other)
        return Multiple(result, self.unit * other) if isinstance(other, int) and other else result

    def __mod__(self, other: Number) -> Any:
        return 0 if isinstance(other, int) and self.unit % other == 0 else Vec.__mod__(self, other)


class Small(Vec):
    """An index from 0 to 2**31, such as a task's number. It divides in 32 bits, which is quicker on
    older processors and spares LLVM a branch for that."""

    __slots__ = ()

    def __init__(self, index: Vec) -> None:
        super().__init__(index.b, index.ir, I64)

    def __floordiv__(self, other: Number) -> Vec:
        return self._divided(Vec.__floordiv__, other)

    def __mod__(self, other: Number) -> Vec:
        return self._divided(Vec.__mod__, other)

    def _divided(self, divide: _Operator, divisor: Number) -> Vec:
        if isinstance(divisor, Vec):
            divisor = divisor.at_most(2**32 - 1).cast(U32)
        else:
            divisor = min(cast("int", divisor), 2**32 - 1)
        return Small(divide(self.cast(U32), divisor).cast(I64))


def join(parts: Sequence[Vec]) -> Vec:
    """Concatenate vectors."""
    if len(parts) == 1:
        return parts[0]
    if (scalar := parts[0].scalar) is not None and all(x.scalar is scalar for x in parts):
        return scalar.splat(sum(x.lanes for x in parts))
    middle = (len(parts) + 1) // 2
    left, right = join(parts[:middle]), join(parts[middle:])
    width = max(left.lanes, right.lanes)
    order = [*range(left.lanes), *range(width, width + right.lanes)]
    whole = widen(left, width).shuffle(order, widen(right, width))
    whole.halves = (left, right) if left.lanes == right.lanes else ()
    return whole


def widen(x: Vec, lanes: int) -> Vec:
    """Lengthen a vector with zeros."""
    if x.lanes == lanes:
        return x
    order = [min(lane, x.lanes) for lane in range(lanes)]
    return x.shuffle(order, x.b.constant(0, x.dtype, x.lanes))


def interleave(parts: Sequence[Vec]) -> Vec:
    """Return the first lane of each part, then the second of each, and so on."""
    lanes = parts[0].lanes
    return join(parts).shuffle([p * lanes + i for i in range(lanes) for p in range(len(parts))])


def zip_groups(x: Vec, y: Vec) -> list[Vec]:
    """Interleave the low halves of each 128 bits, and the high halves."""
    group = 16 // x.dtype.itemsize
    low = [i - i % group + i % group // 2 + i % 2 * x.lanes for i in range(x.lanes)]
    return [x.shuffle([i + half for i in low], y) for half in (0, group // 2)]


def deinterleave(x: Vec, ways: int) -> list[Vec]:
    """Undo `interleave`. LLVM would gather each of many narrow parts by itself, at twice the cost
    of interleaving them all again and again, 128 bits at a time, until they come apart."""
    lanes, group = x.lanes // ways, 16 // x.dtype.itemsize
    if ways < 4 or ways % 2 or group < 8 or lanes % group:
        return [x[part::ways] for part in range(ways)] if ways > 1 else [x]
    places = [(start, i) for start in range(0, lanes, group) for i in range(group)]
    rows = [
        x.shuffle([start * ways + row * group + i for start, i in places]) for row in range(ways)
    ]
    for _ in range(group.bit_length() - 1):
        pairs = zip(rows[: ways // 2], rows[ways // 2 :], strict=True)
        rows = [half for pair in pairs for half in zip_groups(*pair)]
    return rows


def transpose(rows: Sequence[Vec]) -> list[Vec]:
    """Transpose a square. Swapping one index bit at a time needs only the cheapest shuffles."""
    rows, size = list(rows), len(rows)
    if size * rows[0].dtype.itemsize <= 16:
        # Within 128 bits, interleaving the halves of two rows is one instruction everywhere.
        for _ in range(size.bit_length() - 1):
            zipped = map(interleave, zip(rows[: size // 2], rows[size // 2 :], strict=True))
            rows = [half for both in zipped for half in (both[:size], both[size:])]
        return rows
    for bit in (1 << level for level in range(size.bit_length() - 1)):
        low = [size + lane - bit if lane & bit else lane for lane in range(size)]
        high = [size + lane if lane & bit else lane + bit for lane in range(size)]
        for i in (i for i in range(size) if not i & bit):
            x, y = rows[i], rows[i + bit]
            rows[i], rows[i + bit] = x.shuffle(low, y), x.shuffle(high, y)
    return rows
