"""Find the values in which a small error does not stay small, because the model rounds them."""

from __future__ import annotations

from octavo.dtypes.elements import from_onnx, is_integer
from octavo.graph.nodes import Node, Value
from octavo.ops.core.table import lookup
from octavo.quantizer.links import Links

_ROUNDINGS = ("Ceil", "Floor", "Round")
_MOVEMENTS = {
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Concat"),
    *("Expand", "Tile", "Pad", "Gather", "GatherElements", "GatherND", "Identity", "If"),
    *("Cast", "CastLike", "CumSum", "ReduceSum", "ReduceMax", "ReduceMin"),
}
# The inputs that give the sizes of each operator's result.
_SIZES = {
    "Range": slice(0, 3),
    "Loop": slice(0, 1),
    "ConstantOfShape": slice(0, 1),
    **dict.fromkeys(("Expand", "Tile", "Reshape", "SplitToSequence"), slice(1, 2)),
}


def read_exactly(links: Links) -> set[Value]:
    """Return the values that become integers or are tested for equality, with only movement and
    plain arithmetic on the way."""
    readers = (node for node in links.nodes if _rounds(node) or node.op in ("Equal", "Mod"))
    return links.behind(
        (value for node in readers for value in node.operands),
        lambda node: node.op in _MOVEMENTS or lookup(node.op).form == "elementwise",
    )


def deciding_lengths(links: Links) -> set[Value]:
    """Return the values that are rounded to a length, such as the durations in speech synthesis,
    and all that they are computed from. One step of difference there shifts all that follows."""
    sizes = (x for node in links.nodes for x in node.inputs[_SIZES.get(node.op, slice(0))] if x)
    behind_sizes = links.behind(sizes, _reads_data)
    rounded = (x for x in behind_sizes if x.producer and x.producer.op in _ROUNDINGS)
    return links.behind(rounded, _reads_data)


def _rounds(node: Node) -> bool:
    to_integer = node.op == "Cast" and is_integer(from_onnx(node.attributes["to"]))
    return to_integer or node.op in _ROUNDINGS


def _reads_data(node: Node) -> bool:
    return node.op not in ("Shape", "Size")
