"""Give an integer product the zero points that the model subtracts after it.

    q @ w - z * column_sums(w) = (q - z) @ w

Models spell it the first way because ONNX Runtime refuses a zero point for each row. Both sides
wrap alike in int32, and the kernel is quicker when it knows where each row's values are centred.
"""

from __future__ import annotations

import numpy as np

from octavo.compiler.rewriting import Uses, made_by
from octavo.graph.expression import operand
from octavo.graph.nodes import Node, Value
from octavo.ops.core.build import op


def absorb_row_zero_points(node: Node, uses: Uses) -> Value | None:
    if node.op != "Sub":
        return None
    sums, correction = node.operands
    product, term = made_by(sums, "MatMulInteger"), made_by(correction, "Mul")
    if not product or not term or not uses.is_private(sums) or sums.shape != node.outputs[0].shape:
        return None
    q, w = product.operands[:2]
    given = product.input(2)
    if q.ndim < 2 or (given and (not given.is_constant or given.constant.any())):
        return None
    for widened, column_sums in (term.operands, term.operands[::-1]):
        if (
            (cast := made_by(widened, "octavo.Map"))
            and cast.attributes["expressions"] == (operand(0, q.dtype).cast(np.int32),)
            and cast.operands[0].type == (q.dtype, (*q.shape[:-1], 1))
            and _are_column_sums(column_sums, w, product.input(3))
        ):
            return op.MatMulInteger(q, w, cast.operands[0], product.input(3))
    return None


def _are_column_sums(column_sums: Value, w: Value, zero_points: Value | None) -> bool:
    known = all(value.is_constant for value in (column_sums, w, zero_points) if value)
    if not known or w.ndim != 2 or column_sums.shape[-1:] != w.shape[1:]:
        return False
    expected = w.constant.sum(axis=0, dtype=np.int32)
    if zero_points:
        expected -= zero_points.constant.astype(np.int32).ravel() * np.int32(int(w.shape[0]))
    return np.array_equal(column_sums.constant.ravel(), expected)
