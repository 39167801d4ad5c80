"""Comparisons, selection, and operations on truth values and bits."""

import numpy as np

from octavo.dtypes.elements import BOOL, FLOATS
from octavo.graph.expression import Expr, apply, where
from octavo.ops.core import size_arithmetic as sizes
from octavo.ops.core.operands import ARITHMETIC, BYTE_INTEGERS, check_choice
from octavo.ops.core.table import elementwise

ORDERED = ARITHMETIC | BOOL


@elementwise("Equal", symbolic=sizes.equal)
def equal(a: Expr, b: Expr) -> Expr:
    return apply("equal", a, b)


@elementwise("Less", ORDERED, symbolic=sizes.less)
def less(a: Expr, b: Expr) -> Expr:
    return a < b


@elementwise("Greater", ORDERED, symbolic=lambda a, b: sizes.less(b, a))
def greater(a: Expr, b: Expr) -> Expr:
    return a > b


@elementwise("LessOrEqual", ORDERED, symbolic=lambda a, b: 1 - sizes.less(b, a))
def less_or_equal(a: Expr, b: Expr) -> Expr:
    return a <= b


@elementwise("GreaterOrEqual", ORDERED, symbolic=lambda a, b: 1 - sizes.less(a, b))
def greater_or_equal(a: Expr, b: Expr) -> Expr:
    return a >= b


@elementwise("IsNaN", FLOATS)
def is_nan(x: Expr) -> Expr:
    return ~apply("equal", x, x)


@elementwise("IsInf", FLOATS)
def is_infinite(x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    if detect_negative and detect_positive:
        return apply("equal", apply("abs", x), np.inf)
    if detect_negative or detect_positive:
        return apply("equal", x, np.inf if detect_positive else -np.inf)
    return x < x


@elementwise("Where", BOOL, symbolic=sizes.where)
def select(condition: Expr, x: Expr, y: Expr) -> Expr:
    return where(condition, x, y)


@elementwise("And", BOOL, symbolic=np.multiply)
@elementwise("BitwiseAnd", BYTE_INTEGERS | BOOL)
def both(a: Expr, b: Expr) -> Expr:
    return a & b


@elementwise("Or", BOOL, symbolic=sizes.either)
@elementwise("BitwiseOr", BYTE_INTEGERS | BOOL)
def either(a: Expr, b: Expr) -> Expr:
    return a | b


@elementwise("Xor", BOOL, symbolic=sizes.exactly_one)
@elementwise("BitwiseXor", BYTE_INTEGERS | BOOL)
def exactly_one(a: Expr, b: Expr) -> Expr:
    return a ^ b


@elementwise("Not", BOOL, symbolic=lambda x: 1 - x)
@elementwise("BitwiseNot", BYTE_INTEGERS | BOOL)
def invert(x: Expr) -> Expr:
    return ~x


@elementwise("BitShift", BYTE_INTEGERS)
def shift(x: Expr, y: Expr, *, direction: str) -> Expr:
    check_choice("direction", direction, ("LEFT", "RIGHT"))
    return apply(f"shift_{direction.lower()}", x, y)
