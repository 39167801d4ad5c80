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
_MIN_SCALE = np.float32(2**-80)
# Without the last bit, a row's root mean square and the weights' norms are at most this many steps.
# AVX2 can then sum about 64 inputs in 16 bits. The rows and columns that this makes coarser are
# those without outliers, which had the least error.
_ROW_STEPS, _WEIGHT_STEPS = 18, 150


class _Rows(NamedTuple):
    codes: Value
    scales: Value
    zero_points: Value


class DynamicScheme:
    """With `unfolding`, convolutions that allow it are products too, with a row for each window."""

    def __init__(
        self, context: Context, *, last_bit: bool = False, unfolding: bool = False
    ) -> None:
        self._unfolding, self._filters = unfolding, dict[Tie, Channels]()
        self.refinements = {EQUALIZATION: True, LAST_BIT: last_bit}
        self._context, self._groups = context, layers_by_input(context.layers)
        self._factors: dict[Value, Array] = {}
        self._channels: dict[tuple[Tie, bool, bool], Channels] = {}
        self._weight_only = WeightOnly()

    def precision_of(self, layer: Layer) -> Precision:
        multiplies = layer.kind == "matmul" or (self._unfolding and layer.unfolds)
        return "int8 dynamic" if multiplies else "int8 weights"

    def apply(self, editor: Editor, layers: Sequence[Layer]) -> None:
        rows: dict[Value, _Rows] = {}
        for layer in tracked(layers, len(layers), "Quantizing weights", self._context.progress):
            if layer.kind == "matmul":
                factors = self._factors_of(layer)
                weights = self.weights_of(layer, factors)
                if (x := layer.input) not in rows:
                    scaled = x if factors is None else editor.add("Mul", x, 1 / factors)
                    depth = 0 if self.refinements[LAST_BIT] else weights.codes.shape[1]
                    rows[x] = self._rows_of(editor, [scaled], depth)
                codes = matrix_of(editor, weights, layer.tie in self._context.tables)
                product = _multiply(editor, layer, rows[x], weights, codes)
                editor.replace(layer.node.outputs[0], product)
            elif self._unfolding and layer.unfolds:
                self._convolve(editor, layer)
            elif layer.kind == "table":
                _look_up(editor, layer, self.weights_of(layer))
            else:
                restored = self._weight_only.restored(editor, layer)
                editor.replace_inputs(layer.node, {layer.position: restored})

    def _convolve(self, editor: Editor, layer: Layer) -> None:
        rank = len(layer.shape)
        if layer.tie not in self._filters:
            matrix = np.moveaxis(layer.array(), 1, -1).reshape(layer.shape[0], -1)
            min_scales = pair_scales(matrix)
            self._filters[layer.tie] = quantize_channels(matrix, self._context.reach, min_scales)
        weights = self._filters[layer.tie]
        x = editor.add("Transpose", layer.input, perm=(0, *range(2, rank), 1))
        rows = self._rows_of(editor, _taps_of(editor, layer, x) if rank == 3 else [x])
        y = _multiply(editor, layer, rows, weights, weights.columns)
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

    def _rows_of(self, editor: Editor, parts: Sequence[Value], coarse_depth: int = 0) -> _Rows:
        """A row is that of each part in turn. Given its length, it may give up its last bit."""
        add, zero, top = editor.add, np.float32(0), 2 * self._context.reach + 1
        low = add("Min", *(editor.reduce("ReduceMin", x, [-1]) for x in parts), zero)
        high = add("Max", *(editor.reduce("ReduceMax", x, [-1]) for x in parts), zero)
        scales = add("Div", width := add("Sub", high, low), np.float32(top))
        if coarse_depth and not self._context.reduce_range:
            norm = editor.reduce("ReduceL2", parts[0], [-1])
            wanted = add("Div", norm, np.float32(_ROW_STEPS * coarse_depth**0.5))
            scales = add("Max", scales, add("Min", wanted, add("Div", width, np.float32(127))))
        return _quantize_rows(editor, parts, low, add("Max", scales, _MIN_SCALE))


def _taps_of(editor: Editor, layer: Layer, x: Value) -> list[Value]:
    """Return what each tap reads of `[batch, position, channel]`."""
    given = layer.node.attributes
    (stride,), (dilation,) = (given.get(name) or (1,) for name in ("strides", "dilations"))
    before, after = given.get("pads") or (0, 0)
    if before or after:
        x = editor.add("Pad", x, np.array([0, before, 0, 0, after, 0], np.int64))
    if layer.taps == stride == 1:
        return [x]
    ends = (
        (tap * dilation, (tap + 1 - layer.taps) * dilation or 2**62, 1, stride)
        for tap in range(layer.taps)
    )
    return [editor.add("Slice", x, *np.array(four, np.int64)[:, None]) for four in ends]


def _quantize_rows(editor: Editor, parts: Sequence[Value], low: Value, scales: Value) -> _Rows:
    add, unit = editor.add, (np.float32(1), np.uint8(0))
    inverse = add("Reciprocal", scales)
    zero_points = add("Round", add("Neg", add("Mul", low, inverse)))
    shifted = (add("Add", add("Mul", x, inverse), zero_points) for x in parts)
    *codes, whole = (add("QuantizeLinear", value, *unit) for value in (*shifted, zero_points))
    joined = add("Concat", *codes, axis=-1) if codes[1:] else codes[0]
    return _Rows(joined, scales, add("Cast", whole, to=TensorProto.INT32))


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
