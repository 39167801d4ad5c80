"""Clamping and activation functions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from octavo.dtypes import dtype as types
from octavo.dtypes.elements import Array, integer_limits
from octavo.dtypes.promotion import promoted
from octavo.dtypes.quantization import checked_axis
from octavo.errors import InvalidValueError
from octavo.ops.core.operands import check_choice
from octavo.tensors.core.codec import clamp_integers
from octavo.tensors.core.conversion import as_tensor
from octavo.tensors.core.programs import (
    one_operator,
    run,
)
from octavo.tensors.core.tensor import Tensor, elements_of, method, stored, wrap
from octavo.tensors.ops.array_functions import computed, in_common_dtype
from octavo.tensors.ops.dispatch import Function, on_real_values, operation
from octavo.tensors.ops.nn.layers import Kind, Layer, layer

__all__ = [
    "clamp",
    "clip",
    "erf",
    "gelu",
    "hardswish",
    "leaky_relu",
    "log_softmax",
    "relu",
    "sigmoid",
    "softmax",
]

_NOT_NEGATIVE = (np.array(0, np.float32), np.array(np.inf, np.float32))
# NumPy clips integers to two bounds ten times as quickly as to one, but takes longer to start.
_TWO_BOUNDS_SIZE = 4096


def _clamp_quantized(x: Any, min: Any = None, max: Any = None) -> Tensor:
    low, high = (b.item() if type(b) is Tensor and not b.ndim else b for b in (min, max))
    if not _has_zero(x) or Tensor in (type(low), type(high)):
        return on_real_values(_clamp, x, min, max)
    if low != low or high != high:
        raise InvalidValueError("a quantized tensor cannot be clamped to NaN")
    with np.errstate(over="ignore"):
        bounds = (
            np.array(-math.inf if low is None else low, np.float32),
            np.array(math.inf if high is None else high, np.float32),
        )
    return _between(x, bounds)


def _has_zero(x: Any) -> bool:
    """Whether a tensor is quantized, with an integer that stands for exactly zero."""
    parameters = x._quantization if type(x) is Tensor else None
    return parameters is not None and not parameters.has_float_zero_points


def _relu_quantized(plain: Function, x: Tensor) -> Tensor:
    return _between(x, _NOT_NEGATIVE) if _has_zero(x) else on_real_values(plain, x)


def _between(x: Tensor, bounds: tuple[Array, Array]) -> Tensor:
    integers = clamp_integers(elements_of(x), x._quantization, x._dtype, bounds)
    return stored(integers, x._dtype, x._quantization)


def _clip(x: Array, low: Any, high: Any) -> Array:
    if x.size >= _TWO_BOUNDS_SIZE and x.dtype.kind in "iu":
        if low is None and type(high) is int:
            low = x.dtype.type(integer_limits(x.dtype)[0])
        elif high is None and type(low) is int:
            high = x.dtype.type(integer_limits(x.dtype)[1])
    return x.clip(low, high)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Tensor:
    if (x := as_tensor(x))._dtype.is_native and Tensor not in (type(min), type(max)):
        return wrap(_clip(x._data, min, max))
    if x._dtype.bits < 8:  # NumPy does this for its own types.
        min = None if type(min) is int and min < x._dtype.min else min
        max = None if type(max) is int and max > x._dtype.max else max
    return in_common_dtype(_clip, 3, x, min, max)


@operation("Clip", _clamp_quantized, operands=3)
def clamp(x: Any, min: Any = None, max: Any = None) -> Tensor:
    """Limit to a range. A quantized tensor's bounds round to its nearest steps."""
    return _clamp(x, min, max)


@computed("Relu", _relu_quantized)
def relu(x: Array) -> Array:
    if x.size >= _TWO_BOUNDS_SIZE and x.dtype.kind == "i":
        return _clip(x, 0, None)
    return np.maximum(x, False)  # Of all zeros, only this one leaves every dtype as it is.


def _on_floats(name: str, x: Array, **attributes: Any) -> Array:
    x = x.astype(promoted(types.as_dtype(x.dtype), types.float16).working, copy=False)
    return run(one_operator, x, name=name, **attributes) if x.size else x.copy()


def _function(operator: str, **attributes: Any) -> Layer:
    return Layer(one_operator, (("name", operator), *attributes.items()), kind=Kind.ELEMENTWISE)


@layer("Sigmoid")
def sigmoid(x: Tensor) -> Layer:
    """Return `1 / (1 + exp(-x))`."""
    return _function("Sigmoid")


@layer("Erf")
def erf(x: Tensor) -> Layer:
    """Return the error function."""
    return _function("Erf")


@layer("Gelu")
def gelu(x: Tensor, approximate: str = "none") -> Layer:
    """Return `x * (1 + erf(x / sqrt(2))) / 2`, or its approximation with "tanh"."""
    check_choice("approximate", approximate, ("none", "tanh"))
    return _function("Gelu", approximate=approximate)


@layer("LeakyRelu")
def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Layer:
    """Multiply the negative elements by a slope."""
    return _function("LeakyRelu", alpha=float(negative_slope))


@layer("HardSwish")
def hardswish(x: Tensor) -> Layer:
    """Return `x * clamp(x / 6 + 0.5, 0, 1)`."""
    return _function("HardSwish")


@computed("Softmax")
def softmax(x: Array, axis: int = -1) -> Array:
    return _on_floats("Softmax", x, axis=checked_axis(axis, x.ndim))


@computed("LogSoftmax")
def log_softmax(x: Array, axis: int = -1) -> Array:
    return _on_floats("LogSoftmax", x, axis=checked_axis(axis, x.ndim))


clip = method("clip")(clamp)
