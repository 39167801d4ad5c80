"""Normalize a convolution's images without leaving their channels-last layout.

An instance or group normalization takes each channel, or a few, as one row. Such a row is spread
over the whole image, so each sum is instead taken along the image's lines, which are in cache, and
then over those. What is left is elementwise, and merges with the activation after it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from octavo.compiler.fusion import has_trait
from octavo.compiler.passes.merging import expression_of, reduces
from octavo.compiler.rewriting import Uses, made_by
from octavo.graph.dims import product, typical
from octavo.graph.expression import Expr, operand, walk
from octavo.graph.nodes import Node, Value
from octavo.graph.primitives import ROW_REDUCTIONS
from octavo.jit.values import LANES
from octavo.ops.core.build import as_value, call, op
from octavo.ops.core.shorthand import expand, flatten_from
from octavo.ops.core.table import Trait
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.math.reductions import reduced_axes
from octavo.ops.onnx.tensor.movement import reshaped

# A smaller image is not worth the further steps.
_MIN_ELEMENTS = 1 << 16
_MIN_LINES = 48
_MAX_DEPTH = 24


def normalize_channels_last(node: Node, uses: Uses) -> Value | None:
    """Match the Reshape that makes images of the normalized rows again."""
    if node.op != "Reshape" or not (norm := made_by(node.operands[0], "octavo.Map")):
        return None
    (shape, result), expr = (node.outputs[0].shape, node.operands[0]), expression_of(norm)
    if len(shape) < 4 or result.ndim != 3 or not reduces(expr) or not uses.is_private(result):
        return None
    rows, *others = sorted(norm.operands, key=lambda x: x.shape[-1:] in ((), (1,)))
    if rows.shape != result.shape or any(x.shape[-1:] not in ((), (1,)) for x in others):
        return None
    if not (move := made_by(rows, "Reshape")) or (x := move.operands[0]).shape != shape:
        return None
    (images, channels), groups = shape[:2], rows.shape[1]
    if not (isinstance(channels, int) and isinstance(groups, int)) or rows.shape[0] != images:
        return None
    if channels < LANES or not groups or channels % groups or not _follows_convolution(x):
        return None
    sums_only = all(e.op == "row_sum" for e in walk([expr]) if e.op in ROW_REDUCTIONS)
    if not sums_only or typical(product(shape)) < _MIN_ELEMENTS:
        return None
    return _on_images(norm, rows, x, groups)


def average_by_lines(node: Node, _: Uses) -> Value | None:
    """Global pooling likewise. Each thread then sums the lines that it has just written."""
    if node.op != "ReduceMean" or (x := node.operands[0]).ndim != 4 or x.dtype != np.float32:
        return None
    axes = reduced_axes(x, node.input(1), node.attributes["noop_with_empty_axes"])
    if sorted(axes) != [2, 3] or min(map(typical, x.shape[2:])) < _MIN_LINES:
        return None
    if typical(x.shape[1]) < LANES or not _follows_convolution(x):
        return None
    total, area = _sums_by_lines(x), cast_to(as_value(product(x.shape[2:])), x.dtype)
    return reshaped(op.Div(total, area), node.outputs[0].shape)


def _sums_by_lines(x: Value) -> Value:
    """Return `[images, channels, 1]`."""
    return op.ReduceSum(flatten_from(op.ReduceSum(x, [-1]), 2), [-1])


def _follows_convolution(x: Value) -> bool:
    for _ in range(_MAX_DEPTH):
        if not (node := x.producer) or has_trait(node, Trait.CONVOLUTION | Trait.POOL):
            return node is not None
        if not (images := [y for y in node.operands if y.ndim >= 4 and not y.is_constant]):
            break
        x = images[0]
    return False


def _on_images(norm: Node, rows: Value, x: Value, groups: int) -> Value | None:
    (images, channels, *_), expr = x.shape, expression_of(norm)
    grouped, ones = (images, groups, channels // groups), [1] * (x.ndim - 2)

    @cache
    def varies(e: Expr) -> bool:
        """Whether a part changes along a row."""
        if e.op == "operand":
            return norm.operands[e.payload] is rows
        return e.op != "row_sum" and any(map(varies, e.arguments))

    @cache
    def for_rows(e: Expr) -> Value | None:
        """Return the value of a part that starts a row's own arithmetic."""
        if e.op != "row_sum":
            return norm.operands[e.payload] if e.op == "operand" else None
        sums = reshaped(_sums_by_lines(_computed(e.arguments[0], for_images)), grouped)
        return sums if channels == groups else op.ReduceSum(sums, [-1])

    @cache
    def for_images(e: Expr) -> Value | None:
        if varies(e) or e.op == "literal":
            return x if e.op == "operand" else None
        return reshaped(expand(_computed(e, for_rows), grouped), (images, channels, *ones))

    summed = [e.arguments[0] for e in walk([expr]) if e.op == "row_sum"]
    return _computed(expr, for_images) if all(map(varies, [expr, *summed])) else None


def _computed(root: Expr, value_of: Callable[[Expr], Value | None]) -> Value:
    """Build a Map of an expression, whose operands are the outermost parts that have values."""
    operands: list[Value] = []

    @cache
    def rebuilt(e: Expr) -> Expr:
        if value := value_of(e):
            operands.append(value)
            return operand(len(operands) - 1, e.dtype)
        return Expr(e.op, e.dtype, tuple(map(rebuilt, e.arguments)), e.payload)

    expressions = (rebuilt(root),)
    return call("octavo.Map", *operands, expressions=expressions)
