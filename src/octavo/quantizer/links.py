"""Which node makes each of a document's values, and which read it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from onnx import NodeProto

from octavo.dtypes.elements import from_onnx, is_float
from octavo.formats.onnx_document import Document, graphs_in
from octavo.graph.nodes import Value
from octavo.ops.core.build import call
from octavo.quantizer.editing import attributes_of, operator_of


@dataclass(frozen=True)
class Weights:
    """A float constant. Its axes are those of the stored constant `origin`, in `order`."""

    value: Value
    origin: str
    order: tuple[int, ...]

    def transposed(self, order: tuple[int, ...]) -> Weights:
        value = call("Transpose", self.value, perm=order)
        return Weights(value, self.origin, tuple(self.order[axis] for axis in order))


class Links:
    """`scopes` numbers the graph that defines each node's outputs; the main graph is 0."""

    def __init__(self, document: Document) -> None:
        self.constants = document.constants
        self.producers: dict[str, NodeProto] = {}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        self.scopes: dict[str, int] = {}
        self.outputs: set[str] = set()
        for scope, graph in enumerate(graphs_in(document.proto.graph)):
            self.outputs.update(info.name for info in graph.output)
            for node in graph.node:
                self.producers |= dict.fromkeys(filter(None, node.output), node)
                self.scopes |= dict.fromkeys(node.output, scope)
                for name in dict.fromkeys(node.input):
                    self.readers[name].append(node)

    def maker(self, names: Iterable[str], operator: str) -> NodeProto | None:
        """Return the first node of this operator that makes one of these values."""
        nodes = map(self.producers.get, names)
        return next((node for node in nodes if operator_of(node) == operator), None)

    def only_reader(self, name: str, *operators: str) -> NodeProto | None:
        """Return the one thing that needs a node's output, if it is one of these operators."""
        readers = self.readers[name]
        if len(readers) != 1 or name in self.outputs or operator_of(readers[0]) not in operators:
            return None
        return readers[0] if self.scopes[readers[0].output[0]] == self.scopes.get(name) else None

    def weights(self, name: str) -> Weights | None:
        """Find a float constant, through the nodes that exporters put between it and its use."""
        between = []
        while operator_of(node := self.producers.get(name)) in ("Identity", "Transpose", "Cast"):
            assert node
            between.append(node)
            name = node.input[0]
        if (value := self.constants.get(name)) is None or not is_float(value.dtype):
            return None
        found = Weights(value, name, tuple(range(value.ndim)))
        for node in reversed(between):
            attributes = attributes_of(node)
            if node.op_type == "Transpose":
                found = found.transposed(tuple(attributes.get("perm") or range(value.ndim)[::-1]))
            elif node.op_type == "Cast":
                dtype = from_onnx(attributes["to"])
                if not is_float(dtype) or dtype.itemsize < found.value.dtype.itemsize:
                    return None
                found = Weights(call("Cast", found.value, to=attributes["to"]), name, found.order)
        return found
