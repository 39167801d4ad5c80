"""Emit elementwise expressions. Each primitive agrees with its definition in `graph.primitives`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from octavo.dtypes.elements import Element, integer_limits, is_integer, name_of
from octavo.graph.expression import Expr, literal, transform, walk
from octavo.graph.memoizing import memoized
from octavo.graph.primitives import ROW_REDUCTIONS
from octavo.jit import angles, math, narrow_floats, wide_math
from octavo.jit.builder import Builder
from octavo.jit.targets.target import Target
from octavo.jit.values import F16, F32, F64, I8, I32, LANES, Vec

Known = dict[Expr, Vec]


def maximum(x: Vec, y: Vec) -> Vec:
    """Return the larger value, or NaN if either is."""
    return x.differs(x).select(x, x.at_least(y)) if x.dtype.kind == "f" else x.at_least(y)


def minimum(x: Vec, y: Vec) -> Vec:
    """Return the smaller value, or NaN if either is."""
    return x.differs(x).select(x, x.at_most(y)) if x.dtype.kind == "f" else x.at_most(y)


def _divide(x: Vec, y: Vec) -> Vec:
    return x / y if x.dtype.kind == "f" else x // y


def _floored_remainder(x: Vec, y: Vec) -> Vec:
    """For a positive divisor."""
    rest = x % y
    return (rest < 0).select(rest + y, rest)


def _shift(move: Callable[[Vec, Vec], Vec], x: Vec, count: Vec) -> Vec:
    """A count outside the width shifts everything out, where LLVM leaves the result undefined."""
    last = 8 * x.dtype.itemsize - 1
    inside = (count >= 0) & (count <= last)
    moved = move(x, inside.select(count, last))
    return inside.select(moved, move(moved, x.b.constant(1, x.dtype)))


_ANY_TYPE: dict[str, Callable[..., Vec]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "neg": operator.neg,
    "abs": abs,
    "min": minimum,
    "max": maximum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "where": Vec.select,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Vec.equals,
    # Only `prepare` makes these. Each is one instruction, and gives its second argument for NaN.
    "at_least": Vec.at_least,
    "at_most": Vec.at_most,
}
_FLOAT32: dict[str, Callable[..., Vec]] = {
    "fma": math.fma,
    "floor": math.floor,
    "ceil": math.ceil,
    "rint": math.round_even,
    "sqrt": lambda x: x.apply("sqrt"),
    "exp": math.exp,
    "log": math.log,
    "pow": wide_math.power,
    "sin": wide_math.sin,
    "cos": wide_math.cos,
    "tan": wide_math.tan,
    "asin": angles.asin,
    "acos": angles.acos,
    "atan": angles.atan,
    "tanh": math.tanh,
    "erf": math.erf,
    "reciprocal": lambda x: 1.0 / x,
}
_FLOAT64_TOO = ("floor", "ceil", "rint", "sqrt")
_INTEGERS: dict[str, Callable[..., Vec]] = {
    "mod": _floored_remainder,
    "fmod": lambda x, y: wide_math.remainder(x, y) if x.dtype == F32 else x % y,
    "shift_left": partial(_shift, operator.lshift),
    "shift_right": partial(_shift, operator.rshift),
}
_PRIMITIVES = _ANY_TYPE | _FLOAT32 | _INTEGERS
_COSTLY = {"div": 4, "sqrt": 4, "exp": 16, "log": 24, "tanh": 18, "erf": 18}
_COSTLY |= {"sin": 48, "cos": 48, "tan": 100, "pow": 100, "asin": 28, "acos": 28, "atan": 22}


@memoized
def obstacle(root: Expr, target: Target) -> str:
    """Say why no kernel can compute an expression, or return an empty string."""
    for expr in walk([root]):
        dtypes = [expr.dtype, *(argument.dtype for argument in expr.arguments)]
        if expr.op in ("operand", "cast") and _is_sub_byte(dtypes[-1]):
            dtypes[-1] = I8  # It is widened as soon as it is loaded.
        if expr.op != "literal" and F64 not in dtypes:  # They compute in float32.
            dtypes = [F16 if name_of(d) == "bfloat16" else d for d in dtypes]
        if odd := [d for d in dtypes if d.kind not in "biu" and d not in (F16, F32, F64)]:
            return f"kernels do not compute in {odd[0]}"
        if expr.op in ("operand", "literal"):
            continue
        if F16 in dtypes:
            fine = expr.op == "cast" and F64 not in dtypes and target.has_fma
        elif expr.op == "quantize":
            fine = dtypes[1] == F32 and expr.dtype.itemsize <= 4
        elif expr.op in ("div", "mod", "fmod") and expr.dtype.kind != "f":
            fine = _is_positive(expr.arguments[1])
        elif expr.op in _INTEGERS:
            fine = expr.dtype.kind in "iu" or (expr.op, expr.dtype) == ("fmod", F32)
        elif expr.op in _FLOAT32:
            fine = expr.dtype == F32 or (expr.dtype == F64 and expr.op in _FLOAT64_TOO)
        elif expr.dtype.kind == "b":
            fine = expr.op == "cast" or expr.op in set(_ANY_TYPE) - {"add", "sub", "neg"}
        else:
            fine = expr.op == "cast" or expr.op in _ANY_TYPE or expr.op in ROW_REDUCTIONS
        if not fine:
            return f"kernels have no {expr.op} in {dtypes[-1]}"
    return ""


def _is_positive(expr: Expr) -> bool:
    if expr.op == "max":
        return any(map(_is_positive, expr.arguments))
    return expr.op == "literal" and expr.payload > 0


def _is_sub_byte(dtype: Element) -> bool:
    return is_integer(dtype) and dtype.kind not in "iu"


@memoized
def cost(root: Expr) -> int:
    """Estimate the vector instructions that an expression takes."""
    return sum(_COSTLY.get(expr.op, 1) for expr in walk([root]) if expr.arguments)


@memoized
def prepare(root: Expr) -> Expr:
    """Rewrite an expression so that it is cheaper to emit. Only the last bit of a softmax or a
    normalization may change, and it changes alike on every target."""

    def change(expr: Expr) -> Expr:
        if expr.op in ("min", "max"):
            x, bound = expr.arguments
            if bound.op == "literal" and bound.payload == bound.payload:
                return Expr("at_most" if expr.op == "min" else "at_least", x.dtype, (bound, x))
        if expr.op == "add" and expr.dtype == F32:
            for x, other in (expr.arguments, expr.arguments[::-1]):
                if x.op == "mul" and any(map(_is_normalized, x.arguments)):
                    return Expr("fma", F32, (*x.arguments, other))
        if expr.op == "div" and expr.dtype == F32 and _is_norm(*expr.arguments):
            return expr.arguments[0] * Expr("reciprocal", F32, expr.arguments[1:])
        if expr.op == "quantize" and expr.dtype.itemsize == 4:
            # Only float64 holds the sum exactly. The cast saturates, but would make 0 of NaN.
            x, zero_point = expr.arguments
            shifted = Expr("rint", F32, (x,)).cast(F64) + zero_point.cast(F64)
            lowest = literal(integer_limits(expr.dtype)[0], F64)
            return Expr("at_least", F64, (shifted, lowest)).cast(expr.dtype)
        if expr.op == "quantize":
            # The bounds are arguments, so that they are computed outside the loops.
            x, zero_point = expr.arguments
            low, high = (end - zero_point.cast(F32) for end in integer_limits(expr.dtype))
            clamped = Expr("at_most", F32, (Expr("at_least", F32, (x, low)), high))
            return Expr(
                "quantize", expr.dtype, (x, zero_point, clamped + math.ROUNDER), expr.payload
            )
        return _without_round_trip(expr)

    return transform([root], change)[0]


def _is_norm(x: Expr, divisor: Expr) -> bool:
    """Whether a row is divided by its standard deviation, or exponentials by their sum."""
    if divisor.op == "sqrt":
        return any(part.op == "row_sum" for part in walk([divisor]))
    shifted = x.op == "exp" and any(part.op == "row_max" for part in walk([x]))
    return shifted and divisor.op == "row_sum" and divisor.arguments == (x,)


def _is_normalized(x: Expr) -> bool:
    return x.op == "mul" and x.arguments[1].op == "reciprocal"


def _without_round_trip(expr: Expr) -> Expr:
    """Turn `float(quantize(x, z) - z)` into clamping and rounding, which stay in float32."""
    if expr.dtype != F32 or expr.op != "cast":
        return expr
    inner = expr.arguments[0]
    subtracts = inner.op == "sub" and inner.dtype == I32
    quantized = _uncast(inner.arguments[0] if subtracts else inner)
    if quantized.op != "quantize":
        return expr
    _, zero_point, rounded = quantized.arguments
    taken = _uncast(inner.arguments[1]) if subtracts else literal(0, zero_point.dtype)
    return rounded - math.ROUNDER if taken is zero_point else expr


def _uncast(expr: Expr) -> Expr:
    """Look through a conversion to int32, which loses nothing of a quantized value."""
    return expr.arguments[0] if expr.op == "cast" and expr.dtype == I32 else expr


class Evaluator:
    """Emits each part of an expression at the outermost point where its inputs are known."""

    def __init__(
        self, b: Builder, root: Expr, lanes: int = LANES, others: Sequence[Expr] = ()
    ) -> None:
        self._b, self._lanes = b, lanes
        self.root = prepare(root)
        self.roots = [self.root, *map(prepare, others)]
        self.order = walk(self.roots)
        self.operands = {expr.payload: expr for expr in self.order if expr.op == "operand"}

    def advance(self, known: Known, operands: Mapping[int, Vec] | None = None) -> Known:
        """Return `known` with these operands and with all that can then be computed."""
        known = known | {self.operands[i]: value for i, value in (operands or {}).items()}
        for expr in self.order:
            waits = expr.op == "operand" or expr.op in ROW_REDUCTIONS
            if expr not in known and not waits and all(a in known for a in expr.arguments):
                known[expr] = self.emit(expr, [known[a] for a in expr.arguments])
        return known

    def emit(self, expr: Expr, arguments: list[Vec]) -> Vec:
        if expr.op == "literal":
            return self._b.constant(expr.payload, expr.dtype, self._lanes)
        if expr.op == "cast":
            return _cast(arguments[0], expr.dtype)
        if expr.op == "quantize":
            return _quantize(*arguments, fits_int32=bool(expr.payload))
        return _PRIMITIVES[expr.op](*arguments)


def _cast(x: Vec, dtype: Element) -> Vec:
    if _is_sub_byte(x.dtype):
        low, high = integer_limits(x.dtype)
        x = ((x.view(I8) - low) & (high - low)) + low
    if name_of(x.dtype) == "bfloat16":
        x = narrow_floats.from_bfloat16(x)
    if name_of(dtype) == "bfloat16":
        return narrow_floats.to_bfloat16(x.cast(F32)).view(dtype)
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.cast(dtype)
    x = x.cast(F32) if x.dtype == F16 else x
    wide = dtype if dtype.itemsize >= 4 else I32
    low, high = integer_limits(wide)
    below_high = float(np.nextafter(x.dtype.type(high + 1), 0))
    inside = x.at_least(low).at_most(below_high).cast(wide)
    return x.differs(x).select(0, (x >= high + 1).select(high, inside)).cast(dtype)


def _quantize(x: Vec, zero_point: Vec, rounded: Vec, *, fits_int32: bool) -> Vec:
    narrow = zero_point.dtype.itemsize == 1
    packed = x.b.target.to_bytes(x, zero_point, fits_int32=fits_int32) if narrow else None
    return rounded.view(I32).cast(zero_point.dtype) + zero_point if packed is None else packed
