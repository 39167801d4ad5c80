"""Conversions between element types."""

from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np

from octavo.dtypes.bit_fields import BITS
from octavo.dtypes.elements import (
    ANY,
    BOOL,
    NUMBERS,
    Array,
    Element,
    element,
    from_onnx,
    integer_limits,
    is_float,
    is_integer,
    name_of,
    to_onnx,
)
from octavo.errors import InvalidTypeError, InvalidValueError
from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import Undecided, typical
from octavo.graph.expression import Expr, clip
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.build import as_value, call, compute, op
from octavo.ops.core.float_sizes import ratios, truncated
from octavo.ops.core.operands import check_choice, widened
from octavo.ops.core.table import composite, operator

CASTABLE = NUMBERS | BOOL | {"object"}

_SATURATING = frozenset({"float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"})


def saturated(x: Expr, dtype: Element) -> Expr:
    """Convert to a narrow float, with its largest finite value for anything beyond that."""
    import ml_dtypes

    largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    return clip(x if x.dtype == np.float64 else x.cast(np.float32), -largest, largest).cast(dtype)


def cast_to(value: Value, dtype: Any) -> Value:
    """Build a Cast to a NumPy dtype."""
    return op.Cast(value, to=to_onnx(np.dtype(dtype)))


@composite("Cast", CASTABLE)
def cast(input: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    check_choice("round_mode", round_mode, ("up", "down", "nearest"))
    dtype = from_onnx(to)
    name = name_of(dtype)
    if name not in CASTABLE:
        raise InvalidTypeError(f"Cast does not give {dtype}")
    if input.dtype == dtype:
        return input
    if name == "object":
        return call("octavo.FormatNumbers", input)
    if name_of(input.dtype) == "object":
        input = call("octavo.ParseNumbers", input, dtype=_parsed_dtype(dtype))
    if name == "float8_e8m0fnu":
        return call("octavo.PowerOfTwo", input, saturate=saturate, round_mode=round_mode)
    with suppress(Undecided):
        return _cast_sizes(input, dtype)

    convert = saturated if saturate and name in _SATURATING else Expr.cast
    return compute(lambda x: convert(x, dtype), input)


@composite("CastLike", CASTABLE)
def cast_like(
    input: Value, target_type: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return cast(input, to=to_onnx(target_type.dtype), saturate=saturate, round_mode=round_mode)


def _cast_sizes(input: Value, dtype: Element) -> Value:
    """Keep sizes symbolic if the new type ordinarily holds them, or else raise `Undecided`."""
    if dtype.kind == "b" and input.symbolic is not None:
        return op.Not(op.Equal(input, as_value(0, input.dtype)))
    if input.is_constant or dtype not in (np.int32, np.int64):
        raise Undecided(f"the contents of {input!r} as {dtype}")
    sizes = [truncated(r) for r in ratios(input).flat] if is_float(input.dtype) else input.sizes()
    if is_integer(input.dtype) and dtype.itemsize < input.dtype.itemsize:
        low, high = integer_limits(dtype)
        if any(not low <= typical(size) <= high for size in sizes):
            raise Undecided(f"whether {sizes} fit in {dtype}")
        for size in sizes:
            require_at_most(low, size, f"{size} does not fit in {dtype}")
            require_at_most(size, high, f"{size} does not fit in {dtype}")
    return as_value(np.array(sizes, object).reshape(input.shape).tolist(), dtype)


def _parsed_dtype(dtype: Element) -> Element:
    return dtype if is_integer(dtype) else np.dtype(np.float64)


@operator("octavo.FormatNumbers", rule=lambda x: TensorType(np.dtype(object), x.shape))
def format_numbers(x: Array) -> Array:
    """The shortest text that reads back as the same number."""
    if not is_float(x.dtype):
        return x.astype(x.dtype if x.dtype.kind in "iu" else np.int8).astype(str).astype(object)
    text = widened(x).astype(str).astype(object)
    text[np.isnan(x)], text[x == np.inf], text[x == -np.inf] = "NaN", "INF", "-INF"
    return text


@operator("octavo.ParseNumbers", rule=lambda x, *, dtype: TensorType(dtype, x.shape))
def parse_numbers(x: Array, *, dtype: Element) -> Array:
    def parse(text: str | bytes) -> float:
        try:
            number = Decimal(text.decode() if isinstance(text, bytes) else text)
        except InvalidOperation:
            raise InvalidValueError(f"the string {text!r} is not a number") from None
        if not is_integer(dtype):
            return float(number)
        if not number.is_finite() or number.copy_abs() >= 2**64:
            raise InvalidValueError(f"the string {text!r} is outside the range of integers")
        return int(number) % 2**64

    parsed = np.array([parse(text) for text in x.flat], np.uint64 if is_integer(dtype) else dtype)
    return parsed.astype(dtype).reshape(x.shape)


@operator("octavo.PowerOfTwo", rule=lambda x, **_: TensorType(element("float8_e8m0fnu"), x.shape))
def power_of_two(x: Array, *, saturate: int, round_mode: str) -> Array:
    """Round magnitudes to float8e8m0, which is a biased exponent alone, with 255 for NaN."""
    magnitude = np.abs(x.astype(np.float64))
    inside = np.clip(magnitude, 2.0**-127, 2.0**127)
    fraction, exponent = np.frexp(inside)
    carry = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    invalid = np.isnan(magnitude) if saturate else inside != magnitude
    codes = np.where(invalid, 255, exponent + 126 + carry)
    return codes.astype(np.uint8).view(element("float8_e8m0fnu"))


def _bit_cast_rule(input: Value | Array, *, to: int) -> TensorType:
    dtype = from_onnx(to)
    if name_of(dtype) == "object" or BITS[name_of(dtype)] != BITS[name_of(input.dtype)]:
        raise InvalidTypeError(
            f"{input.dtype} cannot be reinterpreted as {dtype}: it takes a number of the same width"
        )
    return TensorType(dtype, input.shape)


@operator("BitCast", ANY - {"object"}, rule=_bit_cast_rule)
def bit_cast(input: Array, *, to: int) -> Array:
    dtype = _bit_cast_rule(input, to=to).dtype
    if dtype.kind == "b":  # A byte above 1 would be neither true nor false to a kernel.
        return input.view(np.uint8) != 0
    if (bits := BITS[name_of(dtype)]) < 8:
        input = np.asarray(input.view(np.uint8) & (2**bits - 1))
    return input.view(dtype)
