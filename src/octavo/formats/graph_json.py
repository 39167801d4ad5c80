"""Graphs as JSON, for model files and cached plans.

Values are numbered so that all that a node reads, its bodies included, comes before what it gives.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import UnsupportedError
from octavo.graph.nodes import Graph, Node, Value, topological_order


class Encoder:
    """Collects `values` and the records of `nodes`. `store` gives what stands for an array.

    The `known` values keep their numbers, and what lies behind them is left out.
    """

    through_constants = False

    def __init__(self, store: Callable[[Array], Any], known: Sequence[Value] = ()) -> None:
        self.store = store
        self.values = list(known)
        self.numbers = {value: number for number, value in enumerate(known)}
        self.nodes: list[list[Any]] = []

    def graph(self, graph: Graph) -> dict[str, list[int]]:
        return {"inputs": self.add(graph.inputs), "outputs": self.add(graph.outputs)}

    def add(self, values: Sequence[Value]) -> list[int]:
        """Record the nodes behind the values, and return the values' numbers."""
        for node in topological_order(
            values, self.numbers, through_constants=self.through_constants
        ):
            attributes = self.attributes(node.attributes)
            inputs = [value and self._number(value) for value in node.inputs]
            outputs = [self._number(value) for value in node.outputs]
            self.nodes.append([node.op, node.name, inputs, outputs, attributes])
        return [self._number(value) for value in values]

    def attributes(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.attribute(item) for name, item in attributes.items()}

    def attribute(self, item: Any) -> Any:
        if item is None or type(item) in (int, str, bool):
            return item
        if type(item) is float:
            return item if math.isfinite(item) else {"float": repr(item)}
        if type(item) in (tuple, list):
            return [self.attribute(part) for part in item]
        if isinstance(item, np.ndarray):
            return {"tensor": self.store(item)}
        if isinstance(item, Graph):
            return {"graph": self.graph(item)}
        raise UnsupportedError(f"an attribute of type {type(item).__name__} cannot be stored")

    def _number(self, value: Value) -> int:
        if (number := self.numbers.get(value)) is None:
            number = self.numbers[value] = len(self.values)
            self.values.append(value)
        return number


class Decoder:
    """Links `values` with nodes. `fetch` gives the array that a stored item stands for."""

    def __init__(self, values: Sequence[Value], fetch: Callable[[Any], Array]) -> None:
        self.values, self.fetch = values, fetch

    def nodes(self, records: Iterable[Sequence[Any]]) -> list[Node]:
        values = self.values
        return [
            Node(
                op,
                [None if number is None else values[number] for number in inputs],
                [values[number] for number in outputs],
                self.attributes(attributes),
                name,
            )
            for op, name, inputs, outputs, attributes in records
        ]

    def graph(self, record: Mapping[str, Sequence[int]]) -> Graph:
        return Graph(self.select(record["inputs"]), self.select(record["outputs"]))

    def select(self, numbers: Iterable[int]) -> list[Value]:
        return [self.values[number] for number in numbers]

    def attributes(self, records: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.attribute(item) for name, item in records.items()}

    def attribute(self, item: Any) -> Any:
        if type(item) is list:
            return tuple(map(self.attribute, item))
        if type(item) is dict:
            ((kind, contents),) = item.items()
            return self.tagged(kind, contents)
        return item

    def tagged(self, kind: str, contents: Any) -> Any:
        match kind:
            case "float":
                return float(contents)
            case "tensor":
                return self.fetch(contents)
            case "graph":
                return self.graph(contents)
        raise ValueError(f"an attribute has the unknown kind {kind!r}")
