"""Sorting, selecting and searching."""

from __future__ import annotations

from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.dtypes.promotion import promote_types
from octavo.dtypes.quantization import checked_axis, checked_integer
from octavo.errors import InvalidValueError
from octavo.tensors.core.tensor import Tensor, elements_of, values_of, wrap
from octavo.tensors.ops.array_functions import by_order, computed, keeping_order
from octavo.tensors.ops.dispatch import uniform
from octavo.tensors.ops.indexing import take_along_axis

__all__ = ["argsort", "searchsorted", "sort", "topk", "unique"]

_LONG_ROW = 64
# Selecting is quicker than sorting among this many elements, if at most one in `_FEW` is wanted.
_MANY, _FEW = 4096, 8


@computed(quantized=keeping_order)
def sort(x: Any, axis: int | None = -1, *, descending: bool = False) -> Array:
    # NumPy's stable sort of bytes counts them, which for long rows is several times as quick.
    counts = x.itemsize == 1 and _length(x, axis) >= _LONG_ROW
    ascending = np.sort(x, axis, stable=counts)
    return np.flip(ascending, axis) if descending else ascending


@computed(quantized=by_order, promotes=False)
def argsort(
    x: Any, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Array:
    """Equal elements keep their order, in either direction, unless `stable` is False."""
    if not descending:
        return x.argsort(axis, stable=stable)
    if x.dtype.kind != "f":
        return (~x).argsort(axis, stable=stable)
    return _length(x, axis) - 1 - np.flip(np.flip(x, axis).argsort(axis, stable=stable), axis)


def _length(x: Array, axis: int | None) -> int:
    return x.size if axis is None else x.shape[checked_axis(axis, x.ndim)]


@uniform()
def topk(x: Tensor, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """Return the `k` largest or smallest elements along an axis, in order, and their positions."""
    axis = checked_axis(axis, x.ndim)
    if checked_integer(k, "k", min_value=0) > x.shape[axis]:
        raise InvalidValueError(f"k is {k}, but axis {axis} has only {x.shape[axis]} elements")
    one_scale = x._quantization is not None and x._quantization.axis is None
    keys = np.moveaxis(elements_of(x) if one_scale else values_of(x), axis, -1)
    if k and keys.size >= _MANY and keys.shape[-1] >= k * _FEW and keys.itemsize > 1:
        chosen = _leading(keys.reshape(-1, keys.shape[-1]), k, largest=largest)
    else:
        chosen = argsort(keys, descending=largest)._data[..., :k]
    positions = wrap(np.moveaxis(chosen.reshape(*keys.shape[:-1], k), -1, axis).copy())
    return take_along_axis(x, positions, axis), positions


def _leading(keys: Array, k: int, *, largest: bool) -> Array:
    """Return the first `k` columns of a stable argsort, sorting only what may be among them."""
    place, direction = (-k, -1) if largest else (k - 1, 1)
    edge = np.partition(keys, place)[:, place, None]
    beaten = keys < edge if largest else keys > edge  # NaN is never beaten.
    rows, columns = np.divmod(np.flatnonzero(~beaten), keys.shape[1])
    order = np.lexsort((direction * columns, keys[rows, columns], direction * rows))[::direction]
    starts = rows.searchsorted(np.arange(len(keys)))
    return columns[order[starts[:, None] + np.arange(k)]]


@computed(quantized=keeping_order)
def unique(x: Any) -> Array:
    """Return the distinct elements in order."""
    return np.unique(x)


@computed(operands=2, promotes=False)
def searchsorted(ordered: Any, values: Any, *, side: Any = "left") -> Array:
    if hasattr(ordered, "dtype") and hasattr(values, "dtype"):
        if ordered.dtype != values.dtype:
            promote_types(ordered.dtype, values.dtype)  # This refuses uint64 with a signed integer.
    elif type(values) is int and ordered.dtype.kind in "iu":
        # NumPy would make the number an int64, and compare that with uint64 in floats.
        limits = np.iinfo(ordered.dtype)
        if not limits.min <= values <= limits.max:
            return np.asarray(len(ordered) * (values > 0))
        values = ordered.dtype.type(values)
    return np.searchsorted(ordered, values, side)
