"""Operators that write updates into a copy of a tensor at given indices."""

import numpy as np

from octavo.dtypes.elements import NUMBERS, Array, is_integer, name_of
from octavo.errors import InvalidTypeError, InvalidValueError
from octavo.graph.assumptions import require_at_most
from octavo.graph.expression import Expr, apply, where
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.build import as_value, compute, op
from octavo.ops.core.operands import check_choice, common_dtype, working_dtype
from octavo.ops.core.shorthand import along, constants, count_to, expand, require_shape
from octavo.ops.core.table import composite, operator
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.gathering import (
    Coordinates,
    check_index_dtype,
    element_coordinates,
    elements_rule,
    never_from_the_end,
    tuple_coordinates,
    tuples_rule,
)

_COMBINATIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _scattered_type(
    data: Value, updates: Value, addressed: TensorType, reduction: str
) -> TensorType:
    check_choice("reduction", reduction, ("none", "mean", *_COMBINATIONS))
    if reduction == "mean" and name_of(data.dtype) not in NUMBERS:
        raise InvalidTypeError(f'the reduction "mean" does not take {data.dtype}')
    require_shape(updates, addressed.shape, "updates")
    return TensorType(common_dtype(data, updates), data.shape)


def _scatter(data: Array, at: Coordinates, updates: Array, reduction: str) -> Array:
    if reduction == "mean":
        return _scatter_mean(data, at, updates)
    result = data.astype(data.dtype if reduction == "none" else working_dtype(data.dtype), "C")
    if reduction == "none":
        result[at] = updates[()]
    else:
        _COMBINATIONS[reduction].at(result, at, updates.astype(result.dtype, copy=False))
    return result.astype(data.dtype, copy=False)


def _scatter_mean(data: Array, at: Coordinates, updates: Array) -> Array:
    """Divide before adding, so that no sum overflows. An integer mean is exact and rounds down."""
    counts = np.ones(data.shape, np.uint64 if data.dtype.kind == "u" else np.int64)
    np.add.at(counts, at, 1)
    if not is_integer(data.dtype):
        own, added = data.astype(np.float64), updates.astype(np.float64)
        sums = _scatter(own, at, added, "add")
        shares = _scatter(own / counts, at, added / counts[at], "add")
        return np.where(np.isfinite(sums), sums / counts, shares).astype(data.dtype)
    own, added = data.astype(counts.dtype), updates.astype(counts.dtype)
    quotients = _scatter(own // counts, at, added // counts[at], "add")
    remainders = _scatter(own % counts, at, added % counts[at], "add")
    return (quotients + remainders // counts).astype(data.dtype)


def _scatter_elements_rule(
    data: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> TensorType:
    return _scattered_type(data, updates, elements_rule(data, indices, axis=axis), reduction)


@operator("ScatterElements", rule=_scatter_elements_rule)
def scatter_elements(
    data: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    _scatter_elements_rule(*constants(data, indices, updates), axis=axis, reduction=reduction)
    return _scatter(data, element_coordinates(data, indices, axis), updates, reduction)


def _scatter_nd_rule(
    data: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> TensorType:
    return _scattered_type(data, updates, tuples_rule(data, indices), reduction)


@operator("ScatterND", rule=_scatter_nd_rule)
def scatter_nd(data: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    _scatter_nd_rule(*constants(data, indices, updates), reduction=reduction)
    return _scatter(data[None], tuple_coordinates(data, indices, 0), updates, reduction)[0, ...]


@composite("TensorScatter")
def tensor_scatter(
    past_cache: Value,
    update: Value,
    write_indices: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    check_choice("mode", mode, ("linear", "circular"))
    shape = past_cache.shape
    if (axis := normalize_axis(axis, len(shape))) == 0:
        raise InvalidValueError("axis cannot be 0, which is the batch")
    require_shape(update, (*shape[:axis], *update.shape[axis:][:1], *shape[axis + 1 :]), "update")
    require_at_most(update.shape[axis], shape[axis], "the update is longer than the cache")
    if write_indices:
        check_index_dtype(write_indices)
        require_shape(write_indices, shape[:1], "write_indices")
    starts = cast_to(write_indices, np.int64) if write_indices else as_value([0])

    def position(start: Expr, step: Expr, capacity: Expr) -> Expr:
        if mode == "linear":
            return where(start < 0, never_from_the_end(start, capacity), start + step)
        period = apply("max", capacity, 1)
        return apply("mod", apply("mod", start, period) + step, period)

    steps = along(count_to(update.shape[axis], np.int64), axis, len(shape))
    positions = compute(position, along(starts, 0, len(shape)), steps, shape[axis])
    return op.ScatterElements(past_cache, expand(positions, update.shape), update, axis=axis)
