"""Activations, and float products with an activation or a transposition fused in."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.errors import InvalidValueError
from octavo.graph.nodes import Value
from octavo.ops.core.build import call, compute, op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.shorthand import WIDE_FLOATS, move_axis, scalar, widen_value
from octavo.ops.core.table import composite
from octavo.ops.core.windows import window_attributes
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.math.matmul import oriented

# The attributes that each activation takes from a fused operator's parameters, in order.
ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Celu", "Elu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
}


def _gelu(x: Value, bias: Value | None, approximate: str) -> Value:
    wide = op.Add(widen_value(x), widen_value(bias)) if bias else x
    return cast_to(op.Gelu(wide, approximate=approximate), x.dtype)


@composite("com.microsoft.Gelu", WIDE_FLOATS)
def gelu(x: Value) -> Value:
    return _gelu(x, None, "none")


@composite("com.microsoft.BiasGelu", WIDE_FLOATS)
def bias_gelu(a: Value, b: Value) -> Value:
    return _gelu(a, b, "none")


@composite("com.microsoft.FastGelu", WIDE_FLOATS)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return _gelu(x, bias, "tanh")


@composite("com.microsoft.QuickGelu", WIDE_FLOATS)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return op.Swish(x, alpha=alpha)


@composite("com.microsoft.ScaledSiLU", WIDE_FLOATS)
def scaled_silu(x: Value, scale: Value | None = None, *, alpha: float = 1.0) -> Value:
    """Each step rounds to the type of `x`."""
    factor = cast_to(scalar(scale, "scale"), np.float32) if scale else np.float32(alpha)
    scaled = cast_to(op.Mul(cast_to(x, np.float32), factor), x.dtype)
    return op.Mul(scaled, op.Sigmoid(scaled))


@composite("com.microsoft.FusedMatMul", WIDE_FLOATS)
@composite("com.microsoft.TransposeMatMul", WIDE_FLOATS)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, transposed: int, batch_transposed: int) -> Value:
        return widen_value(oriented(move_axis(x, 0, -2) if batch_transposed else x, transposed))

    y = op.MatMul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return cast_to(y if alpha == 1 else compute(lambda y: y * alpha, y), a.dtype)


@composite("com.microsoft.FusedGemm", WIDE_FLOATS)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = op.Gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    if not activation:
        return y
    check_choice("activation", activation, ACTIVATIONS)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters: dict[str, Any] = {
        name: given[name] for name in ACTIVATIONS[activation] if given[name] is not None
    }
    return call(activation, y, **parameters)


@composite("com.microsoft.FusedConv", WIDE_FLOATS)
def fused_conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    z: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    y = op.Conv(x, w, b, **window_attributes(locals()))
    y = op.Add(y, z) if z else y
    if not activation:
        return y
    check_choice("activation", activation, (*ACTIVATIONS, "Clip"))
    names = ACTIVATIONS.get(activation, ("min", "max"))
    if names and len(activation_params) != len(names):
        raise InvalidValueError(f"activation_params must give the {list(names)} of {activation}")
    if activation == "Clip":
        return op.Clip(y, *np.array(activation_params, x.dtype))
    parameters: dict[str, Any] = dict(zip(names, activation_params, strict=False))
    return call(activation, y, **parameters)
