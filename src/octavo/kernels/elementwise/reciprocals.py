"""Quantize to bytes with two multiplications, which are quicker than the one division.

The reciprocal of the scale is split into two floats, `high + low`, and the quotient is
`fma(x, high, x * low)`. Before its last rounding that is right to 47 bits, so it can give another
integer than the division only beside a tie. A test tries every significand of the scale beside
every tie: twelve of them fail, and `suits` turns those away.
"""

from __future__ import annotations

from collections.abc import Collection

from octavo.graph.expression import Expr, literal, transform, walk, where
from octavo.jit.values import F32, I32, Vec


def suits(scale: Vec) -> Vec:
    """Whether `quotient` quantizes as the division does. The range keeps `low` a normal number."""
    return (scale > 2.0**-60) & (scale < 2.0**60) & ((scale.view(I32) & 0xFFFF) < 0xFFFD)


def quotient(x: Expr, scale: Expr) -> Expr:
    def remainder(reciprocal: Expr) -> Expr:
        return Expr("fma", F32, (-scale, reciprocal, literal(1, F32)))

    # Both parts are positive, so that an infinite `x` does not give NaN.
    nearest = 1 / scale
    high = where(remainder(nearest) > 0, nearest, nearest * (1 - 2.0**-24))
    return Expr("fma", F32, (x, high, x * (remainder(high) / scale)))


def without_division(root: Expr, scalars: Collection[int]) -> tuple[Expr, list[Expr]]:
    """Rewrite the quantizers whose scales depend only on these operands, and list those scales."""
    scales: list[Expr] = []

    def is_scalar(expr: Expr) -> bool:
        return all(e.payload in scalars for e in walk([expr]) if e.op == "operand")

    def change(expr: Expr) -> Expr:
        if expr.op != "quantize" or expr.dtype.itemsize != 1 or expr.arguments[0].op != "div":
            return expr
        (x, scale), zero_point = expr.arguments[0].arguments, expr.arguments[1]
        if x.dtype != F32 or is_scalar(x) or not is_scalar(scale):
            return expr
        scales.append(scale)
        return Expr("quantize", expr.dtype, (quotient(x, scale), zero_point))

    return transform([root], change)[0], scales
