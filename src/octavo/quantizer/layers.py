"""The nodes of a prepared model that have weights worth quantizing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from octavo.dtypes.elements import Array
from octavo.graph.nodes import Node, Value
from octavo.ops.core.build import call
from octavo.ops.onnx.math.matmul import DEEPEST_PRODUCT
from octavo.quantizer.decisions import read_exactly
from octavo.quantizer.links import Links, Weights
from octavo.quantizer.masks import filled

# A projection is the product of a recurrent layer's inputs, which is taken for all steps at once.
Kind = Literal["matmul", "conv", "projection", "table", "other"]
Tie = tuple[Value, tuple[int, ...]]

_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
# For each operator: the inputs that may be weights, and their axis of output channels.
_WEIGHTS = {
    "MatMul": {1: -1},
    "Conv": {1: 0},
    "Gather": {0: 0},
    "ConvTranspose": {1: 1},
    **{name: {1: 1, 2: 1} for name in _GATES},
    "com.microsoft.Attention": {1: -1},
    "com.microsoft.EmbedLayerNormalization": {2: 0},
    "com.microsoft.FusedConv": {1: 0},
}
# The smallest tables, such as those of positions, stay in float up to this share of all weights.
_NEGLIGIBLE_SHARE = 0.01
_MAX_UNFOLDED = 5


@dataclass(frozen=True, eq=False)
class Layer:
    """One use of weights. `weights` has the output channels first, where the node has them on
    `axis`. `output` is the node's result, or for a MatMul the sum of that and `bias`."""

    node: Node
    kind: Kind
    position: int
    axis: int
    weights: Weights
    bias: Array | None
    output: Value

    @property
    def name(self) -> str:
        return self.node.name or self.output.name

    @property
    def input(self) -> Value:
        return self.node.operands[1 if self.kind == "table" else 0]

    @property
    def tie(self) -> Tie:
        """Layers with equal ties have the same weights, as an embedding and its decoder may."""
        return self.weights.origin, self.weights.order

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.weights.value.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def groups(self) -> int:
        return int(self.node.attributes.get("group", 1))

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.shape[:2] == (self.groups, 1)

    @property
    def taps(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def unfolds(self) -> bool:
        """Whether this is a convolution that a few slices make a matrix product: a pointwise one,
        or a short one along one axis."""
        given = self.node.attributes
        if self.kind != "conv" or self.node.op != "Conv" or self.groups > 1:
            return False
        if len(self.shape) == 3:
            return self.taps <= _MAX_UNFOLDED and "SAME" not in given.get("auto_pad", "")
        return {self.taps, *given.get("strides", ())} == {1} and not any(given.get("pads", ()))

    @property
    def phases(self) -> int:
        """A transposed convolution shares out its taps among this many outputs."""
        strides = self.node.attributes.get("strides", ())
        return math.prod(strides) if self.node.op == "ConvTranspose" else 1

    @property
    def width(self) -> int:
        """How many results one row of inputs gives."""
        return max(1, self.shape[0] * self.phases // _GATES.get(self.node.op, 1))

    @property
    def stacked_shape(self) -> Array:
        """The shape in which a recurrent layer takes the matrix of a projection."""
        directions = 1 + (self.node.attributes.get("direction") == "bidirectional")
        return np.array([directions, -1, self.shape[1]], np.int64)

    def array(self) -> Array:
        return self.weights.value.constant


def find_layers(links: Links) -> list[Layer]:
    """Return the layers in the order in which they run."""
    exact = read_exactly(links)
    found = (
        _layer(links, node, position, axis, exact)
        for node in links.nodes
        for position, axis in _WEIGHTS.get(node.op, {}).items()
    )
    layers = [layer for layer in found if layer]
    sizes = {layer.tie: layer.size for layer in layers}
    multiplied = {layer.tie for layer in layers if layer.kind != "table"}
    tables = sorted((tie for tie in sizes if tie not in multiplied), key=sizes.__getitem__)
    max_size = _NEGLIGIBLE_SHARE * sum(sizes.values())
    totals = itertools.accumulate(sizes[tie] for tie in tables)
    negligible = {tie for tie, total in zip(tables, totals, strict=True) if total <= max_size}
    return [layer for layer in layers if layer.tie not in negligible]


def _layer(links: Links, node: Node, position: int, axis: int, exact: set[Value]) -> Layer | None:
    weights = links.weights(node.input(position))
    if not weights or weights.value.dtype != np.float32 or (rank := weights.value.ndim) < 2:
        return None
    output = next(value for value in node.outputs if links.readers[value])
    if not _is_learned(array := weights.value.constant, node.op == "Gather", output in exact):
        return None
    if node.op in _GATES and position == 1 and rank == 3 and array.shape[2] <= DEEPEST_PRODUCT:
        rows = call("Reshape", weights.value, [-1, array.shape[2]])
        matrix = Weights(rows, node.operands[1], (0, 1))
        return Layer(node, "projection", position, 0, matrix, None, output)
    axis %= rank
    if axis:
        weights = weights.transposed((axis, *(other for other in range(rank) if other != axis)))
    kind: Kind = "other"
    bias, channels = None, array.shape[axis]
    fits = array.size // channels <= DEEPEST_PRODUCT
    if node.op == "Gather":
        if rank != 2 or node.attributes.get("axis", 0) % rank:
            return None
        kind = "table"
    elif node.op == "MatMul" and rank == 2 and fits:
        kind = "matmul"
        if add := links.only_reader(output, "Add"):
            bias = _vector(links, add.inputs[add.inputs[0] is output], channels)
            output = output if bias is None else add.outputs[0]
    elif node.op in ("Conv", "ConvTranspose") and fits and not links.weights(node.inputs[0]):
        bias = _vector(links, node.input(2), channels)
        # The scales of a transposed convolution's weights would be shared among its groups.
        plain = node.op == "Conv" or node.attributes.get("group", 1) == 1
        kind = "conv" if plain and (bias is not None or not node.input(2)) else "other"
    return Layer(node, kind, position, axis, weights, bias, output)


def _is_learned(array: Array, is_table: bool, is_read_exactly: bool) -> bool:
    """Masks, and tables of indices, counts or codes, are no weights: an error is wrong in them."""
    if not array.size or not np.isfinite([array.min(), array.max()]).all():
        return False
    if not (is_table or is_read_exactly):
        return True
    is_whole = all(np.array_equal(x, np.rint(x)) for x in (array[-1], array))
    return not is_whole and not (is_table and (is_read_exactly or filled(array) is not None))


def _vector(links: Links, value: Value | None, length: int) -> Array | None:
    """Return a finite constant with a number for each position on its last axis."""
    if not (found := links.weights(value)) or found.value.shape[-1:] != (length,):
        return None
    array = found.value.constant
    return array if array.size == length and np.isfinite(array).all() else None


def layers_by_input(layers: Iterable[Layer], kind: Kind = "matmul") -> dict[Value, list[Layer]]:
    """Group the layers that can share one quantized input."""
    groups: dict[Value, list[Layer]] = {}
    for layer in layers:
        if layer.kind == kind:
            groups.setdefault(layer.input, []).append(layer)
    return groups
