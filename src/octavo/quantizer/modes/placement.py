"""Which values a statically quantized model stores in eight bits, and which share a range.

The input of a convolution is stored in eight bits. So is whatever lies between a convolution and
the next layer or pixel shuffle, if only movement, pooling, addition and activations are in the way.
The input of any other matrix product is quantized for that product alone, so the residual stream
of a transformer stays in float.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from octavo.graph.nodes import Node, Value
from octavo.quantizer.layers import Layer
from octavo.quantizer.links import Links

_SHUFFLES = {"DepthToSpace", "SpaceToDepth"}
_MOVEMENTS = {
    *_SHUFFLES,
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Slice", "MaxPool"),
}
_RESIZES = {"Resize", "octavo.ResizeFromCorner"}
_DISCARDING = {"Slice", "MaxPool", *_RESIZES}
_JOINS = {"Add", "Concat"}
_AVERAGES = {"AveragePool", "GlobalAveragePool", *_RESIZES}
# These are computed on the way from a sum to its quantized form.
_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "PRelu", "HardSwish", "Sigmoid", "Tanh")
# A value may take the range of the one that it is picked from, if that is at most this much wider.
_MAX_WIDENING = 1.5


class Placement:
    """`groups` gives each stored value the values that share its range, itself included.
    `readers` are the nodes besides layers that take stored values.

    `widths` are those of the values' ranges; without them, all that could be stored is. Values that
    are `apart` are quantized only for the layers that read them.
    """

    def __init__(
        self,
        links: Links,
        layers: Sequence[Layer],
        widths: Mapping[Value, float] | None = None,
        apart: Collection[Value] = (),
    ) -> None:
        nodes = [node for node in links.nodes if _data(node)]
        if widths is not None:
            nodes = [node for node in nodes if not _narrows(links, node, widths)]
        convolutions = [layer for layer in layers if layer.kind == "conv"]

        supplied = {layer.output for layer in convolutions}
        for node in nodes:
            if supplied.issuperset(_data(node)):
                supplied.add(node.outputs[0])
        wanted = {layer.input for layer in layers if layer.input not in apart}
        wanted.update(node.outputs[0] for node in nodes if _shuffles(node))
        stored = {layer.input for layer in convolutions if layer.input not in apart}
        for node in reversed(nodes):
            if node.outputs[0] in wanted and node.outputs[0] not in apart:
                wanted.update(_data(node))
            if node.outputs[0] in stored and node.outputs[0] not in apart and _moves(node):
                stored.add(node.operands[0])
        stored |= {x for x in supplied & wanted if not links.only_reader(x, *_ACTIVATIONS)}
        # One term of a residual sum is added as it is computed, so rounding it would gain nothing.
        results = {x.output for x in convolutions if links.only_reader(x.output, "Add")}
        terms = ([x for x in node.operands if x in results] for node in nodes)
        unrounded = {values[0] for values in terms if values}
        stored = {
            x
            for x in stored - unrounded
            if not x.is_constant and x not in apart and (widths is None or widths.get(x))
        }

        def leads_to_stored(value: Value) -> bool:
            reader = links.only_reader(value, *_ACTIVATIONS)
            return value in stored or bool(reader and leads_to_stored(reader.outputs[0]))

        self.readers = [
            node
            for node in nodes
            if node.op not in _ACTIVATIONS
            and stored.issuperset(set(_data(node)) - unrounded)
            and leads_to_stored(node.outputs[0])
        ]
        in_order = (x for node in links.nodes for x in (*node.operands, *node.outputs))
        self.groups = {value: [value] for value in in_order if value in stored}
        # The values whose range is decided by what is made from them.
        self.passing: set[Value] = set()
        for node in self.readers:
            for value in _data(node) if node.outputs[0] in stored else ():
                private = links.only_reader(value, node.op)
                if value in stored and (_moves(node) or (node.op == "Concat" and private)):
                    self._unite(value, node.outputs[0])
                    if private:
                        self.passing.add(value)

    def _unite(self, first: Value, second: Value) -> None:
        if self.groups[first] is not self.groups[second]:
            group = self.groups[first] + self.groups[second]
            self.groups |= dict.fromkeys(group, group)


def _narrows(links: Links, node: Node, widths: Mapping[Value, float]) -> bool:
    """Whether a node discards large values that something else needs, and so has a range for."""
    if node.op not in _DISCARDING or not _moves(node):
        return False
    if widths.get(node.operands[0], 0) <= _MAX_WIDENING * widths.get(node.outputs[0], 0):
        return False
    source = node.operands[0]
    while len(links.readers[source]) == 1 and (mover := source.producer) and _moves(mover):
        source = mover.operands[0]
    joined = source.producer and source.producer.op == "Concat"
    return bool(joined) or len(links.readers[source]) > 1


def _data(node: Node) -> Sequence[Value]:
    """Return the inputs that a node can take in eight bits."""
    if node.op in _JOINS:
        return node.operands
    unary = node.op in {*_MOVEMENTS, *_AVERAGES, *_ACTIVATIONS}
    return node.operands[:1] if unary and len(node.outputs) == 1 else ()


def _moves(node: Node) -> bool:
    nearest = node.op in _RESIZES and node.attributes.get("mode", "nearest") == "nearest"
    return nearest or node.op in _MOVEMENTS


def _shuffles(node: Node) -> bool:
    """Exporters also spell a pixel shuffle as a transposition of six axes."""
    spelled = node.op == "Transpose" and len(node.attributes.get("perm", ())) == 6
    return spelled or node.op in _SHUFFLES
