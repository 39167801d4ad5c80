"""Trace a plan's steps back to the model's own values and nodes, by the names that passes keep."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from octavo.compiler.passes.signedness import FLIPPED
from octavo.engine.program import Variant
from octavo.graph.copying import bodies_of, captures_of
from octavo.graph.nodes import Node, Value, topological_order
from octavo.runtime.plan import Tensor


class Stored(NamedTuple):
    """A value that a step stores. `nodes` define it from the inputs and what was stored before."""

    value: Value
    tensor: Tensor
    nodes: list[Node]
    is_flipped: bool


class Origins:
    """The model's nodes behind one plan, as one graph with the nodes of its bodies among them.

    What passes into a loop's body or out of a body is `given`: the plan stores it, but no node here
    defines it. `stored` has the values of each step.
    """

    def __init__(self, variant: Variant) -> None:
        self._inlined = variant.stage.inlined
        self.inputs = variant.graph.inputs
        self.nodes: list[Node] = []
        self.given: set[Value] = set()
        self._named: dict[str, Value] = {}
        self._add(variant.graph.outputs, {value: value for value in self.inputs})

        known = set(self.inputs)
        self.stored: list[list[Stored]] = []
        for step in variant.executor.plan.steps:
            self.stored.append([])
            for name, tensor in step.summary.results:
                if value := self._named.get(name) or self._named.get(name.removesuffix(FLIPPED)):
                    nodes = topological_order([value], known)
                    self.stored[-1].append(Stored(value, tensor, nodes, name != value.name))
                    known.add(value)

    def _add(self, outputs: Sequence[Value], own: dict[Value, Value]) -> list[Value]:
        """`own` has what stands for each of a graph's values here, to begin with for its inputs."""
        for node in topological_order(outputs, set(own)):
            inputs = [value and own.get(value, value) for value in node.inputs]
            branch = next((self._inlined.get(x.name) for x in node.outputs if x.name), None)
            if branch:
                own.update(zip(node.outputs, self._add_body(node, branch, own), strict=False))
                continue
            if bodies_of(node):
                for name in ("body", "then_branch", "else_branch"):
                    if name in node.attributes:
                        self._add_body(node, name, own)
                results = [self._new_given(value) for value in node.outputs]
                self.nodes.append(Node(node.op, inputs, [], name=node.name))
            elif inputs == node.inputs:
                results = node.outputs
                self.nodes.append(node)
            else:
                results = [Value(value.name) for value in node.outputs]
                self.nodes.append(Node(node.op, inputs, results, node.attributes, node.name))
            own.update(zip(node.outputs, results, strict=True))
            self._named |= {value.name: value for value in results}
        return [own.get(value, value) for value in outputs]

    def _add_body(self, node: Node, name: str, outer: dict[Value, Value]) -> list[Value]:
        body = node.attributes[name]
        own = {inner: outer.get(x, x) for inner, x in captures_of(node, body).items()}
        own |= {value: self._new_given(value) for value in body.inputs if value not in own}
        return self._add(body.outputs, own)

    def _new_given(self, value: Value) -> Value:
        self.given.add(given := Value(value.name))
        self._named[value.name] = given
        return given
