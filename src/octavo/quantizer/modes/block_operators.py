"""Two spellings of layers with four-bit weights, which compute the same."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from onnx import TensorProto

from octavo.graph.nodes import Value
from octavo.quantizer.editing import Editor
from octavo.quantizer.layers import Layer
from octavo.quantizer.links import Links
from octavo.quantizer.modes.blocks import BLOCK, Blocks


class StandardOperators:
    """DequantizeLinear by blocks, of opset 21. ONNX Runtime and octavo each turn a MatMul after it
    into their MatMulNBits."""

    def __init__(self, editor: Editor, links: Links, layers: Iterable[Layer]) -> None:
        self._editor = editor
        # A table is stored only the way that it is looked up. Inside If or Loop, ONNX Runtime fails
        # on weights from outside, but not on what it has folded from them.
        self._by_channel = {x.tie for x in layers if x.kind == "table" or x.node in links.nested}
        self._rounded: dict[Value, Value] = {}

    def multiply(self, layer: Layer, x: Value, weights: Blocks) -> None:
        add, by_channel = self._editor.add, layer.tie in self._by_channel
        stored = weights if by_channel else weights.transposed
        operands = stored.codes, _scales(self._editor, stored), stored.zero_points
        by_rows = [add("Transpose", operand) for operand in operands] if by_channel else operands
        w = add("DequantizeLinear", *by_rows, axis=0, block_size=BLOCK)
        if weights.codes.shape[1] % BLOCK == 0:
            if x not in self._rounded:
                self._rounded[x] = self._round_blocks(x)
            x = self._rounded[x]
        self._editor.replace(layer.node.outputs[0], add("MatMul", x, w, name=layer.node.name))

    def look_up(self, layer: Layer, table: Blocks) -> None:
        # Gather takes no uint4, and ONNX Runtime would dequantize a whole table in every run.
        add = self._editor.add
        codes, zero_points = (
            add("Cast", nibbles, to=TensorProto.INT8)
            for nibbles in (table.codes, table.zero_points)
        )
        parts = codes, _scales(self._editor, table), zero_points
        # ONNX Runtime refuses a vector of one scale, which a single index could give.
        indices = add("Unsqueeze", layer.input, first := np.array([0]))
        rows = (add("Gather", part, indices) for part in parts)
        values = add("DequantizeLinear", *rows, axis=-1, block_size=BLOCK, name=layer.node.name)
        self._editor.replace(layer.output, add("Squeeze", values, first))

    def _round_blocks(self, x: Value) -> Value:
        """Round each block to 8 bits, which lets a runtime multiply in integers."""
        add = self._editor.add
        blocks = add("Reshape", x, np.array([-1, BLOCK]))
        peaks = self._editor.reduce("ReduceMax", add("Abs", blocks), [-1])
        scales = add("Max", add("Div", peaks, np.float32(127)), np.finfo(np.float32).tiny)
        rounded = add("Mul", add("Round", add("Div", blocks, scales)), scales)
        return add("Reshape", rounded, add("Shape", x), allowzero=1)


class ContribOperators:
    """ONNX Runtime's MatMulNBits and GatherBlockQuantized."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor

    def multiply(self, layer: Layer, x: Value, weights: Blocks) -> None:
        (columns, depth), packed = weights.codes.shape, weights.in_bytes
        y = self._editor.add(
            "com.microsoft.MatMulNBits",
            *(x, packed.codes, _scales(self._editor, packed), packed.zero_points),
            **{"K": depth, "N": columns, "bits": 4, "block_size": BLOCK, "accuracy_level": 4},
            name=layer.node.name,
        )
        self._editor.replace(layer.node.outputs[0], y)

    def look_up(self, layer: Layer, table: Blocks) -> None:
        add, (count, width), packed = self._editor.add, table.codes.shape, table.in_bytes
        codes = add("Reshape", packed.codes, np.array([count, -1]))
        rows = add(
            "com.microsoft.GatherBlockQuantized",
            *(codes, layer.input, _scales(self._editor, packed), packed.zero_points),
            **{"bits": 4, "block_size": BLOCK, "gather_axis": 0, "quantize_axis": 1},
            name=layer.node.name,
        )
        if width % BLOCK:
            rows = add("Slice", rows, *(np.array([end]) for end in (0, width, -1)))
        self._editor.replace(layer.output, rows)


def _scales(editor: Editor, weights: Blocks) -> Value:
    """Scales take half the space in the file, and a runtime widens them when it opens the model."""
    return editor.add("Cast", weights.scales, to=TensorProto.FLOAT)
