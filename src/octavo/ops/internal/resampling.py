"""A separable filter with taps of its own for each output: adaptive pooling and interpolation."""

import numpy as np

from octavo.dtypes.elements import Array
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.shorthand import BYTES, constants, require_dtype, require_rank, require_shape
from octavo.ops.core.table import Trait, operator


def _rule(
    x: Value,
    rows: Value,
    row_weights: Value,
    columns: Value,
    column_weights: Value,
    zero_point: Value | None = None,
) -> TensorType:
    require_rank(x, 4, "the input")
    dtype = x.dtype if x.dtype.kind == "f" else np.dtype(np.float32)
    for positions, weights in ((rows, row_weights), (columns, column_weights)):
        require_shape(weights, require_rank(positions, 2, "the taps"), "the weights")
        require_dtype(positions, np.int32, "the taps")
        require_dtype(weights, dtype, "the weights")
    if zero_point:
        require_shape(zero_point, (), "the zero point")
        require_dtype(zero_point, x.dtype, "the zero point")
    return TensorType(dtype, (*x.shape[:2], rows.shape[1], columns.shape[1]))


@operator("octavo.Resample", BYTES | {"float32", "float64"}, rule=_rule, traits=Trait.POOL)
def resample(
    x: Array,
    rows: Array,
    row_weights: Array,
    columns: Array,
    column_weights: Array,
    zero_point: Array | None = None,
) -> Array:
    """Filter `x - zero_point` down and then across.

    Positions and weights are `[taps, outputs]`. A position outside the image adds nothing.
    """
    dtype = _rule(*constants(x, rows, row_weights, columns, column_weights, zero_point)).dtype
    y = x.astype(dtype) - (0 if zero_point is None else zero_point.astype(dtype))
    for positions, weights in ((rows, row_weights), (columns, column_weights)):
        source = y.swapaxes(2, 3)
        y = np.zeros((*source.shape[:3], positions.shape[1]), dtype)
        for tap, weight in zip(positions, weights, strict=True):
            inside = (tap >= 0) & (tap < source.shape[3])
            y[..., inside] += source[..., tap[inside]] * weight[inside]
    return y
