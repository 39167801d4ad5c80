"""Mixtures of experts: routing, then two grouped products with an activation between them."""

import math
from collections.abc import Callable, Mapping
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from octavo.errors import InvalidValueError
from octavo.graph.assumptions import equal_share, require_at_most
from octavo.graph.dims import Size, ceil_div, product
from octavo.graph.expression import Expr, apply, clip, where
from octavo.graph.nodes import Value
from octavo.ops.core.build import as_value, call, compute, op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    refuse,
    require_dtype,
    require_rank,
    require_shape,
    widen_value,
)
from octavo.ops.core.table import composite
from octavo.ops.microsoft.blocks import unpacked_fields
from octavo.ops.microsoft.reproducible import reproducible_sigmoid
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.nn.activations import relu, sigmoid
from octavo.ops.onnx.tensor.movement import reshaped, sliced

# Each is given the sigmoid to use. GELU is the tanh form.
ACTIVATIONS: dict[str, Callable[[Expr, Callable[[Expr], Expr]], Expr]] = {
    "identity": lambda x, _: x,
    "relu": lambda x, _: relu(x),
    "gelu": lambda x, logistic: x * logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "silu": lambda x, logistic: x * logistic(x),
}


class _Layer(NamedTuple):
    """One of the two layers of all the experts. Floats have no `bits`."""

    name: str
    weights: Value
    bias: Value | None
    scales: Value | None = None
    zero_points: Value | None = None
    bits: int = 0
    block_size: int = 0
    accuracy_level: int = 0

    def stored(self, count: Size) -> Size:
        """Return how many elements hold this many weights."""
        if not self.bits:
            return count
        return equal_share(count * self.bits, 8, f"{count} weights do not fill whole bytes")

    def __call__(self, x: Value, chosen: Value, experts: Size, width: Size) -> Value:
        depth, name = x.shape[2], self.name
        shape = (experts, width, self.stored(depth))
        # Early exports of floats declare `[E, K, N]`, although the elements are in the same order.
        if self.bits or self.weights.shape != (experts, depth, width):
            require_shape(self.weights, shape, f"{name}_weights")
        weights = reshaped(self.weights, shape)
        if self.scales:
            operands, attributes = self._quantization(self.scales, experts, width, depth)
        else:
            operands, attributes, weights = [], {}, cast_to(weights, x.dtype)
        y = call("octavo.GroupedMatMul", x, chosen, weights, *operands, **attributes)
        if not self.bias:
            return y
        require_shape(self.bias, (experts, width), f"{name}_bias")
        return op.Add(y, op.Gather(cast_to(self.bias, y.dtype), chosen))

    def _quantization(
        self, scales: Value, experts: Size, width: Size, depth: Size
    ) -> tuple[list[Value | None], dict[str, Any]]:
        """Return the scales and zero points with an axis of blocks, and the attributes."""
        name, bits, zero_points = self.name, self.bits, self.zero_points
        require_dtype(self.weights, np.uint8, f"{name}_weights")
        blocked = scales.ndim == 3
        blocks: Size = 1
        if blocked:
            problem = f"{name}_scales of shape {list(scales.shape)} need a block_size that divides"
            blocks = equal_share(depth, max(self.block_size, 0) or depth, f"{problem} {depth}")
            self.stored(depth // blocks)
        require_shape(scales, (experts, width, blocks)[: 2 + blocked], f"{name}_scales")
        if zero_points:
            require_dtype(zero_points, np.uint8, f"{name}_zero_points")
            sizes = (width, ceil_div(blocks * bits, 8)) if blocked else (ceil_div(width * bits, 8),)
            require_shape(zero_points, (experts, *sizes), f"{name}_zero_points")
        if zero_points and not blocked:
            fields = sliced(unpacked_fields(zero_points, bits), 1, 0, width)
            zero_points = reshaped(cast_to(fields, np.uint8), (experts, width, 1))
        scales = reshaped(widen_value(scales), (experts, width, blocks))
        return [scales, zero_points], {
            "bits": bits,
            "accuracy_level": self.accuracy_level * blocked,
        }


def _route(scores: Value, k: int, weights: Value | None, normalize: int) -> tuple[Value, Value]:
    """Return each token's `k` experts and their shares. A tie goes to the later expert."""
    experts = scores.shape[1]
    for low, high in ((1, k), (k, experts)):
        require_at_most(low, high, f"k is {k}, but must be from 1 to {experts}")
    backward = op.Slice(scores, [-1], [-experts - 1], [1], [-1])
    best, places = op.TopK(backward, [k], outputs=2)
    chosen = op.Sub(as_value(experts - 1), places)
    if normalize and not weights:
        return chosen, op.Softmax(best)
    shares = op.GatherElements(weights or op.Softmax(scores), chosen, axis=1)

    def normalized(shares: Expr) -> Expr:
        total = apply("row_sum", shares)
        return where(apply("equal", total, 0), 0, shares / total)

    return chosen, compute(normalized, shares) if normalize else shares


def _activate(x: Value, arguments: Mapping[str, Any], *, then_quantized: bool) -> Value:
    logistic = reproducible_sigmoid if then_quantized else sigmoid
    if arguments["activation_type"] != "swiglu":
        return compute(lambda x: ACTIVATIONS[arguments["activation_type"]](x, logistic), x)
    limit, half = arguments["swiglu_limit"], x.shape[2] // 2

    def swiglu(gate: Expr, up: Expr) -> Expr:
        if limit < math.inf:
            gate, up = apply("min", gate, limit), clip(up, -limit, limit)
        opened = gate * logistic(gate * arguments["activation_alpha"])
        return opened * (up + arguments["activation_beta"])

    if arguments["swiglu_fusion"] == 1:
        return compute(swiglu, *(op.Slice(x, [start], [2 * half], [2], [2]) for start in (0, 1)))
    return compute(swiglu, sliced(x, 2, 0, half), sliced(x, 2, half, 2 * half))


def _mix(
    arguments: Mapping[str, Any],
    first: _Layer,
    second: _Layer,
    router_weights: Value | None,
    normalize: int,
) -> Value:
    """Build the layer from a declaration's arguments."""
    x, scores, k = arguments["x"], arguments["router_probs"], arguments["k"]
    unsupported = ("fc3_weights", "fc3_bias", "swiglu_limit_after_activation", "use_sparse_mixer")
    refuse(**{name: arguments[name] for name in unsupported})
    check_choice("activation_type", arguments["activation_type"], (*ACTIVATIONS, "swiglu"))
    if gated := arguments["activation_type"] == "swiglu":
        check_choice("swiglu_fusion", arguments["swiglu_fusion"], (1, 2))
    require_at_most(2, x.ndim, f"the input has shape {list(x.shape)}, but needs two axes")
    tokens, hidden = product(x.shape[:-1]), x.shape[-1]
    experts = require_rank(scores, 2, "router_probs")[1]
    for name, table in (("router_probs", scores), ("router_weights", router_weights or scores)):
        require_shape(table, (tokens, experts), name)
    elements = product(require_rank(second.weights, 3, "fc2_weights")[1:])
    problem = f"fc2_weights has shape {list(second.weights.shape)}, but rows have {hidden} features"
    inner = equal_share(elements * (8 // second.bits if second.bits else 1), hidden, problem)
    require_at_most(1, inner, problem)

    weights = router_weights and widen_value(router_weights)
    chosen, shares = _route(widen_value(scores), k, weights, normalize)
    rows = reshaped(widen_value(x), (tokens, 1, hidden))
    sums = first(rows, chosen, experts, inner * (1 + gated))
    activations = _activate(sums, arguments, then_quantized=second.accuracy_level == 4)
    results = second(activations, chosen, experts, hidden)
    shares = reshaped(shares, (tokens, k, 1))

    def weighted_sum(*operands: Expr) -> Expr:
        """An expert without a share counts for nothing, whatever it gave."""
        pairs = zip(operands[:k], operands[k:], strict=True)
        return reduce(add, (where(share <= 0, 0, share * y) for share, y in pairs)).cast(x.dtype)

    slots = (sliced(value, 1, i, i + 1) for value in (shares, results) for i in range(k))
    return reshaped(compute(weighted_sum, *slots), x.shape)


@composite("com.microsoft.MoE", WIDE_FLOATS)
def mixture(
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_bias: Value | None,
    fc2_weights: Value,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_bias: Value | None = None,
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
) -> Value:
    layers = _Layer("fc1", fc1_weights, fc1_bias), _Layer("fc2", fc2_weights, fc2_bias)
    for layer in layers:
        require_dtype(layer.weights, x.dtype, f"{layer.name}_weights")
    return _mix(locals(), *layers, None, normalize_routing_weights)


@composite("com.microsoft.QMoE", WIDE_FLOATS)
def quantized_mixture(
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_scales: Value,
    fc1_bias: Value | None,
    fc2_weights: Value,
    fc2_scales: Value,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_scales: Value | None = None,
    fc3_bias: Value | None = None,
    fc1_zero_points: Value | None = None,
    fc2_zero_points: Value | None = None,
    fc3_zero_points: Value | None = None,
    router_weights: Value | None = None,
    fc1_global_scale: Value | None = None,
    fc2_global_scale: Value | None = None,
    fc1_act_scale: Value | None = None,
    fc2_act_scale: Value | None = None,
    fc1_act_block_scale: Value | None = None,
    fc2_act_block_scale: Value | None = None,
    *,
    accuracy_level: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int | None = None,
    fc2_expert_weight_bits: int | None = None,
    fc3_expert_weight_bits: int | None = None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
    weights_prepacked: int = -1,
) -> Value:
    """For weights that are scaled in blocks, `accuracy_level` is as in MatMulNBits."""
    refuse(
        quant_type=quant_type != "int",
        weights_prepacked=weights_prepacked > 0,
        fc3_scales=fc3_scales,
        fc3_zero_points=fc3_zero_points,
        fc1_global_scale=fc1_global_scale,
        fc2_global_scale=fc2_global_scale,
        fc1_act_scale=fc1_act_scale,
        fc2_act_scale=fc2_act_scale,
        fc1_act_block_scale=fc1_act_block_scale,
        fc2_act_block_scale=fc2_act_block_scale,
    )
    overrides = fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits
    bits = [expert_weight_bits if given is None else given for given in overrides]
    for width in bits:
        check_choice("expert_weight_bits", width, (2, 4, 8))
    if activation_type == "swiglu" and bits[2] != bits[0]:
        raise InvalidValueError("fc3 is stored in fc1, so their weights must have the same bits")
    common = block_size, accuracy_level
    first = _Layer("fc1", fc1_weights, fc1_bias, fc1_scales, fc1_zero_points, bits[0], *common)
    second = _Layer("fc2", fc2_weights, fc2_bias, fc2_scales, fc2_zero_points, bits[1], *common)
    # Without `router_weights`, the softmax is over the chosen experts alone.
    normalize = normalize_routing_weights if router_weights else 1
    return _mix(locals(), first, second, router_weights, normalize)
