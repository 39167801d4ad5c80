"""Operations on shapes. Each gives a view where NumPy does, and keeps a quantized tensor's
integers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from octavo.dtypes import dtype as types
from octavo.dtypes.elements import Array
from octavo.dtypes.promotion import promoted
from octavo.dtypes.propagation import joined, transposed
from octavo.dtypes.quantization import checked_axis, checked_integer
from octavo.errors import InvalidTypeError, InvalidValueError
from octavo.ops.core.operands import check_choice
from octavo.tensors.core.conversion import as_tensor, astype
from octavo.tensors.core.numpy_errors import REFUSALS, refusal
from octavo.tensors.core.programs import inverse, memory_order, one_operator, run
from octavo.tensors.core.tensor import Tensor, elements_of, make, method, quantized_view, stored
from octavo.tensors.ops.array_functions import computed
from octavo.tensors.ops.dispatch import OPERATIONS, declare, dispatch, uniform
from octavo.tensors.ops.indexing import elements_for
from octavo.tensors.ops.movement import moved, movement

__all__ = [
    *("reshape", "flatten", "squeeze", "expand_dims", "unsqueeze", "transpose", "permute"),
    *("swapaxes", "moveaxis", "broadcast_to", "flip", "diagonal", "roll", "tile", "repeat"),
    *("copy", "contiguous", "concat", "cat", "concatenate", "stack", "split", "pad"),
    *("tril", "triu"),
]

Axes = int | tuple[int, ...] | None

_TRANSPOSING_SIZE = 1 << 16


def _sizes(given: tuple[Any, ...]) -> Any:
    """Sizes may come one by one or as a sequence."""
    return given[0] if len(given) == 1 else given


@movement("Reshape")
def reshape(x: Array, *shape: Any) -> Array:
    return x.reshape(_sizes(shape))


@movement("Flatten")
def flatten(x: Array, start_axis: int = 0, end_axis: int = -1) -> Array:
    """Merge a range of axes, both ends included."""
    if (start_axis, end_axis) == (0, -1):
        return x.reshape(-1)
    first, last = checked_axis(start_axis, x.ndim), checked_axis(end_axis, x.ndim)
    if first > last:
        raise InvalidValueError(f"start_axis {start_axis} comes after end_axis {end_axis}")
    merged = math.prod(x.shape[first : last + 1])
    return x.reshape(*x.shape[:first], merged, *x.shape[last + 1 :])


@movement("Squeeze")
def squeeze(x: Array, axis: Axes = None) -> Array:
    return x.squeeze(axis)


@movement("Unsqueeze")
def expand_dims(x: Array, axis: int | tuple[int, ...]) -> Array:
    return np.expand_dims(x, axis)


def _permuted(x: Tensor, *axes: Any) -> Tensor:
    order = _sizes(axes) if axes else None
    order = range(x.ndim)[::-1] if order is None else np.atleast_1d(order).tolist()
    if len(order) != x.ndim:
        raise InvalidValueError(
            f"transpose takes the new order of all {x.ndim} axes, not {list(order)}; "
            "use swapaxes to exchange two"
        )
    order = [checked_axis(axis, x.ndim) for axis in order]
    data = x._data.transpose(order)
    if x._quantization is None:
        return make(data, x._dtype)
    return quantized_view(x, data, transposed(x._quantization, order))


@method("transpose", "permute")
def transpose(x: Any, *axes: Any, **options: Any) -> Tensor:
    """Put the axes in this order, or reverse them."""
    if type(x) is Tensor and x._dtype.is_native and not options:
        try:
            return make(x._data.transpose(*axes), x._dtype)
        except REFUSALS:
            pass  # The general way explains what is wrong.
    return dispatch(OPERATIONS["transpose"], (x, *axes), options)


declare(transpose, "Transpose", _permuted, _permuted)


@movement()
def swapaxes(x: Array, first: int, second: int) -> Array:
    return x.swapaxes(first, second)


@movement()
def moveaxis(x: Array, source: Any, destination: Any) -> Array:
    return np.moveaxis(x, source, destination)


@movement("Expand")
def broadcast_to(x: Array, *shape: Any) -> Array:
    """Return a read-only view."""
    return np.broadcast_to(x, _sizes(shape))


@movement()
def flip(x: Array, axis: Axes = None) -> Array:
    return np.flip(x, axis)


@movement()
def diagonal(x: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    return x.diagonal(offset, axis1, axis2)


@movement(selects=False)
def roll(x: Array, shift: Any, axis: Axes = None) -> Array:
    return np.roll(x, shift, axis)


@movement("Tile", selects=False)
def tile(x: Array, repeats: Any) -> Array:
    return np.tile(x, repeats)


@movement(selects=False)
def repeat(x: Array, repeats: Any, axis: int | None = None) -> Array:
    """Repeat each element, as NumPy does. `tile` repeats the whole."""
    return x.repeat(repeats, axis)


@uniform("Identity")
def copy(x: Tensor) -> Tensor:
    """Return a copy whose elements lie in memory in the usual order."""
    data = x._data
    # NumPy transposes one element at a time. Quantized tensors have loaded the compiler anyway.
    turns = x._quantization and x._dtype.bits >= 8 and data.size >= _TRANSPOSING_SIZE
    if turns and not data.flags.c_contiguous:
        order = memory_order(data)
        if (source := data.transpose(order)).flags.c_contiguous:
            data = run(one_operator, source, name="Transpose", perm=inverse(order))
            return make(data, x._dtype, x._quantization)
    return make(data.copy(), x._dtype, x._quantization)


@uniform()
def contiguous(x: Tensor) -> Tensor:
    return x if x.is_contiguous() else copy(x)


def _concatenated(first: Tensor, parts: Sequence[Tensor], axis: int) -> Tensor:
    dtype = reduce(promoted, [x._dtype for x in parts])
    if not dtype.is_quantized:
        arrays = [elements_of(astype(x, dtype, copy=False)) for x in parts]
        return stored(np.concatenate(arrays, axis), dtype)
    integers = np.concatenate([elements_of(x) for x in parts], axis)
    filled = [x for x in parts if x.size] or [first]
    quantizations: Any = [x._quantization for x in filled]
    parameters = joined(quantizations, [x.shape for x in filled], checked_axis(axis, first.ndim))
    if parameters is None:
        return _concatenated(first, [astype(x, types.float32) for x in parts], axis)
    return stored(integers, dtype, parameters)


def concat(tensors: Any, axis: int = 0, **options: Any) -> Tensor:
    """Join along an axis. Quantized tensors whose scales differ become channels along it."""
    parts = _parts(tensors)
    dtype = parts[0]._dtype
    if dtype.is_native and not options and [x._dtype for x in parts].count(dtype) == len(parts):
        try:
            return make(np.concatenate([x._data for x in parts], axis), dtype)
        except REFUSALS as error:
            raise refusal("concat", error) from error
    if axis is None:
        parts, axis = [flatten(x) for x in parts], 0
    if options.get("scale") is None and options.get("dtype") is not None:
        parts = [astype(x, options["dtype"], copy=False) for x in parts]
    return dispatch(OPERATIONS["concat"], (parts[0], parts, axis), options)


declare(concat, "Concat", _concatenated, _concatenated)


def stack(tensors: Any, axis: int = 0, **options: Any) -> Tensor:
    """Join along a new axis."""
    parts = _parts(tensors)
    axis = checked_axis(axis, parts[0]._data.ndim + 1)
    key = (*[slice(None)] * axis, None)
    return concat([x[key] for x in parts], axis, **options)


def _parts(tensors: Any) -> list[Tensor]:
    if not hasattr(tensors, "__iter__"):
        raise InvalidTypeError(f"give the tensors to join in a list, not {type(tensors).__name__}")
    if not (parts := [x if type(x) is Tensor else as_tensor(x) for x in tensors]):
        raise InvalidValueError("there are no tensors to join")
    return parts


@uniform("Split")
def split(x: Tensor, sections: Any, axis: int = 0) -> list[Tensor]:
    """Cut into this many equal views, or at these positions, as NumPy does."""
    axis = checked_axis(axis, x.ndim)
    length = x.shape[axis]
    if np.ndim(sections):
        edges = [0, *sections, length]
    elif length % checked_integer(sections, "sections", min_value=1):
        raise InvalidValueError(f"an axis of length {length} has no {sections} equal parts")
    else:
        edges = [part * length // sections for part in range(sections + 1)]
    return [x[(*[slice(None)] * axis, slice(*ends))] for ends in pairwise(edges)]


@uniform("Pad")
def pad(x: Tensor, pad_width: Any, mode: Any = "constant", value: Any = 0) -> Tensor:
    """Pad by NumPy's `pad_width`. A quantized tensor gets the integers nearest to `value`."""
    check_choice("mode", mode, ("constant", "edge", "reflect", "symmetric", "wrap"))
    if mode != "constant":
        return moved(x, lambda array: np.pad(array, pad_width, mode), selects=False)
    if x._quantization is None or x._quantization.axis is None:
        filler = elements_for(x, ..., value)
        return moved(
            x, lambda array: np.pad(array, pad_width, constant_values=filler), selects=False
        )
    if not x.size:
        return pad(x.dequantize(), pad_width, value=value)
    # Repeating the edges gives each new element a scale, and then the value replaces it.
    padded = moved(x, lambda array: np.pad(array, pad_width, "edge"), selects=False)
    for axis, (before, after) in enumerate(np.broadcast_to(pad_width, (x.ndim, 2)).tolist()):
        for border, width in ((slice(before), before), (slice(-after, None), after)):
            if width:
                padded[(*[slice(None)] * axis, border)] = value
    return padded


@computed()
def tril(x: Array, k: int = 0) -> Array:
    return np.tril(x, k)


@computed()
def triu(x: Array, k: int = 0) -> Array:
    return np.triu(x, k)


permute, unsqueeze = transpose, expand_dims
cat = concatenate = concat
method("unsqueeze")(expand_dims)
method("ravel")(flatten)
method("clone", "__copy__")(copy)
method("T")(property(transpose))  # type: ignore[type-var]
method("mT")(property(lambda x: swapaxes(x, -1, -2)))  # type: ignore[type-var]
