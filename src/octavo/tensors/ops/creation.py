"""New plain tensors. Defaults are NumPy's: float64, or the type of the numbers given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from octavo.dtypes import dtype as types
from octavo.dtypes.elements import Array, Element
from octavo.errors import InvalidValueError, OutOfRangeError
from octavo.tensors.core.conversion import as_tensor, astype, from_values, plain_dtype
from octavo.tensors.core.numpy_errors import REFUSALS, refusal
from octavo.tensors.core.tensor import Tensor, elements_of, make, stored

__all__ = [
    *("arange", "empty", "empty_like", "eye", "full", "full_like"),
    *("ones", "ones_like", "zeros", "zeros_like"),
]


def _created(name: str, create: Callable[..., Array], dtype: Any, *arguments: Any) -> Tensor:
    dtype = plain_dtype(dtype)
    try:
        values = create(*arguments, dtype=dtype.working)
        return make(values, dtype) if dtype.is_native else from_values(values, dtype)
    except REFUSALS as error:
        raise refusal(name, error) from error


def empty(shape: Any, dtype: Any = types.float64) -> Tensor:
    # A byte of bool that is neither 0 nor 1 would confuse whatever reads it.
    return _created(
        "empty", np.zeros if plain_dtype(dtype) is types.bool else np.empty, dtype, shape
    )


def zeros(shape: Any, dtype: Any = types.float64) -> Tensor:
    return _created("zeros", np.zeros, dtype, shape)


def ones(shape: Any, dtype: Any = types.float64) -> Tensor:
    return _created("ones", np.ones, dtype, shape)


def eye(rows: int, columns: int | None = None, k: int = 0, dtype: Any = types.float64) -> Tensor:
    return _created("eye", np.eye, dtype, rows, columns, k)


def full(shape: Any, value: Any, dtype: Any = None) -> Tensor:
    filler = as_tensor(value, dtype)
    dtype = plain_dtype(filler._dtype)
    try:
        return stored(np.full(shape, elements_of(filler)), dtype)
    except REFUSALS as error:
        raise refusal("full", error) from error


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    """Count from `start` up to `stop`. Integers are exact to 64 bits, and must fit the dtype."""
    if stop is None:
        start, stop = 0, start
    if not type(start) is type(stop) is type(step) is int:
        start, stop, step = (
            x if type(x) is int else as_tensor(x).item() for x in (start, stop, step)
        )
    if step == 0:
        raise InvalidValueError("arange: step must not be zero")
    dtype = None if dtype is None else plain_dtype(dtype)
    if float in (type(start), type(stop), type(step)):
        counted = _created("arange", np.arange, types.float64, start, stop, step)
    else:
        count = max(0, -((start - stop) // step))
        low, high = sorted((start, start + (count - 1) * step)) if count else (0, 0)
        widest = types.int64 if high <= types.int64.max else types.uint64
        own = dtype if dtype and dtype.working.kind in "iu" else widest
        if low < own.min or high > own.max:
            raise OutOfRangeError(f"arange: {own.name} does not hold {low} to {high}")
        counted = _created("arange", _counted, own, start, step, count)
    return counted if dtype is None else astype(counted, dtype, copy=False)


def _counted(start: int, step: int, count: int, dtype: Element) -> Array:
    """NumPy works out a range's length in floats. Wrapping arithmetic on positions is exact."""
    bits, modulus = np.dtype(f"u{dtype.itemsize}"), 2 ** (8 * dtype.itemsize)
    values = np.arange(count, dtype=bits)
    if step != 1:
        values *= step % modulus
    if start:
        values += start % modulus
    return values.view(dtype)


def _like(create: Callable[..., Tensor], value: Any, x: Any, dtype: Any) -> Tensor:
    if (x := as_tensor(x))._quantization is not None and dtype is None:
        return x.copy().fill(value)
    return create(x.shape, x._dtype if dtype is None else dtype)


def full_like(x: Any, value: Any, dtype: Any = None) -> Tensor:
    """Without a `dtype`, a quantized tensor gives one with the same parameters."""
    return _like(lambda shape, dtype: full(shape, value, dtype), value, x, dtype)


def zeros_like(x: Any, dtype: Any = None) -> Tensor:
    return _like(zeros, 0, x, dtype)


def ones_like(x: Any, dtype: Any = None) -> Tensor:
    return _like(ones, 1, x, dtype)


def empty_like(x: Any, dtype: Any = None) -> Tensor:
    return _like(empty, 0, x, dtype)
