"""Matrix products."""

import numpy as np

from octavo.dtypes.elements import INTEGERS, Array, is_integer, name_of
from octavo.errors import InvalidTypeError, InvalidValueError
from octavo.graph.assumptions import broadcast, require_equal
from octavo.graph.dims import Shape
from octavo.graph.expression import Expr
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.build import call, compute, op
from octavo.ops.core.operands import widened
from octavo.ops.core.shorthand import (
    BYTES,
    WIDE_FLOATS,
    constants,
    move_axis,
    require_dtype,
    require_rank,
    require_shape,
    require_stretches,
    widen_value,
)
from octavo.ops.core.table import Trait, composite, operator
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.gathering import check_index_dtype
from octavo.ops.onnx.tensor.movement import reshaped

# This many products of numbers up to 255 stay below 2**24, so float32 adds them exactly.
EXACT_DEPTH = 256
# A deeper sum of products of bytes could overflow int32, where a float product would not.
DEEPEST_PRODUCT = (2**31 - 1) // 255**2


def exact_product(a: Array, b: Array) -> Array:
    """Multiply matrices of integers up to 255 in magnitude. The int32 result wraps."""

    def part(start: int) -> Array:
        depth = slice(start, start + EXACT_DEPTH)
        parts = a[..., depth], b[..., depth, :]
        floats = np.matmul(*(part.astype(np.float32, copy=False) for part in parts))
        return floats.astype(np.int32)

    total = part(0)
    for start in range(EXACT_DEPTH, a.shape[-1], EXACT_DEPTH):
        total += part(start)
    return total


def centered(x: Array, zero_point: Array | None) -> Array:
    """Subtract a zero point from 8-bit integers."""
    return x if zero_point is None else np.subtract(x, zero_point, dtype=np.int16)


def product_shape(a: Shape, b: Shape) -> Shape:
    problem = f"matrices of shapes {list(a)} and {list(b)} cannot be multiplied"
    if not a or not b:
        raise InvalidValueError(problem)
    require_equal(a[-1], b[-2:][0], problem)
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def per_row(parameter: Value) -> Value:
    """Shape a scale or zero point of a left operand to broadcast: a vector has one for each row."""
    if parameter.ndim != 1:
        return parameter
    return reshaped(parameter, () if parameter.shape == (1,) else (*parameter.shape, 1))


def require_bytes(x: Value, zero_point: Value | None, name: str) -> None:
    if name_of(x.dtype) not in BYTES:
        raise InvalidTypeError(f"{name} is {x.dtype}, but must be int8 or uint8")
    if zero_point:
        require_dtype(zero_point, x.dtype, f"the zero point of {name}")


def _matmul_rule(a: Value, b: Value) -> TensorType:
    require_dtype(b, a.dtype, "B")
    return TensorType(a.dtype, product_shape(a.shape, b.shape))


@operator("MatMul", WIDE_FLOATS | INTEGERS, rule=_matmul_rule, traits=Trait.MATRIX_PRODUCT)
def matmul(a: Array, b: Array) -> Array:
    _matmul_rule(*constants(a, b))
    return np.asarray(widened(a) @ widened(b)).astype(a.dtype, copy=False)


def _matmul_integer_rule(
    a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None
) -> TensorType:
    require_bytes(a, a_zero_point, "A")
    require_bytes(b, b_zero_point, "B")
    shape = product_shape(a.shape, b.shape)
    if a_zero_point:
        require_stretches(per_row(a_zero_point), (*a.shape[:-1], 1), "a_zero_point")
    if b_zero_point:
        columns = (*b.shape[:-2], 1, b.shape[-1]) if b.ndim > 1 else (1,)
        require_stretches(b_zero_point, columns, "b_zero_point")
    return TensorType(np.dtype(np.int32), shape)


@operator("MatMulInteger", BYTES, rule=_matmul_integer_rule, traits=Trait.MATRIX_PRODUCT)
def matmul_integer(
    a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None
) -> Array:
    shape = _matmul_integer_rule(*constants(a, b, a_zero_point, b_zero_point)).shape
    if a_zero_point is not None and a_zero_point.ndim == 1:
        a_zero_point = a_zero_point[:, None]
    rows = centered(np.atleast_2d(a), a_zero_point)
    columns = centered(b if b.ndim > 1 else b[:, None], b_zero_point)
    return exact_product(rows, columns).reshape(shape)


def oriented(matrices: Value, transposed: int) -> Value:
    return move_axis(matrices, -1, -2) if transposed and matrices.ndim > 1 else matrices


@composite("Gemm", WIDE_FLOATS | INTEGERS)
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    require_dtype(b, a.dtype, "B")
    require_rank(b, 2, "B")
    y = op.MatMul(oriented(widen_value(a), transA), oriented(widen_value(b), transB))
    fractional = is_integer(a.dtype) and (alpha % 1 or (c and beta % 1))
    dtype = np.float64 if fractional else y.dtype

    def times(x: Expr, factor: float) -> Expr:
        whole = int(factor) if is_integer(np.dtype(dtype)) else factor
        return x.cast(dtype) if factor == 1 else x.cast(dtype) * whole

    if c and beta != 0:
        require_stretches(c, y.shape, "C")
        y = compute(lambda y, c: times(y, alpha) + times(c, beta), y, c)
    elif alpha != 1:
        y = compute(lambda y: times(y, alpha), y)
    return cast_to(y, a.dtype)


@composite("GroupedMatMul", WIDE_FLOATS)
def grouped_matmul(
    x: Value, weights: Value, group_indices: Value, bias: Value | None = None, *, transB: int = 0
) -> Value:
    require_dtype(weights, x.dtype, "weights")
    check_index_dtype(group_indices)
    rows, depth = require_rank(x, 2, "the input")
    groups, columns = require_rank(weights, 3, "weights")[0], weights.shape[1 if transB else 2]
    require_shape(weights, (groups, *(depth, columns)[:: -1 if transB else 1]), "weights")
    selections = require_rank(group_indices, 2, "group_indices")[1]
    require_shape(group_indices, (rows, selections), "group_indices")
    inputs = reshaped(widen_value(x), (rows, 1, depth)), group_indices
    y = call("octavo.GroupedMatMul", *inputs, oriented(widen_value(weights), not transB))
    if bias:
        require_shape(bias, (groups, columns), "bias")
        y = op.Add(y, op.Gather(cast_to(bias, y.dtype), group_indices))
    return cast_to(y, x.dtype)
