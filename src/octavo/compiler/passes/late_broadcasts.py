"""Compute before broadcasting, and not after.

Exporters spread a padding mask over all the queries and then do arithmetic on it. Done late, the
spreading is only a view, so the mask's time and memory stay linear in the length.
"""

from __future__ import annotations

import numpy as np

from octavo.compiler.fusion import has_trait
from octavo.compiler.passes.merging import expression_of, reduces
from octavo.compiler.rewriting import Uses, made_by
from octavo.dtypes.elements import is_integer
from octavo.graph.dims import product
from octavo.graph.nodes import Node, Value
from octavo.ops.core.build import as_value, call, op
from octavo.ops.core.table import Trait


def settle_range_tests(node: Node, _: Uses) -> Value | None:
    """`transformers` lets every query see every key by testing `arange(queries) >= 0`."""
    if node.op != "GreaterOrEqual" or not is_integer(node.operands[0].dtype):
        return None
    positions, bound = node.operands
    while positions.producer and has_trait(positions.producer, Trait.PERMUTATION):
        positions = positions.producer.operands[0]
    if not (count := made_by(positions, "Range")):
        return None
    start, step = count.operands[0], count.operands[2]
    if not all(x.is_constant and product(x.shape) == 1 for x in (start, step, bound)):
        return None
    if step.constant.item() < 0 or start.constant.item() < bound.constant.item():
        return None
    return op.Expand(np.True_, list(node.outputs[0].shape))


def map_before_broadcasts(node: Node, _: Uses) -> Value | None:
    if node.op != "octavo.Map" or reduces(expression_of(node)):
        return None
    sources = [_before_broadcast(x) for x in node.operands]
    if all(source is x for source, x in zip(sources, node.operands, strict=True)):
        return None
    early, shape = call("octavo.Map", *sources, **node.attributes), node.outputs[0].shape
    return None if product(early.shape) == product(shape) else op.Expand(early, list(shape))


def _before_broadcast(x: Value) -> Value:
    """With fixed shapes, a test of positions has become a constant that repeats one answer."""
    if x.is_constant:
        repeats = x.dtype == np.bool_ and x.constant.size > 1 and x.constant.all()
        return as_value(np.True_) if repeats else x
    while spread := made_by(x, "Expand"):
        x = spread.operands[0]
    return x
