"""Multiply only the rows that a Slice keeps, as when a decoder gives its last token's logits."""

from __future__ import annotations

from octavo.compiler.fusion import has_trait
from octavo.compiler.passes.merging import expression_of, reduces
from octavo.compiler.rewriting import Uses
from octavo.graph.dims import Size
from octavo.graph.nodes import Node, Value
from octavo.ops.core.build import call, op
from octavo.ops.core.table import Trait
from octavo.ops.onnx.tensor.movement import reshaped, slice_windows

# How many elementwise nodes may lie between the product and the Slice.
_MAX_DEPTH = 8


def slice_before_products(node: Node, uses: Uses) -> Value | None:
    if node.op != "Slice" or node.operands[0].ndim < 2:
        return None
    x, (result,) = node.operands[0], node.outputs
    *outer, (first, step), columns = slice_windows(*node.inputs)  # type: ignore[arg-type]
    others_are_whole = result.shape == (*x.shape[:-2], result.shape[-2], x.shape[-1])
    if not others_are_whole or step != 1 or any(window != (0, 1) for window in (*outer, columns)):
        return None
    return None if result.shape == x.shape else _computed(x, first, result.shape[-2], uses, 0)


def _computed(x: Value, first: Size, count: Size, uses: Uses, depth: int) -> Value | None:
    """Compute just these rows of a value, or return None if that would shrink no product."""
    node = x.producer
    if not node or x.is_constant or not uses.is_private(x) or depth > _MAX_DEPTH:
        return None

    def has_rows(value: Value) -> bool:
        return value.ndim >= 2 and value.shape[-2] != 1

    def cut(value: Value) -> Value:
        if not has_rows(value):
            return value
        rows = op.Slice(value, [first], [first + count], [-2])
        return reshaped(rows, (*value.shape[:-2], count, value.shape[-1]))

    if has_trait(node, Trait.MATRIX_PRODUCT):
        a, weights = node.operands[:2]
        zero_points = node.input(2) if node.op == "MatMulInteger" else None
        if not has_rows(a) or weights.ndim < 2 or (zero_points and zero_points.shape[-1:] > (1,)):
            return None
        inputs = [value and cut(value) if value is zero_points else value for value in node.inputs]
        return call(node.op, cut(a), *inputs[1:], **node.attributes)
    if node.op != "octavo.Map" or reduces(expression_of(node)):
        return None
    inner = [
        _computed(v, first, count, uses, depth + 1) if has_rows(v) else None for v in node.operands
    ]
    if not any(inner):
        return None
    operands = (rows or cut(value) for rows, value in zip(inner, node.operands, strict=True))
    return call(node.op, *operands, **node.attributes)
