"""Find attention that is spelled out: MatMul(Softmax(MatMul(q, k^T) * scale + bias), v)."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from octavo.compiler.rewriting import Uses, before_round_trip, made_by
from octavo.graph.dims import Shape, product
from octavo.graph.expression import operand, where
from octavo.graph.nodes import Node, Value
from octavo.ops.core.build import call, compute, op
from octavo.ops.core.shorthand import expand, move_axis
from octavo.ops.internal.attention import NARROW_CACHES
from octavo.ops.internal.kv_cache import dequantized
from octavo.ops.onnx.tensor.movement import reshaped


class _Scores(NamedTuple):
    """`where(keep, products * scale, 0) + bias`"""

    products: Node
    scale: float = 1.0
    bias: Value | None = None
    keep: Value | None = None


def unflatten_softmax(node: Node, uses: Uses) -> Value | None:
    """Before opset 13 a softmax flattens its input, which would hide the product behind it."""
    if node.op != "Softmax" or not (move := made_by(rows := node.operands[0], "Reshape")):
        return None
    x, by_row = move.operands[0], rows.ndim == 2 and node.attributes["axis"] in (1, -1)
    if not by_row or x.ndim < 3 or x.shape[-1] != rows.shape[-1] or not uses.is_private(rows):
        return None
    return reshaped(op.Softmax(x, axis=-1), rows.shape)


def fuse_attention(node: Node, uses: Uses) -> Value | None:
    if node.op == "Concat" and len(node.inputs) == 1:
        return node.operands[0]  # PyTorch puts one on each past, which would hide that it grows.
    if node.op not in ("MatMul", "octavo.Attention") or node.outputs[0].dtype != np.float32:
        return None
    return _spelled_out(node, uses) if node.op == "MatMul" else _with_narrow_cache(node)


def _spelled_out(node: Node, uses: Uses) -> Value | None:
    weights, v = node.operands
    heads = _merged_heads(v) if weights.shape[:-2] == v.shape[:-2] else None
    unguarded = without_nan_guard(weights)
    normalized = before_round_trip(unguarded, uses)
    normalized = _before_regrouping(normalized, heads) or normalized
    softmax = made_by(normalized, "Softmax")
    if not softmax or weights.ndim not in (3, 4) or not uses.is_private(weights):
        return None
    if softmax.attributes["axis"] % normalized.ndim != normalized.ndim - 1:
        return None
    if normalized.ndim != weights.ndim and not uses.is_private(normalized):
        return None
    if not (scores := scores_of(softmax.operands[0], uses, heads)):
        return None
    (q, q_factor), (kt, k_factor) = map(_unscaled, scores.products.operands)
    k, k_inner = _unscaled(transposed(kt))
    if not q.ndim == k.ndim == v.ndim == weights.ndim or q.shape[:-2] != node.outputs[0].shape[:-2]:
        return None
    q, k, v = (_by_head(x, heads) for x in (q, k, v))
    if (shared := (_unrepeated(k), _unrepeated(v)))[0].shape[1] == shared[1].shape[1]:
        k, v = shared
    if k.shape[1] != v.shape[1] or k.shape[1] == 0 or q.shape[1] % k.shape[1] != 0:
        return None
    k, v = (expand(x, (q.shape[0], *x.shape[1:])) for x in (k, v))
    bias, keep = (
        x and reshaped(x, (*[1] * (4 - x.ndim), *x.shape)) for x in (scores.bias, scores.keep)
    )
    result = call(
        "octavo.Attention",
        *(q, k, v, bias, None, keep),
        scale=scores.scale * q_factor * k_factor * k_inner,
        zero_nan_rows=int(unguarded is not weights),
    )
    return reshaped(_with_narrow_cache(result.producer) or result, node.outputs[0].shape)


def _merged_heads(v: Value) -> Shape | None:
    """Return the batch and the heads, if they were made one axis for PyTorch's `bmm`."""
    if v.ndim == 3 and (move := made_by(v, "Reshape")):
        source = move.operands[0].shape
        if source[2:] == v.shape[1:] and product(source[:2]) == v.shape[0]:
            return source[:2]
    return None


def _before_regrouping(x: Value, heads: Shape | None) -> Value | None:
    """Look through a Reshape that only parts the batch from the heads, or merges them."""
    if heads and (move := made_by(x, "Reshape")):
        shapes = [(*leading, *x.shape[-2:]) for leading in (heads, (product(heads),))]
        if x.shape in shapes and move.operands[0].shape in shapes:
            return move.operands[0]
    return None


def _by_head(x: Value, heads: Shape | None) -> Value:
    """Give four axes to an operand that has three."""
    if x.ndim != 3:
        return x
    if not heads or x.shape[0] != product(heads):
        return reshaped(x, (1, *x.shape))
    source = _before_regrouping(x, heads)
    return source if source and source.ndim == 4 else reshaped(x, (*heads, *x.shape[1:]))


