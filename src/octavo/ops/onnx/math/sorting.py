"""Operators that rank, search and deduplicate. NaN ranks above every number."""

import math
from functools import partial

import numpy as np

from octavo.dtypes.elements import BOOL, Array, is_float
from octavo.graph.assumptions import require_at_most
from octavo.graph.nodes import TensorType, Value, constant
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.operands import ARITHMETIC, single_size, widened
from octavo.ops.core.shorthand import constants
from octavo.ops.core.table import operator

INDEX = np.dtype(np.int64)


def _arg_rule(
    data: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> TensorType:
    axis = normalize_axis(axis, data.ndim)
    require_at_most(1, data.shape[axis], f"axis {axis} is empty, so it has no extreme")
    return TensorType(INDEX, (*data.shape[:axis], *[1] * bool(keepdims), *data.shape[axis + 1 :]))


def _arg_extreme(
    method: str, data: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Array:
    _arg_rule(constant(data), axis=axis)
    searched = widened(np.flip(data, axis) if select_last_index else data)
    found = getattr(searched, method)(axis, keepdims=bool(keepdims))
    return np.asarray(data.shape[axis] - 1 - found if select_last_index else found, INDEX)


operator("ArgMax", ARITHMETIC | BOOL, rule=_arg_rule)(partial(_arg_extreme, "argmax"))
operator("ArgMin", ARITHMETIC | BOOL, rule=_arg_rule)(partial(_arg_extreme, "argmin"))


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


@operator("TopK", ARITHMETIC, rule=_top_k_rule)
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
    _, first, inverse, counts = np.unique(keys, True, True, True, axis if data.ndim > 1 else None)
    inverse = inverse.reshape(-1)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return data.take(first, axis), *(part.astype(INDEX) for part in (first, inverse, counts))
