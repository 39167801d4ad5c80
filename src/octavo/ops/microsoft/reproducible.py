"""Activations for operators that quantize their own intermediate values.

There a last bit can decide a rounding, which changes all that follows. These forms use only
operations that NumPy and kernels round alike, so that the two can still be compared closely.
"""

from functools import reduce

from octavo.graph.expression import Expr, apply, clip, literal
from octavo.jit.math import TANH_LIMIT, TANH_RATIO


def reproducible_tanh(x: Expr) -> Expr:
    square = apply("min", x * x, TANH_LIMIT**2)
    above, below = (
        reduce(lambda total, c: total * square + c, terms[-2::-1], literal(terms[-1], x.dtype))
        for terms in TANH_RATIO
    )
    return clip(x * above / below, -1, 1)


def reproducible_sigmoid(x: Expr) -> Expr:
    return 0.5 * reproducible_tanh(0.5 * x) + 0.5
