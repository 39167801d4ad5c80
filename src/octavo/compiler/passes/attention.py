"""Find attention that is spelled out: MatMul(Softmax(MatMul(q, k^T) * scale + bias), v)."""

from __future__ import annotations

import math

import numpy as np

from octavo.compiler.rewriting import Uses, made_by
from octavo.graph.dims import product
from octavo.graph.expression import where
from octavo.graph.nodes import Node, Value
from octavo.ops.core.build import call, compute, op
from octavo.ops.core.shorthand import expand, move_axis
from octavo.ops.onnx.tensor.movement import reshaped

# Adding a fill this far below zero gives the same weights as substituting it.
_ABSORBING = -1e30


def fuse_attention(node: Node, uses: Uses) -> Value | None:
    if node.op != "MatMul" or node.outputs[0].dtype != np.float32:
        return None
    weights, v = node.operands
    softmax = made_by(_without_nan_guard(weights), "Softmax")
    if not softmax or not uses.is_private(weights) or weights.ndim not in (3, 4):
        return None
    if softmax.attributes["axis"] % weights.ndim != weights.ndim - 1:
        return None
    if not (scores := _scores(softmax.operands[0], uses)):
        return None
    products, scale, bias = scores
    (q, q_factor), (kt, k_factor) = map(_unscaled, products.operands)
    k, k_inner = _unscaled(_transposed(kt))
    if not q.ndim == k.ndim == v.ndim == weights.ndim or q.shape[:-2] != node.outputs[0].shape[:-2]:
        return None
    q, k, v = (x if x.ndim == 4 else reshaped(x, (1, *x.shape)) for x in (q, k, v))
    if (shared := (_unrepeated(k), _unrepeated(v)))[0].shape[1] == shared[1].shape[1]:
        k, v = shared
    if k.shape[1] != v.shape[1] or k.shape[1] == 0 or q.shape[1] % k.shape[1] != 0:
        return None
    k, v = (expand(x, (q.shape[0], *x.shape[1:])) for x in (k, v))
    bias = bias and reshaped(bias, (*[1] * (4 - bias.ndim), *bias.shape))
    result = call("octavo.Attention", q, k, v, bias, scale=scale * q_factor * k_factor * k_inner)
    return reshaped(result, node.outputs[0].shape)


def _scores(x: Value, uses: Uses) -> tuple[Node, float, Value | None] | None:
    """Write a value as `product * scale + bias`."""
    if not uses.is_private(x) or x.is_constant:
        return None
    if products := made_by(x, "MatMul"):
        return products, 1.0, None
    inner, factor = _unscaled(x)
    if inner is not x and (found := _scores(inner, uses)):
        return found[0], found[1] * factor, found[2] and op.Mul(found[2], np.float32(factor))
    if add := made_by(x, "Add"):
        for scores, bias in (add.operands, add.operands[::-1]):
            if scores.shape == x.shape and (found := _scores(scores, uses)):
                return found[0], found[1], op.Add(found[2], bias) if found[2] else bias
    if choice := made_by(x, "Where"):
        mask, *sides = choice.operands
        for is_kept, (scores, other) in ((True, sides), (False, sides[::-1])):
            fill = _number(other)
            if fill is None or not fill < _ABSORBING or scores.shape != x.shape:
                continue
            if found := _scores(scores, uses):
                # The fill replaces an earlier bias too: two fills would add up to minus infinity.
                kept, filled = found[2] or np.float32(0), np.float32(fill)
                ends = (kept, filled) if is_kept else (filled, kept)
                return found[0], found[1], compute(where, mask, *ends)
    return None


def _number(value: Value) -> float | None:
    return float(value.constant.item()) if value.is_constant and product(value.shape) == 1 else None


def _unscaled(x: Value) -> tuple[Value, float]:
    """Split off a constant positive factor."""
    if node := made_by(x, "Mul", "Div"):
        for inner, other in [node.operands, node.operands[::-1]][: 2 if node.op == "Mul" else 1]:
            if (factor := _number(other)) and 0 < factor < math.inf and inner.shape == x.shape:
                return inner, factor if node.op == "Mul" else 1 / factor
    return x, 1.0


def _transposed(x: Value) -> Value:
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


def _without_nan_guard(x: Value) -> Value:
    """Look through `where(isnan(p), 0, p)`: the kernel gives zeros for a row that is all masked."""
    if choice := made_by(x, "Where"):
        mask, fill, weights = choice.operands
        if (test := made_by(mask, "IsNaN")) and test.operands[0] is weights and _number(fill) == 0:
            return weights
    return x
