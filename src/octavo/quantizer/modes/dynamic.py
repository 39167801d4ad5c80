"""Eight bits with no calibration: each row of activations finds its own range as the model runs.

With a row's scale `s` and zero point `z`, and weights `w` that have a scale `t` for each column,

    x @ w = (q @ codes - z * sum(codes)) * s * t

ONNX Runtime refuses a zero point for each row, so the correction is spelled out. The compiler
recognises it, and gives the zero points to the product's kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from octavo.dtypes.elements import Array
from octavo.graph.nodes import Value
from octavo.quantizer.context import Context
from octavo.quantizer.editing import Editor, Operand
from octavo.quantizer.layers import Layer, Tie, layers_by_input
from octavo.quantizer.modes.channels import Channels, norm_scales, pair_scales, quantize_channels
from octavo.quantizer.modes.equalization import equalizing_factors
from octavo.quantizer.modes.scheme import LAST_BIT, Precision
from octavo.quantizer.modes.weight_only import WeightOnly
from octavo.quantizer.progress import tracked

EQUALIZATION = "equalizing outliers"

# The scale of a row of zeros. Its product with a weight's scale is still a normal float.
_LEAST_SCALE = np.float32(2**-80)
# Without the last bit, a row's root mean square and the weights' norms are at most this many steps.
# AVX2 can then sum about 64 inputs in 16 bits. The rows and columns that this makes coarser are
# those without outliers, which had the least error.
_ROW_STEPS, _WEIGHT_STEPS = 18, 150


class _Rows(NamedTuple):
    codes: Value
    scales: Value
    zero_points: Value


class DynamicScheme:
    """With `pointwise`, such convolutions are products too, with a row for each position."""

    def __init__(
        self, context: Context, *, last_bit: bool = False, pointwise: bool = False
    ) -> None:
        self._pointwise, self._filters = pointwise, dict[Tie, Channels]()
        self.refinements = {EQUALIZATION: True, LAST_BIT: last_bit}
        self._context, self._groups = context, layers_by_input(context.layers)
        self._factors: dict[Value, Array] = {}
        self._channels: dict[tuple[Tie, bool, bool], Channels] = {}
        self._weight_only = WeightOnly()

    def precision_of(self, layer: Layer) -> Precision:
        multiplies = layer.kind == "matmul" or (self._pointwise and layer.is_pointwise)
        return "int8 dynamic" if multiplies else "int8 weights"

    def apply(self, editor: Editor, layers: Sequence[Layer]) -> None:
        rows: dict[Value, _Rows] = {}
        for layer in tracked(layers, len(layers), "Quantizing weights", self._context.progress):
            if layer.kind == "matmul":
                factors = self._factors_of(layer)
                weights = self.weights_of(layer, factors)
                if (x := layer.input) not in rows:
                    scaled = x if factors is None else editor.add("Mul", x, 1 / factors)
                    fine = self.refinements[LAST_BIT]
                    rows[x] = self._rows_of(editor, scaled, weights.codes.shape[1], fine)
                codes = matrix_of(editor, weights, layer.tie in self._context.tables)
                product = _multiply(editor, layer, rows[x], weights, codes)
                editor.replace(layer.node.outputs[0], product)
            elif self._pointwise and layer.is_pointwise:
                self._convolve(editor, layer)
            elif layer.kind == "table":
                _look_up(editor, layer, self.weights_of(layer))
            else:
                restored = self._weight_only.restored(editor, layer)
                editor.replace_inputs(layer.node, {layer.position: restored})

    def _convolve(self, editor: Editor, layer: Layer) -> None:
        (width, depth), rank = layer.shape[:2], len(layer.shape)
        if layer.tie not in self._filters:
            matrix, reach = layer.array().reshape(width, depth), self._context.reach
            self._filters[layer.tie] = quantize_channels(matrix, reach, pair_scales(matrix))
        weights = self._filters[layer.tie]
        x = editor.add("Transpose", layer.input, perm=(0, *range(2, rank), 1))
        y = _multiply(
            editor, layer, self._rows_of(editor, x, depth, True), weights, weights.columns
        )
        y = y if layer.bias is None else editor.add("Add", y, layer.bias)
        channels_first = (0, rank - 1, *range(1, rank - 1))
        editor.replace(layer.output, editor.add("Transpose", y, perm=channels_first))

    def weights_of(self, layer: Layer, factors: Array | None = None) -> Channels:
        fine = self.refinements[LAST_BIT]
        if (key := (layer.tie, factors is None, fine)) not in self._channels:
            array = layer.array() if factors is None else layer.array() * factors
            if layer.tie in self._context.matrices:
                wanted = 0 if fine else norm_scales(array, _WEIGHT_STEPS)
                weights = quantize_channels(array, self._context.reach, pair_scales(array), wanted)
            else:
                weights = quantize_channels(array)
            self._channels[key] = weights
        return self._channels[key]

    def _factors_of(self, layer: Layer) -> Array | None:
        if not self.refinements[EQUALIZATION]:
            return None
        readers = self._groups[key := layer.input]
        if any(reader.tie in self._context.shared for reader in readers):
            return None
        if key not in self._factors:
            self._factors[key] = equalizing_factors(self._context.links, readers)
        return self._factors[key]

    def _rows_of(self, editor: Editor, x: Value, depth: int, fine: bool) -> _Rows:
        add, zero, top = editor.add, np.float32(0), 2 * self._context.reach + 1
        low = add("Min", editor.reduce("ReduceMin", x, [-1]), zero)
        width = add("Sub", add("Max", editor.reduce("ReduceMax", x, [-1]), zero), low)
        scales = add("Div", width, np.float32(top))
        if not (fine or self._context.reduce_range):
            wanted = add(
                "Div", editor.reduce("ReduceL2", x, [-1]), np.float32(_ROW_STEPS * depth**0.5)
            )
            scales = add("Max", scales, add("Min", wanted, add("Div", width, np.float32(127))))
        return _quantize_rows(editor, x, low, add("Max", scales, _LEAST_SCALE))


def _quantize_rows(editor: Editor, x: Value, low: Value, scales: Value) -> _Rows:
    add = editor.add
    inverse = add("Reciprocal", scales)
    zero_points = add("Round", add("Neg", add("Mul", low, inverse)))
    shifted = add("Add", add("Mul", x, inverse), zero_points)
    unit = np.float32(1), np.uint8(0)
    codes, whole = (add("QuantizeLinear", value, *unit) for value in (shifted, zero_points))
    return _Rows(codes, scales, add("Cast", whole, to=TensorProto.INT32))


def matrix_of(editor: Editor, weights: Channels, is_table: bool) -> Operand:
    """Return the codes as MatMul takes them. A table is stored only as it is looked up."""
    return editor.add("Transpose", weights.codes, perm=(1, 0)) if is_table else weights.columns


def _multiply(editor: Editor, layer: Layer, x: _Rows, weights: Channels, codes: Operand) -> Value:
    add = editor.add
    sums = add("MatMulInteger", x.codes, codes, name=layer.node.name)
    sums = add("Sub", sums, add("Mul", x.zero_points, weights.sums))
    scaled = add("Mul", add("Cast", sums, to=TensorProto.FLOAT), x.scales)
    return add("Mul", scaled, weights.scales)


def _look_up(editor: Editor, layer: Layer, table: Channels) -> None:
    rows = editor.add("Gather", table.codes, layer.input, name=layer.node.name)
    scales = editor.add("Gather", table.scales[:, None], layer.input)
    steps = editor.add("DequantizeLinear", rows, np.float32(1), np.int8(0))
    editor.replace(layer.output, editor.add("Mul", steps, scales))
