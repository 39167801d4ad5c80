"""What a library tells its caller about the model's inputs and outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from octavo.compiler.fusion import has_trait
from octavo.dtypes.elements import Array
from octavo.errors import UnsupportedError
from octavo.export.conversions import STORAGE_TYPES
from octavo.export.scalar_types import SCALAR_TYPES
from octavo.graph.model import Model, Port
from octavo.graph.nodes import Node, Value
from octavo.ops.core.table import Trait, lookup
from octavo.runtime.plan import Plan


@dataclass(frozen=True)
class Parameters:
    """Vectors of float32 scales and int32 zero points, with one entry if there is no `axis`."""

    scales: Array
    zero_points: Array
    axis: int | None


@dataclass(frozen=True)
class ExportedPort:
    """`shape` is None if the library's plans take several ranks."""

    name: str
    dtype: str
    shape: Sequence[int | str | None] | None
    parameters: Parameters | None


def refuse_other_types(model: Model) -> None:
    for side, ports in (("input", model.inputs), ("output", model.outputs)):
        for port in ports:
            if port.dtype not in SCALAR_TYPES and (port.type or side == "input"):
                raise UnsupportedError(
                    f'{side} "{port.name}" is {port.type or "of no declared type"}, but a '
                    "library takes and gives only tensors of numbers, of whole bytes each; "
                    "convert it outside the model"
                )


def describe_ports(
    model: Model, plans: Sequence[Plan]
) -> tuple[list[ExportedPort], list[ExportedPort]]:
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in model.graph.nodes():
        for value in node.operands:
            readers[value].append(node)
    inputs, outputs = [], []
    for i, (port, value) in enumerate(zip(model.inputs, model.graph.inputs, strict=True)):
        ranks = {len(plan.inputs[i]) - (i in plan.scalars) for plan in plans}
        inputs.append(_exported(port, port.dtype, ranks, _as_read(value, readers)))
    for i, (port, value) in enumerate(zip(model.outputs, model.graph.outputs, strict=True)):
        if (dtype := plans[0].outputs[i][0]) not in SCALAR_TYPES:
            raise UnsupportedError(f'output "{port.name}" is {dtype}, which C has no type for')
        ranks = {len(plan.outputs[i][1]) for plan in plans}
        outputs.append(_exported(port, dtype, ranks, _as_written(value)))
    return inputs, outputs


def _exported(
    port: Port, dtype: str, ranks: set[int], found: Iterator[Parameters | None]
) -> ExportedPort:
    """A port has parameters if all the nodes that give it a meaning agree."""
    shape: Sequence[int | str | None] | None = port.shape
    if shape is None or {len(shape)} != ranks:
        shape = [None] * min(ranks) if len(ranks) == 1 else None
    first, *others = (dtype in STORAGE_TYPES and list(found)) or [None]
    if first is None or not all(other and _are_equal(first, other) for other in others):
        return ExportedPort(port.name, dtype, shape, None)
    if first.axis is not None and first.axis < 0:
        first = (
            Parameters(first.scales, first.zero_points, first.axis + len(shape)) if shape else None
        )
    return ExportedPort(port.name, dtype, shape, first)


def _as_read(port: Value, readers: Mapping[Value, Sequence[Node]]) -> Iterator[Parameters | None]:
    """Yield the parameters that nodes read an input with, directly or after moving it."""
    waiting = [port]
    while waiting:
        value = waiting.pop()
        for node in readers.get(value, ()):
            if _keeps_parameters(node) and node.input(0) is value:
                waiting.append(node.outputs[0])
                continue
            names = _input_names(node)
            for position, name in enumerate(names):
                if node.input(position) is value and f"{name}_scale" in names:
                    yield _parameters(node, name, has_axes=value is port)
            if node.op == "com.microsoft.QLinearConcat" and value in node.inputs[2::3]:
                position = node.inputs.index(value)
                yield _constant_parameters(node.input(position + 1), node.input(position + 2), None)


def _as_written(port: Value) -> Iterator[Parameters | None]:
    """The parameters of an operator's result are those that are named after none of its inputs."""
    value = port
    while (node := value.producer) and value is node.outputs[0] and _keeps_parameters(node):
        value = node.operands[0]
    if node and value is node.outputs[0]:
        names = _input_names(node)
        for name in (name.removesuffix("_scale") for name in names if name.endswith("_scale")):
            if name not in names:
                yield _parameters(node, name, has_axes=value is port)


def _keeps_parameters(node: Node) -> bool:
    pools = ("MaxPool", "com.microsoft.NhwcMaxPool")
    movers = ("Identity", "Flatten", "Squeeze", "Unsqueeze", "DepthToSpace", "SpaceToDepth")
    return has_trait(node, Trait.MOVEMENT) or node.op in (*pools, *movers)


def _input_names(node: Node) -> list[str]:
    parameters = lookup(node.op).parameters.values()
    return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


def _parameters(node: Node, name: str, *, has_axes: bool) -> Parameters | None:
    """`has_axes` says whether the node's tensor has the port's axes."""
    given = dict(zip(_input_names(node), node.inputs, strict=False))
    has_channels = has_axes and node.op.endswith(("QuantizeLinear", "DequantizeLinear"))
    if node.attributes.get("block_size"):
        return None
    axis = node.attributes.get("axis", 1) if has_channels else None
    return _constant_parameters(given.get(f"{name}_scale"), given.get(f"{name}_zero_point"), axis)


def _constant_parameters(
    scale: Value | None, zero_point: Value | None, axis: int | None
) -> Parameters | None:
    if not scale or not scale.is_constant or (zero_point and not zero_point.is_constant):
        return None
    scales = scale.constant.astype(np.float32).reshape(-1)
    points = zero_point.constant.astype(np.int32).reshape(-1) if zero_point else np.int32(0)
    if (scales.size != 1 and axis is None) or points.size not in (1, scales.size):
        return None
    return Parameters(scales, np.resize(points, scales.size), None if scales.size == 1 else axis)


def _are_equal(x: Parameters, y: Parameters) -> bool:
    same_scales = np.array_equal(x.scales, y.scales)
    return x.axis == y.axis and same_scales and np.array_equal(x.zero_points, y.zero_points)
