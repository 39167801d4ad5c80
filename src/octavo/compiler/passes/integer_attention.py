"""Find attention that is quantized as `quantizer/modes/attention.py` spells it:

p = Softmax(MatMul(dq(q) * q_scale, dq(k^T) * k_scale) * scale + bias)
w = dq(quantize(p * (255 / max(ReduceMax(p), tiny))))
y = MatMul(w, dq(v)) / max(ReduceSum(w), 1)
"""

from __future__ import annotations

import numpy as np

from octavo.compiler.passes.attention import number, scores_of, transposed, without_nan_guard
from octavo.compiler.rewriting import Uses, before_round_trip, made_by
from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import Dim
from octavo.graph.nodes import Node, Value
from octavo.ops.core.build import call, op
from octavo.ops.internal.integer_attention import HEAVIEST, ZERO_POINT
from octavo.ops.onnx.math.matmul import DEEPEST_PRODUCT
from octavo.ops.onnx.tensor.movement import reshaped

# A softmax's largest result is at least one over the number of keys, so no such floor changes it.
_TINY = 1e-10


def fuse_integer_attention(node: Node, uses: Uses) -> Value | None:
    if node.op != "Div" or not (weighing := made_by(node.operands[0], "MatMul")):
        return None
    weights, v = weighing.operands[0], _codes(weighing.operands[1], ZERO_POINT)
    if not v or weights.ndim not in (3, 4) or not (softmax := _softmax_behind(weights, uses)):
        return None
    if _floor_of(node.operands[1], "ReduceSum", weights) != 1:
        return None
    if not (scores := scores_of(softmax.operands[0], uses)) or scores.keep:
        return None
    queries, keys = scores.products.operands
    if not (q := _scaled_codes(queries, -1)) or not (kt := _scaled_codes(keys, -2)):
        return None
    if any(x.shape[:-2] != weights.shape[:-2] for x in (q[0], kt[0], v)):
        return None
    if any(isinstance(x.shape[-1], Dim) or x.shape[-1] == 0 for x in (q[0], v)):
        return None
    if not isinstance(count := v.shape[-2], Dim) and count > DEEPEST_PRODUCT:
        return None
    require_at_most(count, DEEPEST_PRODUCT, "the sum could overflow")
    q_scale = op.Mul(q[1], np.float32(scores.scale))
    operands = (q[0], transposed(kt[0]), v, q_scale, transposed(kt[1]), scores.bias)
    with_heads = (x and reshaped(x, (*[1] * (4 - x.ndim), *x.shape)) for x in operands)
    return reshaped(call("octavo.IntegerAttention", *with_heads), node.outputs[0].shape)


def _has_unit_steps(node: Node | None, zero_point: int) -> bool:
    given = node and node.input(2)
    if not node or not given or given.dtype != np.uint8 or node.operands[1].dtype != np.float32:
        return False
    return number(node.operands[1]) == 1 and number(given) == zero_point


def _codes(x: Value, zero_point: int) -> Value | None:
    source = made_by(x, "DequantizeLinear")
    is_plain = _has_unit_steps(source, zero_point) and x.dtype == np.float32
    return source.operands[0] if source and is_plain else None


def _scaled_codes(x: Value, axis: int) -> tuple[Value, Value] | None:
    """Return bytes, and their scales, which are shared along just this axis."""
    if not (product := made_by(x, "Mul")) or not (codes := _codes(product.operands[0], ZERO_POINT)):
        return None
    scales, wanted = product.operands[1], list(codes.shape)
    wanted[axis] = 1
    return (codes, scales) if scales.shape == tuple(wanted) else None


def _floor_of(x: Value, reduction: str, data: Value) -> float | None:
    """Return the `floor` of `max(reduction(data), floor)`, over the last axis."""
    if not (raised := made_by(x, "Max")) or len(raised.operands) != 2:
        return None
    reduced = made_by(raised.operands[0], reduction)
    if not reduced or reduced.operands[0] is not data or x.shape != (*data.shape[:-1], 1):
        return None
    axes = reduced.input(1)
    return number(raised.operands[1]) if axes and number(axes) in (-1, data.ndim - 1) else None


def _softmax_behind(weights: Value, uses: Uses) -> Node | None:
    rounding = made_by(_codes(weights, 0), "QuantizeLinear")
    if not rounding or not _has_unit_steps(rounding, 0) or rounding.attributes["precision"] > 1:
        return None
    product = made_by(rounding.operands[0], "Mul")
    if not product or not (factor := made_by(product.operands[1], "Div")):
        return None
    shares, (top, peak) = product.operands[0], factor.operands
    if number(top) != HEAVIEST or not 0 < (_floor_of(peak, "ReduceMax", shares) or 0) <= _TINY:
        return None
    softmax = made_by(before_round_trip(without_nan_guard(shares), uses), "Softmax")
    is_by_row = softmax and softmax.attributes["axis"] % shares.ndim == shares.ndim - 1
    return softmax if is_by_row and shares.shape == weights.shape else None
