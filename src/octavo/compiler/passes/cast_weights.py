"""Keep weights as integers where a model dequantizes them with Cast, Sub and Mul, as torchao does.

    cast(weights)                                       with the scale applied after the product
    (cast(weights) - zero_points) * scales              for the tensor, a row or a column
    reshape((cast(blocks) - zero_points) * scales)      for blocks along the last axis

Each is the arithmetic of DequantizeLinear, which products and lookups read without a float copy.
"""

from __future__ import annotations

from operator import index
from typing import NamedTuple

import numpy as np

from octavo.compiler.rewriting import Uses, made_by
from octavo.dtypes.elements import integer_limits, name_of
from octavo.graph.dims import product
from octavo.graph.expression import operand
from octavo.graph.nodes import Node, Value, constant
from octavo.ops.core.build import call, op
from octavo.ops.core.shorthand import expand
from octavo.ops.onnx.tensor.movement import reshaped

_BITS = {"int8": 8, "uint8": 8, "int4": 4, "uint4": 4}
_WEIGHT_POSITIONS = {"MatMul": 1, "Gather": 0}
_ONE = np.ones((), np.float32)


class _Weights(NamedTuple):
    """A matrix of integers, and float32 parameters that are shaped as DequantizeLinear's."""

    integers: Value
    scales: Value
    zero_points: Value
    axis: int
    block_size: int


def dequantize_cast_weights(node: Node, _: Uses) -> Value | None:
    if (position := _WEIGHT_POSITIONS.get(node.op)) is None:
        return None
    matrix = node.operands[position]
    if not matrix.is_constant or matrix.ndim != 2 or matrix.dtype != np.float32:
        return None
    is_transposed = False
    while move := made_by(matrix, "Transpose"):
        is_transposed ^= tuple(move.attributes["perm"] or (1, 0)) == (1, 0)
        matrix = move.operands[0]
    if 0 in matrix.shape or not (weights := _weights_of(matrix)):
        return None
    integers, scales, zero_points, axis, block_size = weights
    points, (low, high) = zero_points.constant, integer_limits(integers.dtype)
    if not ((points == np.rint(points)) & (low <= points) & (points <= high)).all():
        suits = node.op == "MatMul" and is_transposed and block_size >= 16
        return (
            _nbits_product(node.operands[0], weights)
            if suits and block_size.bit_count() == 1
            else None
        )
    whole = constant(points.astype(np.int16).astype(integers.dtype))
    real = op.DequantizeLinear(integers, scales, whole, axis=axis, block_size=block_size)
    inputs = list(node.inputs)
    inputs[position] = op.Transpose(real) if is_transposed else real
    return call(node.op, *inputs, **node.attributes)


def _weights_of(matrix: Value) -> _Weights | None:
    merging = made_by(matrix, "Reshape")
    value = merging.operands[0] if merging else matrix
    shape, scales, zero_points = value.shape, constant(_ONE), constant(0 * _ONE)
    if scaling := made_by(value, "Mul"):
        value, scales = sorted(scaling.operands, key=lambda factor: factor.shape != shape)
    if shifting := made_by(value, "Sub"):
        value, zero_points = shifting.operands
    if not (integers := _before_cast(value)) or integers.shape != shape:
        return None
    parameters = (scales, zero_points)
    each = np.broadcast_shapes((1,) * len(shape), *(tuple(map(index, p.shape)) for p in parameters))
    (rows, columns), axis, block_size = map(index, matrix.shape), 0, 0
    wanted: tuple[int, ...] = ()
    if len(shape) == 3 and shape[0] == rows and each[1:] == (shape[1], 1) and shape[1] > 1:
        each, wanted = (rows, *each[1:]), (rows, each[1])
        axis, block_size = 1, index(shape[2])
    elif product(each) == rows == each[0] == shape[0]:
        wanted = (rows,)
    elif product(each) == columns == each[-1] == shape[-1]:
        wanted, axis = (columns,), 1
    elif product(each) != 1:
        return None
    scales, zero_points = (reshaped(expand(p, each), wanted) for p in parameters)
    return _Weights(reshaped(integers, matrix.shape), scales, zero_points, axis, block_size)


def _before_cast(value: Value) -> Value | None:
    if not (node := made_by(value, "octavo.Map")) or len(node.operands) != 1:
        return None
    (integers,) = node.operands
    is_cast = tuple(node.attributes["expressions"]) == (
        operand(0, integers.dtype).cast(np.float32),
    )
    return integers if is_cast and name_of(integers.dtype) in _BITS else None


def _nbits_product(x: Value, weights: _Weights) -> Value:
    """Only MatMulNBits takes zero points that are not whole numbers."""
    integers, scales, zero_points, _, block_size = weights
    (columns, depth), bits = map(index, integers.shape), _BITS[name_of(integers.dtype)]
    fields = call("octavo.PackFields", integers, bits=bits, multiple=8)
    codes = reshaped(fields, (columns, depth // block_size, block_size * bits // 8))
    shifted = op.Sub(zero_points, np.float32(integer_limits(integers.dtype)[0]))
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block_size}
    return call("com.microsoft.MatMulNBits", x, codes, scales, shifted, **sizes)
