"""Two-dimensional transposed convolution."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.dtypes.quantization import checked_integer
from octavo.errors import InvalidValueError
from octavo.ops.core.table import lookup
from octavo.tensors.core.conversion import as_tensor
from octavo.tensors.core.programs import Attributes
from octavo.tensors.core.tensor import Tensor, wrap
from octavo.tensors.ops.dispatch import Output, operation
from octavo.tensors.ops.gemm.convolution import (
    centered_integers,
    common_attributes,
    in_one_dtype,
    is_deep,
    run_convolution,
    scaled_images,
)
from octavo.tensors.ops.gemm.matmul import checked_bias, float_bias
from octavo.tensors.ops.nn.images import pair, require_images

__all__ = ["conv_transpose2d"]


def _checked(
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: int,
    dilation: Any,
) -> tuple[Tensor, Tensor, Tensor | None, Attributes]:
    x, weight, groups = as_tensor(x), as_tensor(weight), checked_integer(groups, "groups", 1)
    require_images(x._data.shape)
    require_images(shape := weight._data.shape, "the weight")
    if shape[0] != x._data.shape[1] or shape[0] % groups:
        raise InvalidValueError(
            f"a weight of shape {list(shape)} in {groups} groups does not suit {list(x.shape)}; "
            "it must be [C, outputs / groups, height, width]"
        )
    window = (
        *common_attributes(stride, dilation, groups),
        ("pads", pair(padding, "padding", 0) * 2),
        ("output_padding", pair(output_padding, "output_padding", 0)),
    )
    return x, weight, checked_bias(bias, shape[1] * groups), window


def _quantized(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    *,
    output: Output | None,
) -> Tensor:
    x, weight, bias, window = _checked(
        x, weight, bias, stride, padding, output_padding, groups, dilation
    )
    channels, outputs, *kernel = weight._data.shape
    if is_deep(x, weight, channels // groups * math.prod(kernel), 1):
        total = _spread(window, centered_integers(x), centered_integers(weight), None)
        scales = np.tile(np.broadcast_to(weight._quantization.scales, outputs), groups)
        return scaled_images(total, x, scales, float_bias(bias), output)
    return run_convolution("ConvTranspose", window, x, weight, float_bias(bias), output)


@operation("ConvTranspose", _quantized, operands=3, fuses_output=True)
def conv_transpose2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    """Spread `[N, C, H, W]` images by `[C, outputs / groups, height, width]` weights."""
    x, weight, bias, window = _checked(
        x, weight, bias, stride, padding, output_padding, groups, dilation
    )
    return in_one_dtype(partial(_spread, window), x, weight, bias)


def _spread(window: Attributes, x: Array, weight: Array, bias: Array | None) -> Array:
    if x.dtype == np.float32 and x.size and weight.size:
        return run_convolution("ConvTranspose", window, wrap(x), wrap(weight), bias, None)._data
    return _by_definition(x, weight, bias, **dict(window))


def _by_definition(
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    strides: Any,
    dilations: Any,
    group: int,
    pads: Any,
    output_padding: Any,
) -> Array:
    """Convolve the input, with zeros between its pixels, by the flipped weights. This is exact for
    integers of any width."""
    lengths = [(n - 1) * stride + 1 for n, stride in zip(x.shape[2:], strides, strict=True)]
    spread = np.zeros((*x.shape[:2], *lengths), x.dtype)
    spread[..., :: strides[0], :: strides[1]] = x
    channels, outputs, *kernel = weight.shape
    filters = weight.reshape(group, channels // group, outputs, *kernel).swapaxes(1, 2)
    filters = filters.reshape(group * outputs, channels // group, *kernel)[..., ::-1, ::-1]
    reach = [(n - 1) * dilation for n, dilation in zip(kernel, dilations, strict=True)]
    margins = (*reach, *np.add(reach, output_padding).tolist())
    y = lookup("Conv").function(
        spread, filters, bias, dilations=dilations, group=group, pads=margins
    )
    if min(y.shape[2] - 2 * pads[0], y.shape[3] - 2 * pads[1]) < 1:
        raise InvalidValueError(f"padding {list(pads[:2])} leaves nothing of {list(y.shape[2:])}")
    return y[..., pads[0] : y.shape[2] - pads[0], pads[1] : y.shape[3] - pads[1]]
