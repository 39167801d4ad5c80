"""Multiply in integers where a model rounds each block of a product's input to 8 bits.

    blocks = reshape(x, [-1, size])
    scales = max(reduce_max(abs(blocks)) / 127, 2**-126)
    reshape(round(blocks / scales) * scales, x.shape) @ dequantize(weights, block_size=size)

This is MatMulNBits with `accuracy_level=4`, in standard operators.
"""

from __future__ import annotations

import numpy as np

from octavo.compiler.rewriting import Uses, made_by
from octavo.dtypes.elements import name_of
from octavo.graph.nodes import Node, Value
from octavo.ops.core.build import call
from octavo.ops.core.shorthand import transpose

_BITS = {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8}


def multiply_blocks(node: Node, _: Uses) -> Value | None:
    if node.op != "MatMul" or not (source := made_by(node.operands[1], "DequantizeLinear")):
        return None
    (rounded, w), size = node.operands, source.attributes["block_size"]
    if len(source.operands) != 3 or not w.is_constant or w.ndim != 2 or 0 in w.shape:
        return None
    (integers, scales, zero_points), (depth, columns) = source.operands, map(int, w.shape)
    if (
        size < 16
        or size.bit_count() != 1
        or depth % size
        or scales.shape != (depth // size, columns)
    ):
        return None
    bits, x = _BITS.get(name_of(integers.dtype)), _before_rounding(rounded, size)
    if not bits or not x or not x.dtype == scales.dtype == np.float32:
        return None

    def fields(value: Value) -> Value:
        return call("octavo.PackFields", transpose(value, (1, 0)), bits=bits, multiple=8)

    return call(
        "com.microsoft.MatMulNBits",
        *(x, fields(integers), transpose(scales, (1, 0)), fields(zero_points)),
        **{"K": depth, "N": columns, "bits": bits, "block_size": size, "accuracy_level": 4},
    )


def _before_rounding(rounded: Value, size: int) -> Value | None:
    steps, scales = _operands(_operands(rounded, "Reshape")[0], "Mul")
    blocks, divisors = _operands(_operands(steps, "Round")[0], "Div")
    quotients, min_scale = _operands(scales, "Max")
    peaks, top = _operands(quotients, "Div")
    magnitudes, x = _operands(peaks, "ReduceMax")[0], _operands(blocks, "Reshape")[0]
    if not (x and blocks and peaks) or x.shape != rounded.shape or divisors is not scales:
        return None
    by_block = blocks.shape[1:] == (size,) and peaks.shape == (blocks.shape[0], 1)
    if not by_block or _operands(magnitudes, "Abs")[0] is not blocks:
        return None
    return x if _is_scalar(top, 127) and _is_scalar(min_scale, 2**-126) else None


def _operands(value: Value | None, operator: str) -> tuple[Value | None, Value | None]:
    """Return the one or two operands of a value's producer, if it is this operator."""
    node = made_by(value, operator)
    return (node.input(0), node.input(1)) if node and len(node.inputs) <= 2 else (None, None)


def _is_scalar(value: Value | None, number: float) -> bool:
    return bool(value and value.is_constant and not value.ndim and value.constant == number)
