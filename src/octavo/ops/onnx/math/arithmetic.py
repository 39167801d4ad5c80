"""Elementwise arithmetic. Integers are exact and wrap; dividing one by zero is an error."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from octavo.dtypes.elements import BOOL, FLOATS, Array, is_integer
from octavo.errors import DivisionByZeroError, InvalidTypeError
from octavo.graph.expression import Expr, apply, literal, where
from octavo.ops.core import size_arithmetic as sizes
from octavo.ops.core.operands import ARITHMETIC, check_choice
from octavo.ops.core.table import elementwise, operator


@elementwise("Add", ARITHMETIC, symbolic=np.add)
def add(a: Expr, b: Expr) -> Expr:
    return a + b


@elementwise("Sub", ARITHMETIC, symbolic=np.subtract)
def subtract(a: Expr, b: Expr) -> Expr:
    return a - b


@elementwise("Mul", ARITHMETIC, symbolic=np.multiply)
def multiply(a: Expr, b: Expr) -> Expr:
    return a * b


@elementwise("Div", ARITHMETIC, symbolic=sizes.divide)
def divide(a: Expr, b: Expr) -> Expr:
    return a / b


@elementwise("Mod", ARITHMETIC, symbolic=sizes.remainder)
def remainder(a: Expr, b: Expr, *, fmod: int = 0) -> Expr:
    check_choice("fmod", fmod, (0, 1))
    if not is_integer(a.dtype):
        return apply("fmod" if fmod else "mod", a, b)
    rest = a - a / b * b
    if fmod or a.dtype.kind == "u":
        return rest
    return where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)


@operator("octavo.RefuseZeroDivisors", rule=lambda zeros: zeros.type)
def refuse_zero_divisors(zeros: Array) -> Array:
    """Pass a count of zeros on, if it is 0. A division that reads it has to wait for the check."""
    if zeros:
        raise DivisionByZeroError("integer division by zero")
    return zeros


@elementwise("Pow", ARITHMETIC)
def power(x: Expr, y: Expr) -> Expr:
    if y.dtype.name not in ARITHMETIC:
        raise InvalidTypeError(f"Pow does not take an exponent of {y.dtype}")
    if not is_integer(x.dtype):
        return apply("pow", x, y.cast(x.dtype))
    if is_integer(y.dtype):
        return Expr("integer_pow", x.dtype, (x, y))
    whole = apply("equal", apply("floor", y), y) & (apply("abs", y) < 2.0**63)
    rounded = apply("pow", x.cast(np.float64), y.cast(np.float64)).cast(x.dtype)
    return where(whole, power(x, y.cast(np.int64)), rounded)


@elementwise("Neg", ARITHMETIC, symbolic=np.negative)
def negate(x: Expr) -> Expr:
    return -x


@elementwise("Abs", ARITHMETIC, symbolic=sizes.absolute)
def absolute(x: Expr) -> Expr:
    return apply("abs", x)


@elementwise("Sign", ARITHMETIC)
def sign(x: Expr) -> Expr:
    return where(x > 0, literal(1, x.dtype), where(x < 0, -1, x))


@elementwise("Reciprocal", FLOATS)
def reciprocal(x: Expr) -> Expr:
    return 1 / x


@elementwise("Min", ARITHMETIC | BOOL, symbolic=sizes.minimum)
def minimum(first: Expr, *others: Expr) -> Expr:
    return reduce(partial(apply, "min"), others, first)


@elementwise("Max", ARITHMETIC | BOOL, symbolic=sizes.maximum)
def maximum(first: Expr, *others: Expr) -> Expr:
    return reduce(partial(apply, "max"), others, first)


@elementwise("Sum", ARITHMETIC)
def total(first: Expr, *others: Expr) -> Expr:
    return sum(others, first)


@elementwise("Mean", FLOATS)
def mean(first: Expr, *others: Expr) -> Expr:
    return sum(others, first) / (1 + len(others))


@elementwise("Clip", ARITHMETIC, symbolic=sizes.clip)
def clip(input: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    raised = input if min is None else apply("max", input, min)
    return raised if max is None else apply("min", raised, max)


@elementwise("Erf", ARITHMETIC)
def erf(input: Expr) -> Expr:
    """Before opset 13 it also took integers."""
    real = input.cast(np.float64) if is_integer(input.dtype) else input
    return apply("erf", real).cast(input.dtype)


def _primitive(name: str) -> Callable[[Expr], Expr]:
    return lambda x: apply(name, x)


for _name in (
    *("Floor", "Ceil", "Sqrt", "Exp", "Expm1", "Log", "Log1p"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
    *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
):
    elementwise(_name, FLOATS)(_primitive(_name.lower()))
elementwise("Round", FLOATS)(_primitive("rint"))
