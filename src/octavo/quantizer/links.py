"""Which nodes read each of a model's values, in bodies too, and which values are weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from octavo.compiler.rewriting import Uses
from octavo.dtypes.elements import is_float
from octavo.graph.copying import all_nodes, bodies_of, captures_of, graphs_in
from octavo.graph.nodes import Graph, Node, Value
from octavo.ops.core.build import build, call
from octavo.ops.core.interpreter import blaming

# What exporters put between a stored constant and its use. Only the first three keep its axes.
_BETWEEN = (
    *("Identity", "Transpose", "Cast"),
    *("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Concat"),
)


@dataclass(frozen=True)
class Weights:
    """A constant. Its axes are those of `origin`, in `order`."""

    value: Value
    origin: Value
    order: tuple[int, ...]

    def transposed(self, order: tuple[int, ...]) -> Weights:
        value = call("Transpose", self.value, perm=order)
        return Weights(value, self.origin, tuple(self.order[axis] for axis in order))


class Links:
    """`nodes` are in running order. `nested` are those inside a body, and `outer` gives the value
    that each captured input of a body stands for."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = list(all_nodes(graph))
        self.nested = set(self.nodes).difference(graph.nodes())
        self.readers = Uses(graph, self.nodes).readers
        for body in list(graphs_in(graph))[1:]:
            for value in body.outputs:
                self.readers[value].append(None)
        self.outer: dict[Value, Value] = {}
        self._folded: dict[Value, Weights] = {}
        for node in self.nodes:
            for body in bodies_of(node):
                self.outer |= captures_of(node, body)
        self._fold(graph)

    def only_reader(self, value: Value, *operators: str) -> Node | None:
        """Return the one thing that needs a value, if it is one of these operators."""
        readers = self.readers[value]
        node = readers[0] if len(readers) == 1 else None
        return node if node and node.op in operators else None

    def weights(self, value: Value | None) -> Weights | None:
        """Find a float constant, through the nodes that exporters put between it and its use."""
        found = self._constant(value)
        return found if found and is_float(found.value.dtype) else None

    def behind(self, values: Iterable[Value], passes: Callable[[Node], bool]) -> set[Value]:
        """Return these values and all that they are computed from, through nodes that pass."""
        found: set[Value] = set()
        waiting = list(values)
        while waiting:
            if (value := waiting.pop()) in found:
                continue
            found.add(value)
            if value in self.outer:
                waiting.append(self.outer[value])
            elif (node := value.producer) and passes(node):
                waiting += node.operands
                waiting += (result for body in bodies_of(node) for result in body.outputs)
        return found

    def _constant(self, value: Value | None) -> Weights | None:
        while value in self.outer:
            value = self.outer[value]
        if value and value.is_constant and value.type:
            return Weights(value, value, tuple(range(value.ndim)))
        return self._folded.get(value) if value else None

    def _fold(self, graph: Graph) -> None:
        for node in graph.nodes():
            for body in bodies_of(node):
                self._fold(body)
            if node.op not in _BETWEEN or not all(map(self._constant, node.operands)):
                continue
            found = [self._constant(value) for value in node.inputs]
            inputs, first = [x.value if x else None for x in found], found[0]
            assert first
            with blaming(node):
                results = build(node.op, inputs, node.attributes, len(node.outputs))
            for value, result in zip(node.outputs, results, strict=True):
                if node.op == "Cast" and is_float(result.dtype) and not _widens(first, result):
                    continue
                if node.op == "Transpose":
                    order = node.attributes.get("perm") or range(result.ndim)[::-1]
                    self._folded[value] = first.transposed(tuple(order))
                elif node.op in ("Identity", "Cast"):
                    self._folded[value] = Weights(result, first.origin, first.order)
                else:
                    self._folded[value] = Weights(result, value, tuple(range(result.ndim)))


def _widens(source: Weights, result: Value) -> bool:
    """Integers that are cast to floats are quantized already."""
    return is_float(source.value.dtype) and source.value.dtype.itemsize <= result.dtype.itemsize
