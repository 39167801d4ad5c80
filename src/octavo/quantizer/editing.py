"""Make a changed copy of a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from octavo.dtypes.elements import Array
from octavo.graph.copying import copy_graph, graphs_in
from octavo.graph.model import Model
from octavo.graph.nodes import Graph, Node, Value, constant

Operand: TypeAlias = "Value | Array | np.generic | None"


class Editor:
    """Builds nodes on a model's values, which `finish` puts in the place of those it replaces."""

    def __init__(self, source: Model) -> None:
        self._source = source
        self._replacements: dict[Value, Value] = {}
        self._inputs: dict[Node, dict[int, Operand]] = {}
        # The constant holds the array, which keeps its id from being used again.
        self._constants: dict[object, Value] = {}

    def value_of(self, operand: Operand) -> Value | None:
        """The same array is stored once, and so are equal short ones."""
        if operand is None or isinstance(operand, Value):
            return operand
        short = operand.size <= 4
        key = (operand.dtype, operand.shape, operand.tobytes()) if short else id(operand)
        if key not in self._constants:
            self._constants[key] = constant(operand)
        return self._constants[key]

    def add(self, op: str, /, *inputs: Operand, name: str = "", **attributes: Any) -> Value:
        """Return the output of a new node."""
        return Node(op, [*map(self.value_of, inputs)], [Value()], attributes, name).outputs[0]

    def reduce(self, op: str, x: Value, axes: Sequence[int]) -> Value:
        return self.add(op, x, np.array(axes, np.int64))

    def repeat(self, node: Node, inputs: Sequence[Operand]) -> list[Value]:
        """Return the outputs of a copy of a node, with other inputs."""
        outputs = [Value() for _ in node.outputs]
        Node(node.op, [*map(self.value_of, inputs)], outputs, node.attributes, node.name)
        return outputs

    def replace(self, old: Value, new: Value) -> None:
        self._replacements[old] = new

    def replace_inputs(self, node: Node, inputs: Mapping[int, Operand]) -> None:
        """Change some of a node's inputs, by position. Earlier changes to the others stay."""
        changed = self._inputs.setdefault(node, dict(enumerate(node.inputs)))
        changed.update(inputs)
        outputs = self.repeat(node, [changed.get(i) for i in range(max(changed) + 1)])
        self._replacements.update(zip(node.outputs, outputs, strict=True))

    def finish(self) -> Model:
        return with_graph(self._source, copy_graph(self._source.graph, self._replacements))


def with_graph(model: Model, graph: Graph) -> Model:
    """An input that was only the default of a weight goes when the weight does."""
    gone = _read_by(model.graph) - _read_by(graph) if model.overridable else set()
    overridable = {value: port for value, port in model.overridable.items() if value not in gone}
    return replace(model, graph=graph, overridable=overridable)


def _read_by(outermost: Graph) -> set[Value]:
    read: set[Value] = set()
    for graph in graphs_in(outermost):
        read.update(graph.outputs, *(node.operands for node in graph.nodes()))
    return read