def _with_narrow_cache(attention: Node) -> Value | None:
    """Let the kernel widen keys and values as it reads them, in place of a copy of the cache."""
    inputs = [attention.input(position) for position in range(10)]
    for position, scale_position in ((1, 7), (2, 8)):
        wide = attention.operands[position]
        source = made_by(_before_reshapes(wide), "octavo.Map")
        if not source or inputs[scale_position] or wide.dtype != np.float32:
            continue
        narrow, *scales = source.operands
        if (
            narrow.dtype not in NARROW_CACHES
            or not narrow.shape == source.outputs[0].shape == wide.shape
        ):
            continue
        stored, (expression,) = operand(0, narrow.dtype), source.attributes["expressions"]
        if expression is stored.cast(np.float32):
            inputs[position] = narrow
        elif expression is dequantized(stored, operand(1, wide.dtype)) and _is_per_row(scales[0]):
            inputs[position], inputs[scale_position] = narrow, scales[0]
    if inputs[:3] == attention.operands[:3]:
        return None
    return call(attention.op, *inputs, **attention.attributes)


def _before_reshapes(x: Value) -> Value:
    while move := made_by(x, "Reshape"):
        x = move.operands[0]
    return x


def _is_per_row(scales: Value) -> bool:
    return scales.shape[3:] == (1,)


def scores_of(x: Value, uses: Uses, heads: Shape | None = None) -> _Scores | None:
    """With `heads`, scores may have those as one axis or as two, and masks have them as two."""
    if not uses.is_private(x) or x.is_constant:
        return None
    if products := made_by(x, "MatMul"):
        return _Scores(products)
    if regrouped := _before_regrouping(x, heads):
        return scores_of(regrouped, uses, heads)

    def mask_of(value: Value) -> Value:
        return _by_head(value, heads) if heads and x.ndim == 3 else value

    inner, factor = _unscaled(x)
    if inner is not x and (found := scores_of(inner, uses, heads)):
        scaled = found.bias and op.Mul(found.bias, np.float32(factor))
        return found._replace(scale=found.scale * factor, bias=scaled)
    if add := made_by(x, "Add"):
        for scores, bias in (add.operands, add.operands[::-1]):
            if scores.shape == x.shape and (found := scores_of(scores, uses, heads)):
                bias = mask_of(bias)
                return found._replace(bias=op.Add(found.bias, bias) if found.bias else bias)
    if choice := made_by(x, "Where"):
        mask, *sides = choice.operands
        for marks_kept, (scores, fill) in ((True, sides), (False, sides[::-1])):
            if scores.shape == x.shape and (found := scores_of(scores, uses, heads)):
                # The fill replaces the product, whatever that holds, and any earlier bias.
                keep = mask_of(mask) if marks_kept else op.Not(mask_of(mask))
                bias = compute(where, keep, found.bias or np.float32(0), mask_of(fill))
                keep = op.And(found.keep, keep) if found.keep else keep
                return found._replace(bias=bias, keep=keep)
    return None


def number(value: Value) -> float | None:
    return float(value.constant.item()) if value.is_constant and product(value.shape) == 1 else None


def _unscaled(x: Value) -> tuple[Value, float]:
    """Split off a constant positive factor."""
    if node := made_by(x, "Mul", "Div"):
        for inner, other in [node.operands, node.operands[::-1]][: 2 if node.op == "Mul" else 1]:
            if (factor := number(other)) and 0 < factor < math.inf and inner.shape == x.shape:
                return inner, factor if node.op == "Mul" else 1 / factor
    return x, 1.0


def transposed(x: Value) -> Value:
    swap = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    if (move := made_by(x, "Transpose")) and tuple(move.attributes["perm"] or ()) == swap:
        return move.operands[0]
    return move_axis(x, -1, -2)


def _unrepeated(x: Value) -> Value:
    """Undo the copying of each key or value head for the queries that share it."""
    merge = made_by(x, "Reshape")
    if merge and (repeat := made_by(merge.operands[0], "Expand")):
        source, repeated = repeat.operands[0].shape, repeat.outputs[0].shape
        ends = (x.shape[0], *x.shape[2:])
        if (
            len(source) == 5
            and source == (*repeated[:2], 1, *repeated[3:])
            and ends == (source[0], *source[3:])
        ):
            return reshaped(repeat.operands[0], (*source[:2], *source[3:]))
    return x


def without_nan_guard(x: Value) -> Value:
    """Look through `where(isnan(p), 0, p)`, which exporters add for rows that are all masked."""
    if choice := made_by(x, "Where"):
        mask, fill, weights = choice.operands
        if (test := made_by(mask, "IsNaN")) and test.operands[0] is weights and number(fill) == 0:
            return weights
    return x
