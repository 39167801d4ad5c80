"""Trace a plan's steps back to the model's own values and nodes, by the names that passes keep."""

from __future__ import annotations

from typing import NamedTuple

from octavo.engine.program import Variant
from octavo.graph.nodes import Graph, Node, Value, topological_order
from octavo.runtime.plan import Tensor


class Stored(NamedTuple):
    """A value that a step stores. `nodes` define it from the inputs and what was stored before."""

    value: Value
    tensor: Tensor
    nodes: list[Node]


def own_nodes(graph: Graph) -> list[Node]:
    """Return the nodes of a graph whose inputs may have producers, as a later stage's do."""
    return topological_order(graph.outputs, set(graph.inputs))


def values_by_name(graph: Graph) -> dict[str, Value]:
    return {value.name: value for node in own_nodes(graph) for value in node.outputs}


def stored_by_step(variant: Variant) -> list[list[Stored]]:
    named, known = values_by_name(variant.graph), set(variant.graph.inputs)
    steps: list[list[Stored]] = []
    for step in variant.executor.plan.steps:
        steps.append([])
        for name, tensor in step.summary.results:
            if value := named.get(name):
                steps[-1].append(Stored(value, tensor, topological_order([value], known)))
                known.add(value)
    return steps
