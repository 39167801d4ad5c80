"""Reduce what is left after the fusions to the forms that have kernels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from octavo.compiler.fusion import has_trait
from octavo.compiler.passes.merging import expression_of, reduces, widens
from octavo.compiler.rewriting import Uses, before_round_trip, made_by
from octavo.dtypes.elements import is_float, name_of
from octavo.graph import expression
from octavo.graph.dims import product
from octavo.graph.expression import Expr, apply, literal
from octavo.graph.nodes import Node, Value
from octavo.ops.core.build import as_value, build, call, compute, expand, op
from octavo.ops.core.shorthand import along, transpose, widen, widen_value
from octavo.ops.core.table import Trait, lookup
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.math.reductions import reduced_axes
from octavo.ops.onnx.tensor.movement import reshaped

_ROW_REDUCTIONS = {
    "ReduceSum": "row_sum",
    "ReduceMean": "row_sum",
    "ReduceMax": "row_max",
    "ReduceMin": "row_min",
}
_BIAS_POSITIONS = {"Conv": 2, "com.microsoft.MatMulNBits": 5}
# Their kernels compute in float32, so narrower floats are widened around them.
_WIDENED = Trait.MATRIX_PRODUCT | Trait.CONVOLUTION | Trait.POOL | Trait.ATTENTION
_ALSO_WIDENED = ("RoiAlign", "CumSum", "CumProd", "LinearAttention")


def canonicalize(node: Node, uses: Uses) -> Sequence[Value] | Value | None:
    if lookup(node.op).form in ("elementwise", "composite"):
        return expand(node)
    if node.op == "octavo.Map":
        return _simplified(node)
    if has_trait(node, Trait.PERMUTATION):
        unmoved = before_round_trip(node.outputs[0], uses)
        return _moved_while_narrow(node) if unmoved is node.outputs[0] else unmoved
    if node.op in _ROW_REDUCTIONS:
        return _as_rows(node)
    is_widened = has_trait(node, _WIDENED) or node.op in _ALSO_WIDENED
    if is_widened and _is_narrow(node.operands[0]):
        inputs = [widen_value(x) if x and _is_narrow(x) else x for x in node.inputs]
        results = build(node.op, inputs, node.attributes, len(node.outputs))
        return [cast_to(new, old.dtype) for new, old in zip(results, node.outputs, strict=True)]
    if node.op in _BIAS_POSITIONS and (bias := node.input(_BIAS_POSITIONS[node.op])):
        y = call(node.op, *node.inputs[: _BIAS_POSITIONS[node.op]], **node.attributes)
        return op.Add(y, along(bias, 1 if node.op == "Conv" else -1, y.ndim))
    if has_trait(node, Trait.MATRIX_PRODUCT):
        return _without_vectors(node)
    return None


def _without_vectors(node: Node) -> Value | None:
    """Make a matrix of an operand that is a vector. Weights that attributes shape are none."""
    a, b = node.operands[:2]
    is_vector = b.ndim == 1 and not node.attributes
    if a.ndim > 1 and not is_vector:
        return None
    a = a if a.ndim > 1 else reshaped(a, (1, *a.shape))
    b = reshaped(b, (*b.shape, 1)) if is_vector else b
    result = call(node.op, a, b, *node.inputs[2:], **node.attributes)
    return reshaped(result, node.outputs[0].shape)


def _moved_while_narrow(move: Node) -> Value | None:
    """Widen after a movement and not before, so that the widening can merge with its reader."""
    source = made_by(move.operands[0], "octavo.Map")
    if source is None or not widens(source) or reduces(expression_of(source)):
        return None
    large, *others = sorted(source.operands, key=lambda x: product(x.shape) == 1)
    if large.shape != source.outputs[0].shape or any(product(x.shape) != 1 for x in others):
        return None
    moved = call(move.op, large, *move.inputs[1:], **move.attributes)
    operands = (moved if x is large else reshaped(x, ()) for x in source.operands)
    result = call("octavo.Map", *operands, **source.attributes)
    return result if result.shape == move.outputs[0].shape else None


def _is_narrow(x: Value) -> bool:
    return is_float(x.dtype) and x.dtype.itemsize == 2


def _as_rows(node: Node) -> Value | None:
    x, mean = node.operands[0], node.op == "ReduceMean"
    gone = reduced_axes(x, node.input(1), node.attributes["noop_with_empty_axes"])
    if not gone or not (is_float(x.dtype) or (x.dtype.kind in "iu" and not mean)):
        return None
    kept = [axis for axis in range(x.ndim) if axis not in gone]
    length = product(x.shape[axis] for axis in gone)
    rows = reshaped(transpose(x, [*kept, *gone]), (*(x.shape[axis] for axis in kept), length))

    def reduced(row: Expr, count: Expr | None = None) -> Expr:
        total = apply(_ROW_REDUCTIONS[node.op], widen(row))
        return (total if count is None else total / count.cast(total.dtype)).cast(row.dtype)

    return reshaped(compute(reduced, rows, *[as_value(length)] * mean), node.outputs[0].shape)


def _simplified(node: Node) -> Value | None:
    """Compile in the constants that change which code is best. Others stay in memory, so that
    layers that differ only in their scales share one kernel."""
    (before,), shape = node.attributes["expressions"], node.outputs[0].shape

    def number(expr: Expr) -> float | None:
        if expr.op == "cast":
            return number(expr.arguments[0]) if expr.dtype.kind == "f" else None
        value = node.operands[expr.payload] if expr.op == "operand" else None
        if value and value.is_constant and product(value.shape) == 1 and value.dtype.kind in "biuf":
            return value.constant.item()
        return expr.payload if expr.op == "literal" else None

    def change(expr: Expr) -> Expr:
        if expr.op == "pow":
            cheaper = _power(expr.arguments[0], number(expr.arguments[1]))
            return expr if cheaper is None else cheaper
        if expr.op == "div" and expr.dtype.kind == "f" and number(expr.arguments[1]) == 1:
            return expr.arguments[0]
        if expr.op == "operand" and (value := number(expr)) is not None:
            wide_integer = expr.dtype.kind in "iu" and expr.dtype.itemsize > 2
            if wide_integer or value == 0 or (name_of(expr.dtype) == "int8" and value == -128):
                return literal(value, expr.dtype)
        return expr

    (after,) = expression.transform([before], change)
    if after.op == "operand" and node.operands[after.payload].shape == shape:
        return node.operands[after.payload]
    if after is before:
        return None
    result = call("octavo.Map", *node.operands, expressions=(after,))
    return result if result.shape == shape else op.Expand(result, list(shape))


def _power(x: Expr, exponent: float | None) -> Expr | None:
    if x.dtype != np.float32 or exponent not in (-1, 0.5, 1, 2, 3, 4):
        return None
    # pow(-inf, 0.5) is inf, and pow(-0.0, 0.5) is 0.0.
    root = expression.where(apply("equal", x, -np.inf), np.inf, apply("sqrt", x + 0.0))
    return {-1: 1 / x, 0.5: root, 1: x, 2: x * x, 3: x * x * x, 4: (x * x) * (x * x)}[exponent]
