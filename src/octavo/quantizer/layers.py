"""The nodes of a prepared model that have weights worth quantizing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from onnx import NodeProto

from octavo.dtypes.elements import Array
from octavo.formats.onnx_document import Document
from octavo.ops.onnx.math.matmul import DEEPEST_PRODUCT
from octavo.quantizer.editing import attributes_of, operator_of
from octavo.quantizer.links import Links, Weights

Kind = Literal["matmul", "conv", "table", "other"]
Tie = tuple[str, tuple[int, ...]]

# For each operator: the inputs that may be weights, and their axis of output channels.
_WEIGHTS = {
    "MatMul": {1: -1},
    "Conv": {1: 0},
    "Gather": {0: 0},
    "ConvTranspose": {1: 1},
    **{name: {1: 1, 2: 1} for name in ("LSTM", "GRU", "RNN")},
    "com.microsoft.Attention": {1: -1},
    "com.microsoft.EmbedLayerNormalization": {2: 0},
    "com.microsoft.FusedConv": {1: 0},
}
# The smallest tables, such as those of positions, stay in float up to this share of all weights.
_NEGLIGIBLE_SHARE = 0.01


@dataclass(frozen=True, eq=False)
class Layer:
    """One use of weights. `weights` has the output channels first, where the node has them on
    `axis`. `output` is the node's result, or for a MatMul the sum of that and `bias`."""

    node: NodeProto
    kind: Kind
    position: int
    axis: int
    weights: Weights
    bias: Array | None
    output: str
    scope: int

    @property
    def name(self) -> str:
        return self.node.name or self.output

    @property
    def input(self) -> str:
        return self.node.input[1 if self.kind == "table" else 0]

    @property
    def tie(self) -> Tie:
        """Layers with equal ties have the same weights, as an embedding and its decoder may."""
        return self.weights.origin, self.weights.order

    @property
    def size(self) -> int:
        return math.prod(map(int, self.weights.value.shape))

    def array(self) -> Array:
        return self.weights.value.constant


def find_layers(document: Document, links: Links) -> list[Layer]:
    """Return the layers in the order in which they run."""
    found = (
        _layer(links, node, position, axis)
        for node in document.nodes()
        for position, axis in _WEIGHTS.get(operator_of(node), {}).items()
    )
    layers = [layer for layer in found if layer]
    sizes = {layer.tie: layer.size for layer in layers}
    multiplied = {layer.tie for layer in layers if layer.kind != "table"}
    tables = sorted((tie for tie in sizes if tie not in multiplied), key=sizes.__getitem__)
    room = _NEGLIGIBLE_SHARE * sum(sizes.values())
    totals = itertools.accumulate(sizes[tie] for tie in tables)
    negligible = {tie for tie, total in zip(tables, totals, strict=True) if total <= room}
    return [layer for layer in layers if layer.tie not in negligible]


def _layer(links: Links, node: NodeProto, position: int, axis: int) -> Layer | None:
    weights = links.weights(node.input[position])
    if not weights or weights.value.dtype != np.float32 or (rank := weights.value.ndim) < 2:
        return None
    # A table that holds infinities is a mask, and no scale can represent it.
    array = weights.value.constant
    if not array.size or not np.isfinite([array.min(), array.max()]).all():
        return None
    axis %= rank
    if axis:
        weights = weights.transposed((axis, *(other for other in range(rank) if other != axis)))
    kind: Kind = "other"
    bias, output = None, next(filter(None, node.output))
    exact = array.size // array.shape[axis] <= DEEPEST_PRODUCT
    if node.op_type == "Gather":
        if rank != 2 or attributes_of(node).get("axis", 0) % rank:
            return None
        kind = "table"
    elif node.op_type == "MatMul" and rank == 2 and exact:
        kind = "matmul"
        if add := links.only_reader(output, "Add"):
            bias = _vector(links, add.input[add.input[0] == output], array.shape[1])
            output = output if bias is None else add.output[0]
    elif node.op_type == "Conv" and exact and node.input[0] not in links.constants:
        bias = _vector(links, node.input[2], len(array)) if any(node.input[2:]) else None
        kind = "conv" if bias is not None or not any(node.input[2:]) else "other"
    return Layer(node, kind, position, axis, weights, bias, output, links.scopes[output])


def _vector(links: Links, name: str, length: int) -> Array | None:
    found = links.weights(name)
    if not found or found.value.shape != (length,) or not np.isfinite(found.value.constant).all():
        return None
    return found.value.constant


def products_by_input(layers: Iterable[Layer]) -> dict[tuple[int, str], list[Layer]]:
    """Group the matrix products that can share one quantized input."""
    groups: dict[tuple[int, str], list[Layer]] = {}
    for layer in layers:
        if layer.kind == "matmul":
            groups.setdefault((layer.scope, layer.input), []).append(layer)
    return groups
