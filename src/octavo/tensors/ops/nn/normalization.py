"""Batch and layer normalization, for inference."""

from __future__ import annotations

from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.dtypes.quantization import Shape
from octavo.errors import InvalidValueError
from octavo.graph.nodes import Value, constant, untyped
from octavo.tensors.core.conversion import as_tensor
from octavo.tensors.core.tensor import Tensor, values_of
from octavo.tensors.ops.nn.layers import Layer, layer

__all__ = ["batch_norm", "layer_norm"]


def _parameter(given: Any, name: str, shape: Shape, default: float | None = None) -> Array:
    if given is None and default is not None:
        return np.full(shape, default, np.float32)
    values = (
        given
        if type(given) is np.ndarray and given.dtype.kind == "f"
        else values_of(as_tensor(given))
    )
    if values.shape != shape:
        raise InvalidValueError(f"{name} has shape {list(values.shape)}, but must be {list(shape)}")
    return values if values.dtype.kind == "f" else values.astype(np.float64)


def _batch_norm(
    x: Value, mean: Value, variance: Value, weight: Value, bias: Value, *, eps: float, rank: int
) -> Value:
    """Each channel's statistics fold into one factor and one offset."""
    spread = untyped("Sqrt", untyped("Add", variance, constant(np.array(eps, variance.dtype))))
    factor = untyped("Div", weight, spread)
    offset = untyped("Sub", bias, untyped("Mul", mean, factor))
    shape = constant(np.array([-1, *[1] * (rank - 2)]))
    factor, offset = (untyped("Reshape", vector, shape) for vector in (factor, offset))
    return untyped("Add", untyped("Mul", x, factor), offset)


@layer("BatchNormalization")
def batch_norm(
    x: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
) -> Layer:
    """Return `(x - running_mean) / sqrt(running_var + eps) * weight + bias` along axis 1."""
    if len(shape := x._data.shape) < 2:
        raise InvalidValueError(f"the input must be [N, C, ...], but it is {list(shape)}")
    parameters = (
        _parameter(running_mean, "running_mean", shape[1:2]),
        _parameter(running_var, "running_var", shape[1:2]),
        _parameter(weight, "weight", shape[1:2], 1),
        _parameter(bias, "bias", shape[1:2], 0),
    )
    return Layer(_batch_norm, (("eps", float(eps)), ("rank", len(shape))), parameters, (1,))


def _layer_norm(x: Value, weight: Value, bias: Value, *, eps: float) -> Value:
    return untyped("LayerNormalization", x, weight, bias, axis=-weight.ndim, epsilon=eps)


@layer("LayerNormalization")
def layer_norm(
    x: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Layer:
    """Standardize over the last axes, which have `normalized_shape`, and then scale and shift."""
    shape = (
        tuple(normalized_shape) if hasattr(normalized_shape, "__iter__") else (normalized_shape,)
    )
    if not shape or x._data.shape[-len(shape) :] != shape:
        raise InvalidValueError(f"an input of shape {list(x.shape)} does not end in {list(shape)}")
    parameters = _parameter(weight, "weight", shape, 1), _parameter(bias, "bias", shape, 0)
    last = tuple(range(x._data.ndim - len(shape), x._data.ndim))
    return Layer(_layer_norm, (("eps", float(eps)),), parameters, last)
