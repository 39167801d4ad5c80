"""Operators that choose each element by its position, or at random."""

import math

import numpy as np

from octavo.dtypes.elements import FLOATS, Array, from_onnx
from octavo.errors import InvalidValueError
from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import Size
from octavo.graph.expression import Expr, where
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.build import as_value, call, compute, op
from octavo.ops.core.operands import ARITHMETIC, single_size
from octavo.ops.core.shorthand import (
    along,
    count_to,
    require_rank,
    require_shape,
    scalar,
    widen,
    zero_of,
)
from octavo.ops.core.table import composite, operator
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import reshaped, sliced


def _diagonal_numbers(rows: Size, columns: Size) -> Value:
    """Return each element's distance above the main diagonal."""
    return op.Sub(count_to(columns, np.int64), along(count_to(rows, np.int64), 0, 2))


@composite("Trilu")
def triangle(input: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    require_at_most(2, input.ndim, f"the input has shape {list(input.shape)}, but needs two axes")
    compare = op.GreaterOrEqual if upper else op.LessOrEqual
    kept = compare(_diagonal_numbers(*input.shape[-2:]), scalar(k, "k") if k else 0)
    return op.Where(kept, input, zero_of(input.dtype))


@composite("EyeLike")
def eye_like(input: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    ones = op.Equal(_diagonal_numbers(*require_rank(input, 2, "the input")), k)
    return cast_to(ones, input.dtype if dtype is None else from_onnx(dtype))


@composite("OneHot", ARITHMETIC)
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    axis = normalize_axis(axis, indices.ndim + 1)
    count = single_size(cast_to(depth, np.int64), "depth")
    require_at_most(0, count, f"depth is {count}, but cannot be negative")
    require_shape(values, (2,), "values")
    chosen = reshaped(cast_to(indices, np.int64), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    if indices.dtype.kind != "u":
        chosen = compute(lambda i, count: where(i < 0, i + count, i), chosen, count)
    hot = op.Equal(chosen, along(count_to(count, np.int64), axis, chosen.ndim))
    return op.Where(hot, sliced(values, 0, 1, 2), sliced(values, 0, 0, 1))


@composite("Dropout", FLOATS)
def dropout(
    data: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
    outputs: int,
) -> tuple[Value, ...]:
    if not (training_mode and training_mode.constant.item()):
        return (data,) if outputs == 1 else (data, op.Expand(np.True_, list(data.shape)))
    share = float(ratio.constant.item()) if ratio else 0.5
    if not 0 <= share < 1:
        raise InvalidValueError(f"ratio is {share}, but must be at least 0 and below 1")
    kept = call("octavo.DropoutMask", as_value(list(data.shape)), ratio=share, seed=seed)

    def rescale(x: Expr, kept: Expr) -> Expr:
        return where(kept, widen(x) * (1 / (1 - share)), 0).cast(x.dtype)

    return compute(rescale, data, kept), kept


def _mask_rule(shape: Value, *, ratio: float, seed: int | None) -> TensorType:
    return TensorType(np.dtype(bool), tuple(shape.sizes()))


@operator("octavo.DropoutMask", rule=_mask_rule, pure=False)
def dropout_mask(shape: Array, *, ratio: float, seed: int | None) -> Array:
    stream = np.random.RandomState(None if seed is None else seed % 2**32)
    return stream.random_sample(math.prod(shape.tolist())).reshape(shape) >= ratio
