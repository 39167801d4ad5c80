"""Standard operators for the internal forms that reading an ONNX model leaves in its graph."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from octavo.errors import UnsupportedError
from octavo.formats.onnx_lengths import LENGTH_INPUTS
from octavo.graph.copying import all_nodes, copy_graph
from octavo.graph.nodes import Graph, Node, Value, constant, untyped


def standardized(graph: Graph) -> Graph:
    """Return a copy that has only operators which a file may have."""
    replacements: dict[Value, Value] = {}
    for node in all_nodes(graph):
        if node.op in LENGTH_INPUTS:
            outputs = _with_length_as_data(node)
        elif node.op in _SPELLINGS:
            outputs = _SPELLINGS[node.op](node)
        elif node.op.startswith("octavo."):
            raise UnsupportedError(f"{node!r} cannot be written as ONNX")
        else:
            continue
        replacements.update(zip(node.outputs, outputs, strict=False))
    return copy_graph(graph, replacements)


def _integers(*numbers: int) -> Value:
    return constant(np.array(numbers, np.int64))


def _with_length_as_data(node: Node) -> list[Value]:
    """Undo `as_size`. The operator takes int32, so no file gives it the result of a Shape."""
    inputs, length = list(node.inputs), node.input(LENGTH_INPUTS[node.op])
    for op in ("Shape", "ConstantOfShape", "Reshape", "Cast"):
        if not length or not length.producer or length.producer.op != op:
            return []
        length = length.producer.inputs[0]
    inputs[LENGTH_INPUTS[node.op]] = length
    return Node(
        node.op, inputs, [Value() for _ in node.outputs], node.attributes, node.name
    ).outputs


def _aligned(node: Node) -> list[Value]:
    a, b = node.operands
    shape = untyped("Shape", b)
    spanned = untyped("Shape", untyped("Shape", a, start=node.attributes["axis"]))
    missing = untyped("Max", untyped("Sub", spanned, untyped("Shape", shape)), _integers(0))
    ones = untyped("ConstantOfShape", missing, value=np.ones(1, np.int64))
    return [untyped("Reshape", b, untyped("Concat", shape, ones, axis=0), allowzero=1)]


def _over_trailing_axes(node: Node) -> list[Value]:
    (x,), attributes = node.operands, node.attributes
    rows = untyped("Flatten", x, axis=attributes["axis"])
    (y,) = Node(attributes["operator"], [rows], [Value()], {"axis": -1}, node.name).outputs
    return [untyped("Reshape", y, untyped("Shape", x), allowzero=1)]


def _resized_from_corner(node: Node) -> list[Value]:
    (x, scales), mode = node.operands, node.attributes.get("mode", "nearest")
    common = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    if mode == "nearest" and (not scales.is_constant or (scales.constant < 1).any()):
        one = constant(np.float32(1))
        x = untyped("Resize", x, None, untyped("Min", scales, one), nearest_mode="ceil", **common)
        scales = untyped("Max", scales, one)
    attributes = common | {"nearest_mode": "floor"}
    return Node("Resize", [x, None, scales], [Value()], attributes, node.name).outputs


def _per_channel(node: Node) -> list[Value]:
    x, per_group = node.operands
    share = untyped("Div", untyped("Shape", x, start=1, end=2), untyped("Shape", per_group))
    repeated = untyped("Expand", untyped("Unsqueeze", per_group, _integers(1)), share)
    return [untyped("Reshape", repeated, _integers(-1))]


def _scanned_by_item(node: Node) -> list[Value]:
    """An outer Scan takes the items of the batch, and an inner one the steps of each."""
    if node.input(0):
        raise UnsupportedError(
            f"{node!r} has sequence_lens, which only opset 8 can say; export the model again with "
            "a later opset"
        )
    attributes = dict(node.attributes)
    if "directions" in attributes:
        attributes["scan_input_directions"] = attributes.pop("directions")
    items = [Value() for _ in node.operands]
    inner = Node("Scan", [*items], [Value() for _ in node.outputs], attributes)
    outer = {
        "body": Graph(items, inner.outputs),
        "num_scan_inputs": len(items) - attributes["captured"],
        "captured": attributes["captured"],
    }
    return Node("Scan", node.inputs[1:], [Value() for _ in node.outputs], outer, node.name).outputs


_SPELLINGS: dict[str, Callable[[Node], list[Value]]] = {
    "octavo.AlignAt": _aligned,
    "octavo.OverTrailingAxes": _over_trailing_axes,
    "octavo.ResizeFromCorner": _resized_from_corner,
    "octavo.PerChannel": _per_channel,
    "octavo.BatchedScan": _scanned_by_item,
}
