"""Find the quantized weights of a float product, and pack them without dequantizing."""

from __future__ import annotations

from dataclasses import asdict
from operator import index

import numpy as np

from octavo.compiler.rewriting import made_by, permutation_of
from octavo.compiler.weights import nibble_layout
from octavo.dtypes.elements import integer_limits, name_of
from octavo.graph.nodes import Node, Value
from octavo.jit.values import F32
from octavo.kernels.gemm.layouts.nibble_panels import NibblePanels
from octavo.ops.core.build import call
from octavo.ops.core.shorthand import expand, transpose
from octavo.ops.onnx.quantization.linear import is_per_tensor
from octavo.ops.onnx.tensor.movement import reshaped

_BITS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (2, 4, 8)}


def packed_blocks(node: Node) -> tuple[Value, NibblePanels]:
    """Pack the constant inputs of a MatMulNBits."""
    weights, scales, zero_points = node.inputs[1], node.operands[2], node.input(3)
    sizes = (node.attributes[name] for name in ("K", "N", "block_size", "bits"))
    layout = nibble_layout(scales.constant, zero_points, *sizes)
    return call("octavo.PackNibbles", weights, scales, zero_points, **asdict(layout)), layout


def packed_dequantized(matrix: Value) -> tuple[Value, NibblePanels] | None:
    """Pack a constant from DequantizeLinear, if its scales are by column or by block of rows."""
    if not matrix.is_constant or matrix.ndim != 2 or 0 in matrix.shape:
        return None
    depth_axis, (depth, columns) = 0, map(index, matrix.shape)
    while move := made_by(matrix, "Transpose"):
        matrix, depth_axis = move.operands[0], permutation_of(move)[depth_axis]
    if not (source := made_by(matrix, "DequantizeLinear")):
        return None
    integers, *parameters = source.operands
    bits, block = _BITS.get(name_of(integers.dtype)), source.attributes["block_size"]
    if not bits or parameters[0].dtype != F32:
        return None
    varies = not all(map(is_per_tensor, parameters))
    if varies and (source.attributes["axis"] % 2 == depth_axis) != bool(block):
        return None
    per_word = 32 // bits
    if not (varies and block) or block >= depth:
        block = depth + -depth % per_word
    if block % per_word:
        return None

    def by_column(x: Value) -> Value:
        return transpose(x, (1 - depth_axis, depth_axis))

    def spread(x: Value) -> Value:
        x = by_column(x) if x.ndim == 2 else reshaped(x, (1 if is_per_tensor(x) else columns, 1))
        return expand(x, (columns, -(-depth // block)))

    scales, *given = map(spread, parameters)
    # Signed weights are stored with the middle added, which is also the default zero point.
    is_signed = integer_limits(integers.dtype)[0] < 0
    zero_points = given[0] if given else spread(call("Identity", np.zeros((), integers.dtype)))
    centred = (zero_points.constant == (0 if is_signed else 2 ** (bits - 1))).all()
    points = None if centred else call("octavo.PackFields", zero_points, bits=bits, multiple=8)
    layout = nibble_layout(scales.constant, points, depth, columns, block, bits)
    fields = call("octavo.PackFields", by_column(integers), bits=bits, multiple=block * bits)
    return call("octavo.PackNibbles", fields, scales, points, **asdict(layout)), layout
