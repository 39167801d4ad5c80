"""Operators that rank, search and deduplicate. NaN ranks above every number."""

import math
from functools import partial
from typing import Any

import numpy as np

from octavo.dtypes.elements import BOOL, Array, is_float
from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import Dim
from octavo.graph.expression import Expr, apply, where
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.build import compute, op
from octavo.ops.core.operands import ARITHMETIC, single_size, widened
from octavo.ops.core.shorthand import constants, count_to, move_axis, widen
from octavo.ops.core.staged import Evaluate, carrying_sizes
from octavo.ops.core.table import composite, operator
from octavo.ops.onnx.tensor.movement import reshaped

INDEX = np.dtype(np.int64)
_INT32_MAX = 2**31 - 1


def _arg_rule(
    data: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> TensorType:
    axis = normalize_axis(axis, data.ndim)
    require_at_most(1, data.shape[axis], f"axis {axis} is empty, so it has no extreme")
    return TensorType(INDEX, (*data.shape[:axis], *[1] * bool(keepdims), *data.shape[axis + 1 :]))


def _arg_extreme(
    reduction: str, data: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    """Find the extreme, and then the first or last position that holds it or NaN."""
    shape = _arg_rule(data, axis=axis, keepdims=keepdims).shape
    length = data.shape[axis]
    dtype = np.int32 if isinstance(length, Dim) or length <= _INT32_MAX else np.int64
    if dtype is np.int32:
        require_at_most(length, _INT32_MAX, f"axis {axis} is too long")

    def position(x: Expr, positions: Expr) -> Expr:
        x = x.cast(np.uint8) if x.dtype == bool else widen(x)
        found = apply("equal", x, apply(reduction, x))
        if is_float(x.dtype):
            found = found | ~apply("equal", x, x)
        if select_last_index:
            return apply("row_max", where(found, positions, 0)).cast(INDEX)
        return apply("row_min", where(found, positions, np.iinfo(dtype).max)).cast(INDEX)

    rows = move_axis(data, normalize_axis(axis, data.ndim), -1)
    return reshaped(compute(position, rows, count_to(length, dtype)), shape)


composite("ArgMax", ARITHMETIC | BOOL)(partial(_arg_extreme, "row_max"))
composite("ArgMin", ARITHMETIC | BOOL)(partial(_arg_extreme, "row_min"))


def _ranks(x: Array) -> Array:
    """Return integers in the order of the elements, equal for equal ones and for all NaNs."""
    if not is_float(x.dtype):
        return x
    real = widened(x)
    signed = np.dtype(f"i{real.itemsize}")
    magnitudes = np.abs(real).view(signed)
    return np.where(
        np.isnan(real), np.iinfo(signed).max, np.where(real < 0, -magnitudes, magnitudes)
    )


def _top_k_rule(
    x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[TensorType, TensorType]:
    axis, count = normalize_axis(axis, x.ndim), single_size(k, "K")
    problem = f"K is {count}, but must be from 0 to the size of axis {axis}, {x.shape[axis]}"
    require_at_most(0, count, problem)
    require_at_most(count, x.shape[axis], problem)
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return TensorType(x.dtype, shape), TensorType(INDEX, shape)


def _top_k_by_data(run: Evaluate, x: Array, k: Array, **attributes: Any) -> tuple[Array, ...]:
    _top_k_rule(*constants(x, k), **attributes)
    return tuple(run("octavo.TopKOfSize", [x, carrying_sizes([k.item()])], attributes, 2))


@composite("octavo.TopKOfSize")
def top_k_of_size(x: Value, k: Value, **attributes: int) -> tuple[Value, ...]:
    return tuple(op.TopK(x, [k.shape[1]], outputs=2, **attributes))


@operator("TopK", ARITHMETIC, rule=_top_k_rule, staged=_top_k_by_data)
def top_k(
    x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    """The result is always sorted, which is one of the orders that `sorted=0` allows."""
    _top_k_rule(*constants(x, k), axis=axis)
    rows = np.moveaxis(x, axis, -1)
    keys = ~_ranks(rows) if largest else _ranks(rows)
    chosen = _lowest_positions(keys, k.item())
    order = np.argsort(np.take_along_axis(keys, chosen, -1), kind="stable")
    positions = np.take_along_axis(chosen, order, -1)
    values = np.take_along_axis(rows, positions, -1)
    return np.moveaxis(values, -1, axis), np.moveaxis(positions.astype(INDEX), -1, axis)


def _lowest_positions(keys: Array, count: int) -> Array:
    """Find each row's lowest keys in linear time, in order of position. Earlier ones win ties."""
    shape = (*keys.shape[:-1], count)
    if 0 in shape:
        return np.zeros(shape, np.intp)
    threshold = np.partition(keys, count - 1)[..., count - 1 : count]
    chosen = keys <= threshold
    if np.count_nonzero(chosen) > math.prod(shape):
        below, tied = keys < threshold, keys == threshold
        chosen = below | (tied & (tied.cumsum(-1) <= count - below.sum(-1, keepdims=True)))
    return (np.flatnonzero(chosen) % keys.shape[-1]).reshape(shape)


@operator("NonZero")
def nonzero(x: Array) -> Array:
    return np.argwhere(x).T.astype(INDEX, "C")


@operator("Unique")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    data = x.reshape(-1) if axis is None else x
    axis = normalize_axis(axis or 0, data.ndim)
    keys = _ranks(data)
    if data.ndim > 1 and keys.dtype.kind not in "iub":  # NumPy compares only numbers by slices.
        keys = np.unique(keys, return_inverse=True)[1].reshape(data.shape)
    _, inverse, counts = np.unique(keys, False, True, True, axis if data.ndim > 1 else None)
    # NumPy would find these with a stable sort, which takes many times as long.
    inverse, first = inverse.reshape(-1), np.full(len(counts), inverse.size)
    np.minimum.at(first, inverse, np.arange(inverse.size))
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return data.take(first, axis), *(part.astype(INDEX) for part in (first, inverse, counts))
