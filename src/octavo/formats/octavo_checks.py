"""Hold a `.octavo` file's graph to the rules that reading an ONNX model enforces."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from octavo.errors import UnsupportedError
from octavo.formats.container import is_shape
from octavo.formats.packed_weights import EXACT_CASTS, NIBBLE_PANELS, Packed, Packing, Source
from octavo.graph.model import check_depth
from octavo.graph.nodes import Graph, Node, Value
from octavo.ops.core.interpreter import blaming
from octavo.ops.upgrade.rewrites import NEWEST_OPSET, check_upgraded

_OPERANDS = {
    "byte-panels-2": [["int8"], ["uint8"]],
    "float-panels": [["float32"]],
    "float16-panels": [["float16"], ["float32"]],
    "bfloat16-panels": [["bfloat16"], ["float32"]],
    NIBBLE_PANELS: [["uint8", "float32", *points] for points in ([], ["uint8"], ["float32"])],
}


def check_model(description: dict[str, Any], values: Sequence[Value]) -> None:
    """`values` have been linked as the description says. A fault in it is a ValueError."""
    if (opset := description["opset"]) > NEWEST_OPSET:
        raise UnsupportedError(
            f"the model uses opset {opset}, but octavo knows up to {NEWEST_OPSET}; upgrade octavo"
        )
    names = [value.name for value in values if value.name != ""]
    _require(all(type(name) is str for name in names), "a value's name is not text")
    _require(len(set(names)) == len(names), "two values have one name")
    for value in values:
        load = value.load
        while isinstance(load, Packed):
            _check_packing(load.packing, load.array)
            load = load.kept

    numbers, depths = {value: i for i, value in enumerate(values)}, dict.fromkeys(values, 0)
    given: set[Value] = set()
    graphs = [Graph(*([values[i] for i in description["graph"][e]] for e in ("inputs", "outputs")))]
    for _, name, _, outputs, _ in description["nodes"]:
        node = values[outputs[0]].producer
        assert node
        _require(type(name) is type(node.op) is str, "a node's name or operator is not text")
        for value in (values[i] for i in outputs):
            _require(value not in given and not value.load, f"{value.name!r} is defined twice")
            given.add(value)
        bodies = [item for item in node.attributes.values() if isinstance(item, Graph)]
        inner = [value for body in bodies for value in (*body.inputs, *body.outputs)]
        first = min(numbers[value] for value in node.outputs)
        _require(all(numbers[v] < first for v in (*node.operands, *inner)), "its graph has a cycle")
        depth = max([0, *(depths[v] for v in node.operands), *(depths[v] + 1 for v in inner)])
        check_depth(depth)
        depths.update(dict.fromkeys(node.outputs, depth))
        graphs += bodies
        with blaming(node):
            check_upgraded(node)
    _check_scopes(graphs)

    for number, _ in description["overridable"]:
        _require(values[number].is_constant, "an input with a default has no default")
    ports = [*description["inputs"], *(port for _, port in description["overridable"])]
    _require(len({port["name"] for port in ports}) == len(ports), "two inputs have one name")


def _check_scopes(graphs: Sequence[Graph]) -> None:
    """Graphs share only constants, and each computes its outputs from its own inputs."""
    seen: set[Node | Value] = set()
    for graph in graphs:
        own, nodes = set(graph.inputs), graph.nodes()
        free = not any(value.producer or value.load for value in own)
        _require(free and len(own) == len(graph.inputs), "a graph's input is defined twice")
        _require(seen.isdisjoint([*own, *nodes]), "two graphs share a node or an input")
        seen.update(own, nodes)
        for value in (*graph.outputs, *(value for node in nodes for value in node.operands)):
            defined = value in own or value.producer or value.load
            _require(bool(defined), f"{value.name!r} is not defined where it is used")


def _check_packing(packing: Packing, array: Any) -> None:
    if packing.layout not in _OPERANDS:
        raise UnsupportedError(
            f"the weight layout {packing.layout!r} is not known; "
            "upgrade octavo, or pack the ONNX model again"
        )
    problem = f"the packed weight {packing.sources[0].value.name!r} does not fit its layout"
    _require(all(map(_moves_are_sound, packing.sources)), problem)
    dtypes, shapes = zip(*(source.types()[-1] for source in packing.sources), strict=True)
    _require(list(dtypes) in _OPERANDS[packing.layout] and 0 not in shapes[0], problem)
    layout, batch = packing.geometry(), shapes[0][:-2]
    if packing.layout == NIBBLE_PANELS:
        _require(all(type(size) is int for size in packing.fields.values()), problem)
        _require(min(layout.depth, layout.columns, layout.block) > 0, problem)
        _require(layout.scale_bytes in (2, 4) and layout.point_bytes in (0, 1, 4), problem)
        _require(layout.bits in (2, 4, 8) and layout.block * layout.bits % 32 == 0, problem)
        blocks, batch = layout.columns * layout.blocks, ()
        sizes = [blocks * layout.block * layout.bits // 8, blocks]
        _require([*map(math.prod, shapes[:2])] == sizes, problem)
    _require(array.dtype == "uint8" and array.shape == (*batch, packing.size()), problem)
    _require(all(source.value.is_constant for source in packing.sources), problem)


def _moves_are_sound(source: Source) -> bool:
    for (kind, argument), (dtype, shape) in zip(source.moves, source.types(), strict=False):
        if kind == "cast":
            sound = (dtype, argument) in EXACT_CASTS
        elif kind == "fields":
            bits, multiple = argument
            sound = is_shape([bits, multiple]) and multiple > 0 and multiple % 8 == 0
            sound = sound and bits in (2, 4, 8) and dtype in (f"int{bits}", f"uint{bits}")
        elif kind == "transpose":
            sound = is_shape(list(argument)) and sorted(argument) == list(range(len(shape)))
        else:
            sound = kind == "reshape" and is_shape(list(argument))
            sound = sound and math.prod(argument) == math.prod(shape)
        if not sound:
            return False
    return True


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
