"""Make quantized tensors, and read their parameters."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray

from octavo.dtypes import dtype as types
from octavo.dtypes.dtype import DType
from octavo.dtypes.elements import Array
from octavo.dtypes.quantization import (
    QScheme,
    Quantization,
    checked,
    checked_axis,
    checked_integer,
    per_tensor,
    quantized_dtype,
    quantized_form,
)
from octavo.errors import InvalidTypeError, InvalidValueError
from octavo.tensors.core.codec import FLOAT32, decode, encode
from octavo.tensors.core.conversion import as_tensor, astype, tensor
from octavo.tensors.core.tensor import (
    Tensor,
    copied,
    elements_of,
    make,
    method,
    stored,
    values_of,
    wrap,
)
from octavo.tensors.quantization.observers import min_max_per_block, min_max_per_tensor

__all__ = [
    *("dequantize", "from_int_repr", "is_quantized", "quantize_per_block"),
    *("quantize_per_channel", "quantize_per_tensor", "quantize_per_tensor_dynamic"),
    *("per_block_affine", "per_channel_affine", "per_tensor_affine"),
    *("per_channel_affine_float_qparams", "int_repr", "q_scale", "q_zero_point", "quantize_linear"),
    *("q_per_channel_axis", "q_per_channel_scales", "q_per_channel_zero_points"),
]

per_tensor_affine, per_channel_affine, per_block_affine, per_channel_affine_float_qparams = QScheme

_NUMBERS = (float, int, np.floating, np.integer)


def quantize_per_tensor(x: Any, scale: Any, zero_point: Any, dtype: Any) -> Tensor:
    """Return `clamp(round_half_even(x / scale) + zero_point)`, dividing in float32."""
    values = x._data if type(x) is Tensor else x
    if type(values) is not ndarray or values.dtype is not FLOAT32:
        values = _real_values(x)
    if type(dtype) is not DType or not dtype.is_quantized:
        dtype = quantized_dtype(dtype)
    if type(scale) is float and type(zero_point) is int:
        parameters = per_tensor(scale, zero_point, dtype.name)
    else:
        parameters = scalar_parameters(scale, zero_point, dtype)
    return stored(encode(values, parameters, dtype), dtype, parameters)


@method()
def quantize_linear(x: Any, scale: Any, zero_point: Any, dtype: Any = types.quint8) -> Tensor:
    """The same as `quantize_per_tensor`."""
    return quantize_per_tensor(x, scale, zero_point, dtype)


def quantize_per_channel(x: Any, scales: Any, zero_points: Any, axis: int, dtype: Any) -> Tensor:
    """Quantize with a scale and a zero point for each position along an axis."""
    values, dtype = _real_values(x), quantized_dtype(dtype)
    parameters = _checked(scales, zero_points, dtype, values.shape, checked_integer(axis, "axis"))
    return stored(encode(values, parameters, dtype), dtype, parameters)


def quantize_per_block(
    x: Any,
    block_size: int,
    dtype: Any = types.qint4,
    axis: int = -1,
    *,
    scales: Any = None,
    zero_points: Any = None,
) -> Tensor:
    """Quantize with parameters for each run of `block_size` along an axis. The last may be short.

    Unless `scales` are given, each block gets the finest that covers it: with a zero point of 0
    for a signed dtype, and with the best zero point for an unsigned one.
    """
    values, dtype = _real_values(x), quantized_dtype(dtype)
    block_size = checked_integer(block_size, "block_size", min_value=1)
    axis = checked_axis(axis, values.ndim)
    if scales is not None:
        parameters = _checked(scales, zero_points, dtype, values.shape, axis, block_size)
    elif zero_points is None:
        parameters = min_max_per_block(values, dtype, axis, block_size)
    else:
        raise InvalidValueError("zero_points were given without scales; give both or neither")
    return stored(encode(values, parameters, dtype), dtype, parameters)


def quantize_per_tensor_dynamic(
    x: Any, dtype: Any = types.quint8, reduce_range: bool = False
) -> Tensor:
    """Quantize with parameters that cover the values and zero, as DynamicQuantizeLinear does.

    `reduce_range` leaves the top bit unused, as in PyTorch. No kernel here needs that.
    """
    values, dtype = _real_values(x), quantized_dtype(dtype)
    limits = (dtype.min // 2, dtype.max // 2) if reduce_range else (dtype.min, dtype.max)
    parameters = min_max_per_tensor(values, dtype, limits)
    integers = encode(values, parameters, dtype)
    if reduce_range:
        integers.clip(*limits, out=integers)
    return stored(integers, dtype, parameters)


def from_int_repr(
    integers: Any, scale: Any, zero_point: Any = None, axis: int | None = None, block_size: int = 0
) -> Tensor:
    """Copy integers into a quantized tensor of their width: per tensor, or along an `axis`."""
    source = tensor(integers)
    dtype = quantized_form(source._dtype)
    return make(
        source._data, dtype, _checked(scale, zero_point, dtype, source.shape, axis, block_size)
    )


@method()
def dequantize(x: Any) -> Tensor:
    """Return the real values as float32."""
    if type(x) is not Tensor:
        x = as_tensor(x)
    if x._quantization is None:
        return astype(x, types.float32, copy=False)
    return make(decode(elements_of(x), x._quantization, x._dtype), types.float32)


def is_quantized(x: Any) -> bool:
    return getattr(x, "is_quantized", False) is True


def scalar_parameters(scale: Any, zero_point: Any, dtype: DType) -> Quantization:
    if isinstance(scale, _NUMBERS) and isinstance(zero_point, _NUMBERS):
        return per_tensor(scale, zero_point, dtype.name)
    return _checked(scale, zero_point, dtype)


def _checked(scales: Any, zero_points: Any, *layout: Any) -> Quantization:
    """Parameters may be any tensors, such as PyTorch's trainable or bfloat16 ones."""
    return checked(_as_numbers(scales), _as_numbers(zero_points), *layout)


