"""Weights that are stored in eight bits, for layers that compute in float."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from octavo.dtypes.elements import Array
from octavo.graph.nodes import Value
from octavo.quantizer.editing import Editor
from octavo.quantizer.layers import Layer
from octavo.quantizer.modes.channels import quantize_channels


class WeightOnly:
    """Only weights that add to the same output share a scale. So no scale spans the groups of a
    transposed convolution, the directions of a recurrent layer, or a stack of matrices."""

    def __init__(self) -> None:
        self._stored: dict[object, tuple[Array, Array]] = {}

    def restored(self, editor: Editor, layer: Layer) -> Value:
        """Return float weights, from nodes that a runtime folds when it opens the model."""
        if (key := (layer.tie, layer.node.op, layer.groups)) not in self._stored:
            self._stored[key] = _quantized(layer)
        codes, scales = self._stored[key]
        weights = editor.add("Mul", editor.add("Cast", codes, to=TensorProto.FLOAT), scales)
        if layer.kind == "projection":
            return editor.add("Reshape", weights, layer.stacked_shape)
        if codes.ndim == len(layer.shape):
            return weights
        return editor.add("Reshape", weights, np.array([-1, *codes.shape[2:]], np.int64))


def _quantized(layer: Layer) -> tuple[Array, Array]:
    """Return the codes in the node's order of axes, and scales that broadcast against them."""
    weights, apart = np.moveaxis(layer.array(), 0, layer.axis), [layer.axis]
    if layer.node.op == "ConvTranspose" and layer.groups > 1:
        weights, apart = weights.reshape(layer.groups, -1, *weights.shape[1:]), [0, 2]
    elif layer.node.op in ("LSTM", "GRU", "RNN") and layer.kind != "projection":
        apart = [0, 1]
    elif layer.node.op == "MatMul":
        apart = [*range(weights.ndim - 2), layer.axis]
    moved = np.moveaxis(weights, apart, range(len(apart)))
    found = quantize_channels(moved.reshape(-1, *moved.shape[len(apart) :]))
    codes = np.moveaxis(found.codes.reshape(moved.shape), range(len(apart)), apart)
    shape = [size if axis in apart else 1 for axis, size in enumerate(weights.shape)]
    return codes, found.scales.reshape(shape)
