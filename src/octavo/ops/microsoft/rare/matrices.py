"""Inverses, distances between rows, and products of 16-bit integers."""

import numpy as np

from octavo.dtypes.elements import Array
from octavo.graph.expression import Expr, apply
from octavo.graph.nodes import TensorType, Value, constant
from octavo.ops.core.build import compute, op
from octavo.ops.core.operands import check_choice, widened
from octavo.ops.core.shorthand import WIDE_FLOATS, require_rank, require_square
from octavo.ops.core.table import composite, operator
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.math.matmul import oriented


def _inverse_rule(x: Value) -> TensorType:
    require_square(x)
    return TensorType(x.dtype, x.shape)


@operator("com.microsoft.Inverse", WIDE_FLOATS, rule=_inverse_rule)
def inverse(x: Array) -> Array:
    """A singular matrix gives NaN, and leaves the others of its batch as they should be."""
    _inverse_rule(constant(x))
    matrices = widened(x)
    try:
        return np.linalg.inv(matrices).astype(x.dtype, copy=False)
    except np.linalg.LinAlgError:
        singular = (np.linalg.slogdet(matrices.astype(np.float64)).sign == 0)[..., None, None]
        regular = np.where(singular, np.eye(x.shape[-1]), matrices)
        return np.where(singular, np.nan, np.linalg.inv(regular)).astype(x.dtype)


@composite("com.microsoft.CDist", frozenset({"float32", "float64"}))
def distances(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    """Expanded as |a|² - 2ab + |b|², which rounding can take below zero."""
    check_choice("metric", metric, ("sqeuclidean", "euclidean"))
    require_rank(a, 2, "A")
    require_rank(b, 2, "B")
    a_squares, b_squares = (compute(lambda x: apply("row_sum", x * x), x) for x in (a, b))

    def distance(dot: Expr, a_square: Expr, b_square: Expr) -> Expr:
        square = apply("max", a_square - 2 * dot + b_square, 0)
        return apply("sqrt", square) if metric == "euclidean" else square

    return compute(distance, op.MatMul(a, oriented(b, 1)), a_squares, oriented(b_squares, 1))


@composite("com.microsoft.MatMulInteger16", frozenset({"int16", "uint16"}))
def matmul_integer16(a: Value, b: Value) -> Value:
    dtype = np.uint32 if a.dtype == b.dtype == np.uint16 else np.int32
    return op.MatMul(cast_to(a, dtype), cast_to(b, dtype))
