"""Turn a product of one-hot rows into a gather. JAX and TensorFlow export embeddings that way."""

from __future__ import annotations

import numpy as np

from octavo.compiler.rewriting import Uses, made_by
from octavo.graph.expression import Expr, apply, literal, operand, where
from octavo.graph.nodes import Node, Value
from octavo.jit.values import F32
from octavo.ops.core.build import compute, op
from octavo.ops.onnx.tensor.movement import reshaped


def gather_one_hot(node: Node, _: Uses) -> Value | None:
    """The weights must be finite, since the product would multiply all of them by zero."""
    if node.op != "MatMul" or not (weights := node.operands[1]).is_constant or weights.ndim != 2:
        return None
    rows = node.operands[0]
    if not (indices := _hot_positions(rows)) or not np.isfinite(weights.constant).all():
        return None
    count, columns = weights.constant.shape

    def row_for(index: Expr) -> Expr:
        wide = index.cast(np.int64)
        return where(apply("and", wide >= 0, wide < count), wide, literal(count, np.int64))

    table = op.Concat(weights, np.zeros((1, columns), F32), axis=0)
    return op.Gather(table, compute(row_for, reshaped(indices, rows.shape[:-1])))


def _hot_positions(rows: Value) -> Value | None:
    """Return the integers that were compared with 0, 1, 2 and so on to make these rows."""
    cast = made_by(rows, "octavo.Map")
    if not cast or cast.attributes["expressions"] != (operand(0, np.dtype(bool)).cast(F32),):
        return None
    equal = made_by(cast.operands[0], "octavo.Map")
    if not equal or len(equal.operands) != 2 or equal.operands[0].dtype.kind not in "iu":
        return None
    (test,), pair = equal.attributes["expressions"], enumerate(equal.operands)
    if test.op != "equal" or set(test.arguments) != {operand(i, x.dtype) for i, x in pair}:
        return None
    indices, positions = sorted(map(_unexpanded, equal.operands), key=lambda x: x.is_constant)
    is_column = indices.shape == (*rows.shape[:-1], 1)
    if not is_column or not positions.is_constant or positions.shape[-1:] != rows.shape[-1:]:
        return None
    counts = np.array_equal(positions.constant.ravel(), np.arange(positions.constant.shape[-1]))
    return indices if counts else None


def _unexpanded(x: Value) -> Value:
    return x.producer.operands[0] if made_by(x, "Expand") and x.producer else x
