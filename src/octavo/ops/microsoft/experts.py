"""Mixtures of experts. Only the experts that some token chose are read."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from octavo.dtypes.bit_fields import unpack_bits
from octavo.dtypes.elements import Array
from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import product
from octavo.graph.nodes import TensorType, Value, constant
from octavo.ops.core.build import evaluate
from octavo.ops.core.operands import check_choice, widened
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    refuse,
    require_rank,
    require_shape,
)
from octavo.ops.core.table import operator

# Gives an expert's weights as floats `[N, K]`.
Weights = Callable[[int], Array]


ACTIVATIONS: dict[str, tuple[str, dict[str, str]]] = {
    "identity": ("Identity", {}),
    "relu": ("Relu", {}),
    "gelu": ("Gelu", {"approximate": "tanh"}),
    "silu": ("Swish", {}),
}


def _rule(
    x: Value, router_probs: Value, *_: Value | None, k: int, activation_type: str, **attributes: Any
) -> TensorType:
    check_choice("activation_type", activation_type, (*ACTIVATIONS, "swiglu"))
    if activation_type == "swiglu":
        check_choice("swiglu_fusion", attributes["swiglu_fusion"], (1, 2))
    refuse(**{n: attributes[n] for n in ("use_sparse_mixer", "swiglu_limit_after_activation")})
    experts = require_rank(router_probs, 2, "router_probs")[1]
    require_shape(router_probs, (product(x.shape[:-1]), experts), "router_probs")
    for low, high in ((1, k), (k, experts)):
        require_at_most(low, high, f"k is {k}, but must be from 1 to {experts}")
    return TensorType(x.dtype, x.shape)


def _activate(x: Array, arguments: Mapping[str, Any]) -> Array:
    if arguments["activation_type"] != "swiglu":
        name, attributes = ACTIVATIONS[arguments["activation_type"]]
        return evaluate(name, [x], attributes)[0]
    gate, up = (x[:, ::2], x[:, 1::2]) if arguments["swiglu_fusion"] == 1 else np.hsplit(x, 2)
    limit = arguments["swiglu_limit"]
    (opened,) = evaluate(
        "Swish", [np.minimum(gate, limit)], {"alpha": arguments["activation_alpha"]}
    )
    return opened * (up.clip(-limit, limit) + arguments["activation_beta"])


def _mix(arguments: Mapping[str, Any], weights: Sequence[Weights]) -> Array:
    """Run a declaration's arguments, with the weights of its two layers."""
    x, scores = arguments["x"], arguments["router_probs"]
    refuse(fc3=any(arguments[name] is not None for name in arguments if name.startswith("fc3")))
    _rule(**{**arguments, "x": constant(x), "router_probs": constant(scores)})
    chosen = np.argsort(-widened(scores), axis=1, kind="stable")[:, : arguments["k"]]
    shares = arguments.get("router_weights")
    shares = evaluate("Softmax", [widened(scores)], {})[0] if shares is None else widened(shares)
    shares = np.take_along_axis(shares, chosen, axis=1)
    if arguments["normalize_routing_weights"]:
        shares /= shares.sum(axis=1, keepdims=True)

    def layer(number: int, expert: int, rows: Array) -> Array:
        bias = arguments[f"fc{number}_bias"]
        return rows @ weights[number - 1](expert).T + (0 if bias is None else widened(bias[expert]))

    tokens = widened(x).reshape(len(scores), x.shape[-1])
    y = np.zeros_like(tokens)
    for expert in np.unique(chosen).tolist():
        rows, slots = np.nonzero(chosen == expert)
        hidden = _activate(layer(1, expert, tokens[rows]), arguments)
        y[rows] += layer(2, expert, hidden) * shares[rows, slots, None]
    return y.reshape(x.shape).astype(x.dtype, copy=False)


@operator("com.microsoft.MoE", WIDE_FLOATS, rule=_rule)
def mixture(
    x: Array,
    router_probs: Array,
    fc1_weights: Array,
    fc1_bias: Array | None,
    fc2_weights: Array,
    fc2_bias: Array | None = None,
    fc3_weights: Array | None = None,
    fc3_bias: Array | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Array:
    return _mix(locals(), [lambda e: widened(fc1_weights[e]), lambda e: widened(fc2_weights[e])])


def _dequantized(
    bits: int, weights: Array, scales: Array, zero_points: Array | None, expert: int
) -> Array:
    """The scales are `[E, N]`, or `[E, N, blocks]`. Zero points are packed like the weights."""
    steps, scale = unpack_bits(weights[expert], bits), widened(scales[expert])
    zero: Any = 2 ** (bits - 1)
    if zero_points is not None:
        zero = unpack_bits(zero_points[expert], bits)[..., : scale.shape[-1]]
        zero = zero.reshape(len(steps), -1, 1)
    scale = scale.reshape(len(steps), -1, 1)
    blocks = steps.reshape(*scale.shape[:2], -1).astype(scale.dtype)
    return ((blocks - zero) * scale).reshape(steps.shape)


@operator("com.microsoft.QMoE", WIDE_FLOATS, rule=_rule)
def quantized_mixture(
    x: Array,
    router_probs: Array,
    fc1_weights: Array,
    fc1_scales: Array,
    fc1_bias: Array | None,
    fc2_weights: Array,
    fc2_scales: Array,
    fc2_bias: Array | None = None,
    fc3_weights: Array | None = None,
    fc3_scales: Array | None = None,
    fc3_bias: Array | None = None,
    fc1_zero_points: Array | None = None,
    fc2_zero_points: Array | None = None,
    fc3_zero_points: Array | None = None,
    router_weights: Array | None = None,
    *,
    accuracy_level: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    block_size: int = 0,
    expert_weight_bits: int = 4,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
    weights_prepacked: int = -1,
) -> Array:
    """`accuracy_level` is a least accuracy, which float32 meets."""
    refuse(quant_type=quant_type != "int", weights_prepacked=weights_prepacked > 0)
    check_choice("expert_weight_bits", expert_weight_bits, (2, 4, 8))
    for weights, scales in (fc1_weights, fc1_scales), (fc2_weights, fc2_scales):
        experts, columns, size = require_rank(constant(weights), 3, "an expert layer's weights")
        blocks = [size * 8 // expert_weight_bits // block_size] if block_size > 0 else []
        require_shape(constant(scales), (experts, columns, *blocks), "an expert layer's scales")
    return _mix(
        # Without `router_weights`, the softmax is over the chosen experts alone.
        locals() | ({"normalize_routing_weights": 1} if router_weights is None else {}),
        [
            partial(_dequantized, expert_weight_bits, fc1_weights, fc1_scales, fc1_zero_points),
            partial(_dequantized, expert_weight_bits, fc2_weights, fc2_scales, fc2_zero_points),
        ],
    )
