"""Compiled programs for the parts of a node whose output shapes depend on data."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from octavo.graph.nodes import Graph, Node, Value
from octavo.ops.core.interpreter import Body


class CompiledOperators:
    """Called like `evaluate`, with attributes that are hashable. `prepare` compiles a graph."""

    def __init__(self, name: str, prepare: Callable[[Graph], Body]) -> None:
        self._name, self._prepare = name, prepare
        self._programs: dict[Hashable, Body] = {}

    def __call__(
        self, operator: str, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int
    ) -> list[Any]:
        key = (operator, outputs, *(x is None for x in inputs), *attributes.items())
        if key not in self._programs:
            values = [None if x is None else Value() for x in inputs]
            results = [Value(f"{self._name}:{i}") for i in range(outputs)]
            node = Node(operator, values, results, dict(attributes), self._name)
            self._programs[key] = self._prepare(Graph(node.operands, results))
        return self._programs[key]([x for x in inputs if x is not None])
