"""Indexing and assignment, gathering and scattering. Indices mean what they do in NumPy."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from octavo.dtypes import dtype as types
from octavo.dtypes.elements import Array
from octavo.dtypes.propagation import carried, for_each_element, indexed, moved_coordinates
from octavo.dtypes.quantization import checked_axis
from octavo.errors import InvalidIndexError, InvalidTypeError, InvalidValueError
from octavo.ops.core.operands import check_choice
from octavo.tensors.core.codec import encode
from octavo.tensors.core.conversion import as_tensor, astype, from_values
from octavo.tensors.core.numpy_errors import REFUSALS, refusal
from octavo.tensors.core.tensor import Tensor, elements_of, make, method, stored, values_of, wrap
from octavo.tensors.ops.array_functions import in_common_dtype
from octavo.tensors.ops.dispatch import WEAK, declare, dispatch, on_real_values, uniform
from octavo.tensors.ops.movement import following, moved, with_parameters

__all__ = ["gather", "scatter", "take", "take_along_axis", "where"]

_BASIC = frozenset({int, slice, type(None), type(...)})
_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "multiply": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def _key(key: Any) -> Any:
    if type(key) is tuple:
        return key if _BASIC.issuperset(map(type, key)) else tuple(map(_key, key))
    if type(key) in _BASIC:
        return key
    if type(key) is Tensor and key._dtype.is_native:
        key = key._data
    elif type(key) is not ndarray:
        if np.isscalar(key) or (type(key) is list and not key):
            return key
        if (key := as_tensor(key))._quantization is not None:
            raise InvalidIndexError("a quantized tensor cannot be an index; use .int_repr()")
        key = values_of(key)
    # NumPy would wrap these round to negative indices.
    if key.dtype.char in "LQ" and (highest := key.max(initial=0)) >= 2**63:
        raise InvalidIndexError(f"index {highest} is out of range")
    return key


@method("__getitem__")
def _get(x: Tensor, key: Any) -> Tensor:
    try:
        if type(key) not in _BASIC:
            key = _key(key)
        if x._dtype.is_native:
            return make(np.asarray(x._data[key]), x._dtype)
        data = x._data[key] if x._dtype.bits < 8 else np.asarray(x._data[key])
        source = x._quantization
        if source and (parameters := indexed(source, x._data.shape, key, data.shape)):
            return with_parameters(x, data, parameters)
        return following(x, data, lambda array: array[key])
    except REFUSALS as error:
        raise refusal("indexing", error) from error


@method("__setitem__")
def _set(x: Tensor, key: Any, value: Any) -> None:
    """A quantized tensor keeps its parameters, and stores the integers nearest to the values."""
    try:
        if type(key) not in _BASIC:
            key = _key(key)
        if x._dtype.is_native and type(value) in WEAK:
            x._data[key] = value
        else:
            x._data[key] = elements_for(x, key, value)
            if x._quantization is not None and x._storage and x._storage.prepacked:
                x._storage.record_write(x._data, key)
    except REFUSALS as error:
        raise refusal("assignment", error) from error


def _on_one_grid(a: Any, b: Any) -> bool:
    """Whether equal integers of two tensors are equal values, wherever they lie."""
    if not (type(a) is type(b) is Tensor and a._dtype is b._dtype):
        return False
    first, second = a._quantization, b._quantization
    return bool(first and second and first.axis is None and first.equals(second))


def elements_for(x: Tensor, key: Any, value: Any) -> Array:
    """Return what a tensor must store at an index to hold these values."""
    if (source := x._quantization) is None:
        return elements_of(as_tensor(value, x._dtype))
    if _on_one_grid(x, value := as_tensor(value)):
        return elements_of(value)
    with np.errstate(over="ignore"):
        given = astype(value, types.float32, copy=False)._data
    if source.axis is None:
        return encode(given, source, x._dtype)
    reals = np.empty(np.broadcast_to(np.False_, x.shape)[key].shape, np.float32)
    reals[...] = given
    if (parameters := indexed(source, x.shape, key, reals.shape)) is None:
        coordinates = moved_coordinates(source, x.shape, lambda array: array[key])
        if (parameters := carried(source, coordinates)) is None:
            each = for_each_element(source, coordinates)
            return encode(reals.reshape(-1), each, x._dtype).reshape(reals.shape)
    return encode(reals, parameters, x._dtype)


@method("fill", "fill_")
def _fill(x: Tensor, value: Any) -> Tensor:
    """Assign to every element."""
    x[...] = value
    return x


def positions_of(indices: Any) -> Array:
    if type(indices) is Tensor and indices._dtype is types.int64:
        return indices._data
    positions = np.asarray(_key(indices))
    if positions.dtype.kind not in "iu" and positions.size:
        raise InvalidTypeError(f"indices must be integers, not {positions.dtype.name}")
    return positions.astype(np.intp, copy=False)


@uniform("Gather")
def take(x: Tensor, indices: Any, axis: int | None = None) -> Tensor:
    """Pick positions along an axis, or in the flattened tensor."""
    positions = positions_of(indices)
    if x._dtype.is_native:
        return wrap(x._data.take(positions, axis))
    if axis is not None:
        return x[(*[slice(None)] * checked_axis(axis, x.ndim), positions)]
    if x.is_contiguous() and (x._quantization is None or x._quantization.axis is None):
        return x.flatten()[positions]
    return moved(x, lambda array: array.flat[positions])  # Flattening would touch every element.


@uniform()
def take_along_axis(x: Tensor, indices: Any, axis: int | None = -1) -> Tensor:
    """Pick a position along the axis for each element of `indices`, which broadcast."""
    positions = positions_of(indices)
    return moved(x, lambda array: np.take_along_axis(array, positions, axis))


def _along(x: Tensor, axis: int, indices: Any) -> tuple[Array, ...]:
    positions, axis = positions_of(indices), checked_axis(axis, x.ndim)
    if positions.ndim != x.ndim:
        raise InvalidValueError(f"the indices have {positions.ndim} axes, but need {x.ndim}")
    grid = np.indices(positions.shape, sparse=True)
    return (*grid[:axis], positions, *grid[axis + 1 :])


@uniform("GatherElements")
def gather(x: Tensor, axis: int, indices: Any) -> Tensor:
    """For axis 0, `result[i, j] = x[indices[i, j], j]`, as in PyTorch."""
    return x[_along(x, axis, indices)]


@uniform("ScatterElements")
def scatter(x: Tensor, axis: int, indices: Any, values: Any, reduce: str | None = None) -> Tensor:
    """Return a copy in which, for axis 0, `result[indices[i, j], j] = values[i, j]`.

    `reduce` is "add", "multiply", "min" or "max", to combine each value with what is there.
    """
    key = _along(x, axis, indices)
    if reduce is None:
        result = x.copy()
        result[key] = values
        return result
    check_choice("reduce", reduce, _REDUCTIONS)
    dtype = types.float32 if x.is_quantized else x._dtype
    combined = np.array(values_of(x))
    _REDUCTIONS[reduce].at(combined, key, values_of(as_tensor(values, dtype)))
    return from_values(combined, dtype)


def _select(a: Any, b: Any, condition: Array) -> Array:
    """`np.where` alone would wrap a Python integer that the other side's dtype does not hold."""
    dtype = np.result_type(a, b)
    return np.where(condition, np.asarray(a, dtype), np.asarray(b, dtype))


_chosen = partial(in_common_dtype, _select, 2)


def _chosen_quantized(a: Any, b: Any, condition: Array) -> Tensor:
    if _on_one_grid(a, b):
        integers = np.where(condition, elements_of(a), elements_of(b))
        return stored(integers, a._dtype, a._quantization)
    return on_real_values(_chosen, a, b, condition)


def where(condition: Any, a: Any, b: Any, **options: Any) -> Tensor:
    """Choose from `a` where the condition holds, and from `b` elsewhere."""
    if type(condition) is Tensor and condition._dtype.is_native:
        condition = condition._data
    elif type(condition) is not ndarray or condition.dtype != bool:
        condition = values_of(as_tensor(condition))
    if type(a) is type(b) is Tensor and a._dtype is b._dtype and a._dtype.is_native and not options:
        try:
            return make(np.where(condition, a._data, b._data), a._dtype)
        except REFUSALS as error:
            raise refusal("where", error) from error
    return dispatch(_WHERE, (a, b, condition), options)


_WHERE = declare(where, "Where", _chosen, _chosen_quantized, operands=2)
