"""Take out of a Loop the values that it carries unchanged, as TensorFlow's loops do weights."""

from __future__ import annotations

from collections.abc import Container

from octavo.graph.appending import FIRST_CARRIED_IN, FIRST_CARRIED_OUT
from octavo.graph.nodes import Graph, Node, Value, untyped


def without_invariants(loop: Node, overridable: Container[Value]) -> list[Value]:
    """Edit a Loop so that its body uses such values directly, if they are constants that no feed
    overrides, or else captures them. Return what stands for each of the outputs that it had."""
    body: Graph = loop.attributes["body"]
    results, end = list(loop.outputs), len(loop.inputs) - loop.attributes["captured"]
    count = end - FIRST_CARRIED_IN
    if len(body.inputs) != len(loop.inputs) or len(body.outputs) < FIRST_CARRIED_OUT + count:
        return results
    constants: dict[Value, Value] = {}
    for i in reversed(range(count)):
        taken, given = FIRST_CARRIED_IN + i, FIRST_CARRIED_OUT + i
        outer, inner = loop.inputs[taken], body.inputs[taken]
        if outer is None or _source(body.outputs[given]) is not inner:
            continue
        del loop.inputs[taken], body.inputs[taken], body.outputs[given]
        stacks = loop.attributes["empty_stacks"]
        loop.attributes["empty_stacks"] = (*stacks[:given], *stacks[given + 1 :])
        if i < len(results):
            del loop.outputs[i]
            results[i] = untyped("Identity", outer)
        if outer.is_constant and outer not in overridable:
            constants[inner] = outer
        else:
            loop.inputs.append(outer)
            body.inputs.append(inner)
            loop.attributes["captured"] += 1
    for node in body.nodes():
        node.inputs = [value and constants.get(value, value) for value in node.inputs]
    body.outputs = [constants.get(value, value) for value in body.outputs]
    return results


def _source(value: Value) -> Value:
    while value.producer and value.producer.op == "Identity" and value.producer.operands:
        value = value.producer.operands[0]
    return value
