"""Elementwise operators on object arrays of sizes, which keep arithmetic on shapes symbolic.

A truth value is a size too, 0 or 1, so a comparison that the symbols do not settle assumes nothing.
"""

from collections.abc import Callable
from functools import reduce
from inspect import signature
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import DivisionByZeroError
from octavo.graph import dims
from octavo.graph.assumptions import assumed_sign, require_at_most
from octavo.graph.dims import Dim, Size, bounds, typical


def _on_arrays(function: Callable[..., Size]) -> Callable[..., Any]:
    return np.frompyfunc(function, len(signature(function).parameters), 1)


def _divisor_sign(size: Size) -> int:
    """Return the sign that a divisor ordinarily has, and require it."""
    if size == 0:
        raise DivisionByZeroError("integer division by zero")
    low, high = bounds(size)
    sign = 1 if low >= 0 or (high > 0 and typical(size) >= 0) else -1
    require_at_most(1, size * sign, f"{size} changes sign")
    return sign


def _magnitude(size: Size) -> Size:
    return dims.maximum(size, -size)


def truncated_quotient(a: Size, b: Size) -> Size:
    sign_a, sign_b = assumed_sign(a), _divisor_sign(b)
    if sign_a:
        return (a * sign_a) // (b * sign_b) * sign_a * sign_b
    above, below = (dims.maximum(part, 0) // (b * sign_b) for part in (a, -a))
    return (above - below) * sign_b


def _truncated_remainder(a: Size, b: Size) -> Size:
    return a - truncated_quotient(a, b) * b


def _floored_remainder(a: Size, b: Size) -> Size:
    sign = _divisor_sign(b)
    return (a * sign) % (b * sign) * sign


def _less(a: Size, b: Size) -> Size:
    low, high = bounds(b - a)
    return 1 if low > 0 else 0 if high <= 0 else dims.minimum(dims.maximum(b - a, 0), 1)


def _equal(a: Size, b: Size) -> Size:
    if not isinstance(difference := a - b, Dim):
        return int(difference == 0)
    return 1 - _less(a, b) - _less(b, a)


absolute = _on_arrays(_magnitude)
divide = _on_arrays(truncated_quotient)
less = _on_arrays(_less)
equal = _on_arrays(_equal)
either = _on_arrays(lambda a, b: a + b - a * b)
exactly_one = _on_arrays(lambda a, b: a + b - 2 * a * b)
where = _on_arrays(lambda condition, chosen, other: other + condition * (chosen - other))


def remainder(a: Array, b: Array, *, fmod: int) -> Any:
    return _on_arrays(_truncated_remainder if fmod else _floored_remainder)(a, b)


def minimum(*operands: Array) -> Any:
    return reduce(_on_arrays(dims.minimum), operands)


def maximum(*operands: Array) -> Any:
    return reduce(_on_arrays(dims.maximum), operands)


def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Any:
    raised = x if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)
