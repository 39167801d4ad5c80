"""Nodes that Python runs, with compiled programs for their bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from octavo.engine.staged import CompiledOperators
from octavo.graph.appending import FIRST_CARRIED_IN, FIRST_CARRIED_OUT, appended_items
from octavo.graph.nodes import Graph, Node
from octavo.ops.core.interpreter import Body, node_function, with_bodies
from octavo.ops.onnx.control.sequences import as_sequence, of_one_dtype


class Prepare(Protocol):
    def __call__(self, graph: Graph, *, repeats: bool) -> Body:
        """Compile a graph, which either runs once in a run or `repeats`."""


def host_function(
    node: Node, prepare: Prepare, *, staged: bool = False
) -> Callable[[Sequence[Any]], list[Any]]:
    """Return a function of the inputs that are present."""
    if node.op == "Loop" and appended_items(node):
        attributes = {**node.attributes, "body": _appending_in_place(node, prepare)}
    else:
        attributes = with_bodies(node.attributes, lambda x: prepare(x, repeats=node.op != "If"))
    parts = CompiledOperators(node.name, lambda x: prepare(x, repeats=True)) if staged else None
    function = node_function(node, attributes, parts)

    def run(arrays: Sequence[Any]) -> list[Any]:
        given = iter(arrays)
        return function([value and next(given) for value in node.inputs])

    return run


def _appending_in_place(loop: Node, prepare: Prepare) -> Body:
    """Compile the body to give only the new items. Each sequence is copied once, and then grows."""
    body, items = loop.attributes["body"], appended_items(loop)
    kept = [i for i in range(len(body.inputs)) if i - FIRST_CARRIED_IN not in items]
    outputs = [items.get(i, value) for i, value in enumerate(body.outputs, -FIRST_CARRIED_OUT)]
    compiled = prepare(Graph([body.inputs[i] for i in kept], outputs), repeats=True)

    def run(inputs: Sequence[Any]) -> list[Any]:
        results, is_first = [*compiled([inputs[i] for i in kept])], not inputs[0].item()
        for i in items:
            sequence, item = inputs[FIRST_CARRIED_IN + i], results[FIRST_CARRIED_OUT + i]
            of_one_dtype([*as_sequence(sequence)[:1], item])
            results[FIRST_CARRIED_OUT + i] = sequence = [*sequence] if is_first else sequence
            sequence.append(item)
        return results

    return run
