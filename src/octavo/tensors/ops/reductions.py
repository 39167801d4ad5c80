"""Reductions, running totals and counts. As in NumPy, sums and products of integers widen."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.tensors.core.tensor import Tensor, values_of, wrap
from octavo.tensors.ops.arithmetic import maximum, minimum
from octavo.tensors.ops.array_functions import by_order, computed, keeping_order
from octavo.tensors.ops.dispatch import OPERATIONS, Function, dispatch, published, uniform

__all__ = [
    *("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all"),
    *("count_nonzero", "cumsum", "cumprod", "nonzero", "bincount"),
]

Axes = int | tuple[int, ...] | None


@computed()
def sum(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return x.sum(axis, keepdims=keepdims)


@computed()
def prod(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return x.prod(axis, keepdims=keepdims)


@computed()
def mean(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return x.mean(axis, keepdims=keepdims)


@computed()
def var(x: Any, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    return x.var(axis, ddof=ddof, keepdims=keepdims)


@computed()
def std(x: Any, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    return x.std(axis, ddof=ddof, keepdims=keepdims)


def _is_tensor(argument: Any) -> bool:
    return hasattr(argument, "shape") and not isinstance(argument, np.generic)


def _or_elementwise(elementwise: Function) -> Callable[[Function], Function]:
    """A tensor in the place of the axis is a second operand, as in PyTorch."""

    def extend(reduction: Function) -> Function:
        def call(x: Any, *arguments: Any, **options: Any) -> Any:
            if len(arguments) == 1 and _is_tensor(arguments[0]):
                return dispatch(OPERATIONS[elementwise.__name__], (x, *arguments), options)
            return reduction(x, *arguments, **options)

        return published(reduction, call)

    return extend


@_or_elementwise(minimum)
@computed(quantized=keeping_order)
def min(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Return the smallest element along an axis. `min(a, b)` of two tensors is `minimum`."""
    return x.min(axis, keepdims=keepdims)


@_or_elementwise(maximum)
@computed(quantized=keeping_order)
def max(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Return the largest element along an axis. `max(a, b)` of two tensors is `maximum`."""
    return x.max(axis, keepdims=keepdims)


@computed(quantized=by_order, promotes=False)
def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return x.argmin(axis, keepdims=keepdims)


@computed(quantized=by_order, promotes=False)
def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return x.argmax(axis, keepdims=keepdims)


@computed(promotes=False)
def any(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return x.any(axis, keepdims=keepdims)


@computed(promotes=False)
def all(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return x.all(axis, keepdims=keepdims)


@computed(promotes=False)
def count_nonzero(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return np.count_nonzero(x, axis, keepdims=keepdims)


@computed()
def cumsum(x: Any, axis: int | None = None) -> Array:
    return x.cumsum(axis)


@computed()
def cumprod(x: Any, axis: int | None = None) -> Array:
    return x.cumprod(axis)


@uniform()
def nonzero(x: Tensor) -> tuple[Tensor, ...]:
    """Return the coordinates of the elements that are not zero, as one vector for each axis."""
    return tuple(map(wrap, values_of(x).nonzero()))


@computed(promotes=False)
def bincount(x: Any, *, minlength: int = 0) -> Array:
    return np.bincount(x.view(np.int64) if x.dtype == np.uint64 else x, minlength=minlength)