def _as_numbers(data: Any) -> Any:
    return values_of(as_tensor(data)) if hasattr(data, "dtype") else data


def _real_values(x: Any) -> Array:
    """Return float32 or float64 values, which the kernel rounds to float32."""
    if not (x := as_tensor(x))._dtype.is_floating_point:
        cure = "dequantize()" if x.is_quantized else "astype(octavo.float32)"
        raise InvalidTypeError(
            f"only floats can be quantized, but the input is {x._dtype.name}; call .{cure} first"
        )
    return x._data if x._dtype.bits >= 32 else x._data.astype(FLOAT32)


def _parameters(x: Any, accessor: str, scheme: QScheme | None = None) -> Quantization:
    if (x := as_tensor(x))._quantization is None:
        raise InvalidTypeError(
            f"{accessor}() needs a quantized tensor, but this one is plain {x._dtype.name}"
        )
    if scheme and not (own := x._quantization.scheme).startswith(scheme):
        cure = "q_scale" if own is per_tensor_affine else f"q_{own.partition('_affine')[0]}_scales"
        raise InvalidTypeError(
            f"{accessor}() needs a {scheme} tensor, but this one is {own}; "
            f"use {cure}() and its companions"
        )
    return x._quantization


def _zero_points(parameters: Quantization) -> Tensor:
    dtype = np.float32 if parameters.has_float_zero_points else np.int64
    return wrap(parameters.zero_points.astype(dtype))


@method()
def qscheme(x: Tensor) -> QScheme:
    return _parameters(x, "qscheme").scheme


@method()
def int_repr(x: Any) -> Tensor:
    """Return a copy of the integers. `x.view(x.dtype.storage)` reads them without one."""
    _parameters(x := as_tensor(x), "int_repr")
    return make(copied(x), x._dtype.storage)


@method()
def q_scale(x: Any) -> float:
    """Return the scale as it was given, before it was rounded to float32."""
    return _parameters(x, "q_scale", per_tensor_affine).given.item()


@method()
def q_zero_point(x: Any) -> int:
    return _parameters(x, "q_zero_point", per_tensor_affine).zero_points.item()


@method()
def q_per_channel_scales(x: Any) -> Tensor:
    return wrap(_parameters(x, "q_per_channel_scales", per_channel_affine).given.astype(np.float64))


@method()
def q_per_channel_zero_points(x: Any) -> Tensor:
    parameters = _parameters(x, "q_per_channel_zero_points", per_channel_affine)
    return _zero_points(parameters)


@method()
def q_per_channel_axis(x: Any) -> int:
    return _parameters(x, "q_per_channel_axis", per_channel_affine).axis or 0


@method()
def q_per_block_scales(x: Tensor) -> Tensor:
    return wrap(_parameters(x, "q_per_block_scales", per_block_affine).given.astype(np.float64))


@method()
def q_per_block_zero_points(x: Tensor) -> Tensor:
    parameters = _parameters(x, "q_per_block_zero_points", per_block_affine)
    return _zero_points(parameters)


@method()
def q_per_block_axis(x: Tensor) -> int:
    return _parameters(x, "q_per_block_axis", per_block_affine).axis or 0


@method()
def q_per_block_size(x: Tensor) -> int:
    return _parameters(x, "q_per_block_size", per_block_affine).block_size
