"""Activation functions, written with the few primitives that kernels know."""

import math

import numpy as np

from octavo.dtypes.elements import FLOATS, integer_limits, is_integer
from octavo.graph.expression import Expr, apply, clip, literal, where
from octavo.ops.core.operands import ARITHMETIC, check_choice
from octavo.ops.core.table import elementwise


@elementwise("Relu", ARITHMETIC)
def relu(x: Expr) -> Expr:
    return apply("max", x, 0)


@elementwise("LeakyRelu", FLOATS)
def leaky_relu(x: Expr, *, alpha: float = 0.01) -> Expr:
    return where(x < 0, x * alpha, x)


@elementwise("PRelu", ARITHMETIC)
def parametric_relu(x: Expr, slope: Expr) -> Expr:
    return where(x < 0, x * slope, x)


@elementwise("ThresholdedRelu", FLOATS)
def thresholded_relu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return where(x > alpha, x, 0)


@elementwise("Elu", FLOATS)
def elu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return where(x < 0, alpha * _exp_minus_one(x), x)


@elementwise("Selu", FLOATS)
def selu(x: Expr, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Expr:
    return gamma * elu(x, alpha=alpha)


@elementwise("Celu", FLOATS)
def celu(x: Expr, *, alpha: float = 1.0) -> Expr:
    curve = _exp_minus_one(x / alpha) if alpha > 0 else apply("expm1", x / alpha)
    return where(x < 0, alpha * curve, x)


@elementwise("Sigmoid", FLOATS)
def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + apply("exp", -x))


@elementwise("HardSigmoid", FLOATS)
def hard_sigmoid(x: Expr, *, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return clip(x * alpha + beta, 0, 1)


@elementwise("HardSwish", FLOATS)
def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x, alpha=1 / 6)


@elementwise("Swish", FLOATS)
def swish(x: Expr, *, alpha: float = 1.0) -> Expr:
    return x * sigmoid(x if alpha == 1 else x * alpha)


@elementwise("SwiGLU", FLOATS)
def swish_gate(a: Expr, b: Expr, *, alpha: float = 1.0) -> Expr:
    return swish(a, alpha=alpha) * b


@elementwise("Gelu", FLOATS)
def gelu(x: Expr, *, approximate: str = "none") -> Expr:
    check_choice("approximate", approximate, ("none", "tanh"))
    if approximate == "tanh":
        curve = apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))
    else:
        curve = apply("erf", x * math.sqrt(0.5))
    return x * 0.5 * (1 + curve)


@elementwise("GeGLU", FLOATS)
def gelu_gate(a: Expr, b: Expr, *, approximate: str = "none") -> Expr:
    return gelu(a, approximate=approximate) * b


@elementwise("Softplus", FLOATS)
def softplus(x: Expr) -> Expr:
    return relu(x) + log_one_plus(apply("exp", -apply("abs", x)))


@elementwise("Softsign", FLOATS)
def softsign(x: Expr) -> Expr:
    return x / (1 + apply("abs", x))


@elementwise("Mish", FLOATS)
def mish(x: Expr) -> Expr:
    """tanh(log(1 + e)) is n / (n + 2) with n = e * (e + 2), and rounds to 1 long before x = 40."""
    e = apply("exp", apply("min", x, 40))
    n = e * (e + 2)
    return x * (n / (n + 2))


@elementwise("Shrink", ARITHMETIC)
def shrink(input: Expr, *, bias: float = 0.0, lambd: float = 0.5) -> Expr:
    x = input
    if not is_integer(x.dtype):
        return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0))
    below = ~_at_least(x, -lambd)
    above = _at_least(x, math.floor(lambd) + 1 if math.isfinite(lambd) else lambd)
    return where(below, _truncated_sum(x, bias), where(above, _truncated_sum(x, -bias), 0))


def log_one_plus(x: Expr) -> Expr:
    """The second term restores what adding 1 rounded away, which is all of a tiny `x`."""
    rounded = 1 + x
    return apply("log", rounded) + (x - (rounded - 1)) / rounded


def _exp_minus_one(x: Expr) -> Expr:
    """Return exp(x) - 1 for a negative x, without cancelling near zero."""
    half = apply("tanh", x * 0.5)
    return 2 * half / (1 - half)


def _at_least(x: Expr, threshold: float) -> Expr:
    """Compare integers with a real number, with no detour through floats."""
    low, high = integer_limits(x.dtype)
    return x < x if threshold > high else x >= math.ceil(max(threshold, low))


def _truncated_sum(x: Expr, addend: float) -> Expr:
    """Add a real number to integers, round toward zero, and wrap."""
    whole = math.floor(addend)
    floored = x + literal(np.uint64(whole % 2**64), x.dtype)
    return floored if whole == addend else where(_at_least(x, -addend), floored, floored + 1)
