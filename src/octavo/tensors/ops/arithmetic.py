"""Elementwise arithmetic, comparisons and bit operations, and Python's operators for them."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.dtypes.quantization import checked_integer
from octavo.errors import DivisionByZeroError, InvalidTypeError, InvalidValueError
from octavo.tensors.core.numpy_errors import REFUSALS, refusal
from octavo.tensors.core.tensor import Tensor, method
from octavo.tensors.ops.array_functions import computed, refusing_quantized
from octavo.tensors.ops.dispatch import WEAK, Function
from octavo.tensors.ops.fused import in_one_pass

__all__ = [
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "fmod", "power"),
    *("sub", "mul", "div", "pow", "neg", "minimum", "maximum", "negative", "abs", "sign", "square"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isnan", "isinf"),
    *("isfinite", "logical_and", "logical_or", "logical_xor", "logical_not"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "bitwise_count"),
    *("left_shift", "right_shift", "gcd", "lcm"),
    *("floor", "ceil", "trunc", "round", "sqrt", "exp", "log", "sin", "cos", "tanh"),
]

# The operation that stands for each NumPy ufunc.
UFUNCS: dict[np.ufunc, Function] = {}


def _declared(
    name: str, ufunc: np.ufunc, operator: str = "", *, divides: bool = False, **details: Any
) -> Function:
    def unary(x: Any) -> Any:
        return ufunc(x)

    def binary(a: Any, b: Any) -> Any:
        return ufunc(a, b)

    described: Function = unary if ufunc.nin == 1 else binary
    described.__name__ = described.__qualname__ = name
    described.__doc__ = f"Compute `numpy.{ufunc.__name__}` on tensors."
    engine = _refusing_zero(ufunc) if divides else ufunc
    UFUNCS[ufunc] = computed(operator, operands=ufunc.nin, engine=engine, **details)(described)
    return UFUNCS[ufunc]


def _refusing_zero(ufunc: np.ufunc) -> Function:
    """NumPy raises a flag for a zero divisor, so finding one takes no pass of its own."""
    watched = np.errstate(divide="raise", invalid="raise", over="ignore")(ufunc)

    def divided(a: Array, b: Array) -> Array:
        if type(a) is np.ndarray and a.dtype.kind == "f":
            return ufunc(a, b)
        try:
            return watched(a, b)
        except FloatingPointError:
            if np.result_type(a, b).kind != "f":
                raise DivisionByZeroError(f"{ufunc.__name__}: integer division by zero") from None
        return ufunc(a, b)

    return divided


def _fused(operator: str) -> dict[str, Any]:
    return {"quantized": partial(in_one_pass, operator), "fuses_output": True}


add = _declared("add", np.add, "Add", **_fused("Add"))
sub = subtract = _declared("subtract", np.subtract, "Sub", **_fused("Sub"))
mul = multiply = _declared("multiply", np.multiply, "Mul", **_fused("Mul"))
div = divide = _declared("divide", np.divide, divides=True)
floor_divide = _declared("floor_divide", np.floor_divide, divides=True)
remainder = _declared("remainder", np.remainder, "Mod", divides=True)
fmod = _declared("fmod", np.fmod, divides=True)
pow = power = _declared("power", np.power, "Pow")
minimum = _declared("minimum", np.minimum, "Min")
maximum = _declared("maximum", np.maximum, "Max")
neg = negative = _declared("negative", np.negative, "Neg")
abs = _declared("abs", np.absolute, "Abs")
sign = _declared("sign", np.sign, "Sign")
square = _declared("square", np.square)

# NumPy compares uint64 with signed integers exactly, so these need no common dtype.
equal = _declared("equal", np.equal, "Equal", promotes=False)
not_equal = _declared("not_equal", np.not_equal, promotes=False)
less = _declared("less", np.less, "Less", promotes=False)
less_equal = _declared("less_equal", np.less_equal, "LessOrEqual", promotes=False)
greater = _declared("greater", np.greater, "Greater", promotes=False)
greater_equal = _declared("greater_equal", np.greater_equal, "GreaterOrEqual", promotes=False)
isnan = _declared("isnan", np.isnan, "IsNaN", promotes=False)
isinf = _declared("isinf", np.isinf, "IsInf", promotes=False)
isfinite = _declared("isfinite", np.isfinite, promotes=False)
logical_and = _declared("logical_and", np.logical_and, "And", promotes=False)
logical_or = _declared("logical_or", np.logical_or, "Or", promotes=False)
logical_xor = _declared("logical_xor", np.logical_xor, "Xor", promotes=False)
logical_not = _declared("logical_not", np.logical_not, "Not", promotes=False)

bitwise_and = _declared("bitwise_and", np.bitwise_and, "BitwiseAnd", quantized=refusing_quantized)
bitwise_or = _declared("bitwise_or", np.bitwise_or, "BitwiseOr", quantized=refusing_quantized)
bitwise_xor = _declared("bitwise_xor", np.bitwise_xor, "BitwiseXor", quantized=refusing_quantized)
bitwise_not = _declared("bitwise_not", np.invert, "BitwiseNot", quantized=refusing_quantized)
bitwise_count = _declared(
    "bitwise_count", np.bitwise_count, quantized=refusing_quantized, promotes=False
)
left_shift = _declared("left_shift", np.left_shift, quantized=refusing_quantized)
right_shift = _declared("right_shift", np.right_shift, quantized=refusing_quantized)
gcd = _declared("gcd", np.gcd, quantized=refusing_quantized)
lcm = _declared("lcm", np.lcm, quantized=refusing_quantized)

floor = _declared("floor", np.floor, "Floor")
ceil = _declared("ceil", np.ceil, "Ceil")
trunc = _declared("trunc", np.trunc)
sqrt = _declared("sqrt", np.sqrt, "Sqrt")
exp = _declared("exp", np.exp, "Exp")
log = _declared("log", np.log, "Log")
sin = _declared("sin", np.sin, "Sin")
cos = _declared("cos", np.cos, "Cos")
tanh = _declared("tanh", np.tanh, "Tanh")


@computed("Round")
def round(x: Array, decimals: int = 0) -> Array:
    """Round half to even."""
    if x.dtype.kind not in "iu":
        return np.round(x, decimals)
    if checked_integer(decimals, "decimals") >= 0:
        return x.copy()
    # NumPy would go through float64. Past twenty digits, every integer rounds to zero.
    unit, wide = 10 ** min(-decimals, 20), np.dtype(f"{x.dtype.kind}8")
    if unit // 2 > np.iinfo(wide).max:
        return np.zeros_like(x)
    halves, rest = np.divmod(x.reshape(-1).astype(wide), unit // 2)
    upward = (halves & 1 == 1) & ((rest > 0) | (halves & 2 == 2))
    return (((halves >> 1) + upward) * (unit // 2) * 2).astype(x.dtype).reshape(x.shape)


def attach_operator(name: str, function: Function, ufunc: np.ufunc | None = None) -> None:
    """Give tensors `a + b`, `b + a` and `a += b`. A `ufunc` can write straight into `a`."""

    def in_place(a: Tensor, b: Any) -> Any:
        if a._quantization is not None:
            return NotImplemented  # Python then binds the name to the float32 result.
        alike = type(b) is Tensor and b._dtype is a._dtype
        if ufunc and a._dtype.is_native and (alike or type(b) in WEAK):
            try:
                ufunc(a._data, b._data if alike else b, a._data)
            except REFUSALS as error:
                raise refusal(function.__name__, error) from error
        else:
            a[...] = _storable(function(a, b), a)
        return a

    method(f"__{name}__")(function)
    method(f"__r{name}__")(lambda b, a: function(a, b))
    method(f"__i{name}__")(in_place)


def _storable(result: Tensor, target: Tensor) -> Tensor:
    if not np.can_cast(result._dtype.working, target._dtype.working, "same_kind"):
        raise InvalidTypeError(
            f"a result of {result._dtype.name} cannot be stored in place in {target._dtype.name}; "
            "assign it to a new name"
        )
    if result.shape != target.shape:
        raise InvalidValueError(
            f"a result of shape {list(result.shape)} cannot be stored in {list(target.shape)}"
        )
    return result


def _equality(function: Function) -> Function:
    """Leave what is not numbers to Python, which then asks the other side."""

    def compare(a: Tensor, b: Any) -> Any:
        numeric = hasattr(b, "__array__") or isinstance(b, (int, float, list, tuple))
        return function(a, b) if numeric else NotImplemented

    return compare


attach_operator("add", add, np.add)
attach_operator("sub", subtract, np.subtract)
attach_operator("mul", multiply, np.multiply)
attach_operator("and", bitwise_and, np.bitwise_and)
attach_operator("or", bitwise_or, np.bitwise_or)
attach_operator("xor", bitwise_xor, np.bitwise_xor)
attach_operator("lshift", left_shift, np.left_shift)
attach_operator("rshift", right_shift, np.right_shift)
# These can fail part of the way through, so they write only a finished result.
attach_operator("truediv", divide)
attach_operator("floordiv", floor_divide)
attach_operator("mod", remainder)
attach_operator("pow", power)

_METHODS: dict[tuple[str, ...], Function] = {
    ("__eq__",): _equality(equal),
    ("__ne__",): _equality(not_equal),
    ("__lt__",): less,
    ("__le__",): less_equal,
    ("__gt__",): greater,
    ("__ge__",): greater_equal,
    ("__neg__", "neg"): negative,
    ("__pos__",): lambda x: x.copy(),
    ("__abs__",): abs,
    ("__invert__",): bitwise_not,
    ("__divmod__",): lambda a, b: (floor_divide(a, b), remainder(a, b)),
    ("__rdivmod__",): lambda b, a: (floor_divide(a, b), remainder(a, b)),
    ("__contains__",): lambda x, value: bool(equal(x, value).any()),
    ("sub",): subtract,
    ("mul",): multiply,
    ("div",): divide,
    ("pow",): power,
}
for _names, _function in _METHODS.items():
    method(*_names)(_function)
