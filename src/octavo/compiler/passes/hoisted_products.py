"""Multiply all the steps of a sequence by their weights at once, before the loop that takes them.

A recurrent layer that is written as a loop would otherwise read those weights again for each step.
"""

from __future__ import annotations

from functools import partial

from octavo.compiler.rewriting import Uses, made_by, rewrite
from octavo.compiler.scalars import is_known
from octavo.graph.appending import FIRST_CARRIED_IN
from octavo.graph.copying import captures_of
from octavo.graph.dims import Size, typical
from octavo.graph.nodes import Graph, Node, Value
from octavo.ops.core.build import op


def hoist_products(graph: Graph) -> None:
    for node in graph.nodes():
        if node.op == "Loop":
            rewrite(node.attributes["body"], partial(_hoisted, node))


def _iterations(loop: Node) -> Size:
    """Return 0 unless the loop has a stack, or is sure to reach its limit."""
    carried = len(loop.inputs) - FIRST_CARRIED_IN - loop.attributes["captured"]
    if stacks := loop.outputs[carried:]:
        return stacks[0].shape[0]
    limit, again = loop.inputs[0], loop.attributes["body"].outputs[0]
    return limit.sizes()[0] if limit and is_known(limit) and again.is_constant else 0


def _hoisted(loop: Node, node: Node, _: Uses) -> Value | None:
    if node.op != "MatMul" or not (gather := made_by(node.operands[0], "Gather")):
        return None
    body, weights, (steps, position) = loop.attributes["body"], node.operands[1], gather.operands
    sequence, axis = captures_of(loop, body).get(steps), gather.attributes["axis"] % steps.ndim
    if not sequence or not weights.is_constant or weights.ndim != 2 or axis == steps.ndim - 1:
        return None
    if not 0 < typical(steps.shape[axis]) <= 2 * typical(_iterations(loop)):
        return None
    products = op.MatMul(sequence, weights)
    products.producer.name = node.name
    loop.inputs.append(products)
    body.inputs.append(Value(type=products.type))
    loop.attributes["captured"] += 1
    return op.Gather(body.inputs[-1], position, axis=axis)
