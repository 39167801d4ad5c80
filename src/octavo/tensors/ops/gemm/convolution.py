"""Two-dimensional convolution.

A quantized one is spelled as in a QDQ model, so that the compiler finds the same integer kernels.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.dtypes.quantization import checked_integer
from octavo.errors import InvalidValueError
from octavo.graph.nodes import Value, untyped
from octavo.ops.core.table import lookup
from octavo.tensors.core.codec import quantizing
from octavo.tensors.core.conversion import as_tensor
from octavo.tensors.core.programs import Attributes, inverse, run
from octavo.tensors.core.tensor import Tensor, elements_of, wrap
from octavo.tensors.ops.array_functions import in_common_dtype
from octavo.tensors.ops.dispatch import Function, Output, operation
from octavo.tensors.ops.fused import (
    CHANNELS_LAST,
    Form,
    as_result,
    graph_inputs,
    output_inputs,
    real_values,
)
from octavo.tensors.ops.gemm.matmul import FLOAT_WORK, checked_bias, float_bias, in_floats
from octavo.tensors.ops.gemm.quantized import MAX_K, fits_integer_kernel, scaled_accumulators
from octavo.tensors.ops.nn.images import laid_out, pair, require_images
from octavo.tensors.quantization.packed_weights import Weights, weights_of

__all__ = ["conv2d"]

_AUTO_PADS = {"same": "SAME_UPPER", "valid": "VALID"}
_CHANNELS_FIRST = inverse(CHANNELS_LAST)

# What decides a graph: the operator and its attributes, the forms of the input and of weights that
# are not constant, whether there is a bias, and any dtype to quantize to.
_Recipe = tuple[str, Attributes, Form, Form | None, bool, str | None]


def _graph(*inputs: Value, recipe: _Recipe, weights: Weights | None = None) -> Value:
    (operator, window, x_form, w_form, has_bias, dtype), given = recipe, iter(inputs)
    x = real_values(x_form, given)
    w = weights.real() if weights else real_values(w_form or ((), None), given)
    y = untyped(operator, x, w, next(given) if has_bias else None, **dict(window))
    y = quantizing(y, *given, dtype=dtype) if dtype else y
    # The kernel writes channels last, which is also how the next convolution reads.
    return untyped("Transpose", y, perm=CHANNELS_LAST)


def run_convolution(
    operator: str,
    window: Attributes,
    x: Tensor,
    w: Tensor,
    bias: Array | None,
    output: Output | None,
) -> Tensor:
    weights, w_form = weights_of(w), None
    x_form, arrays = graph_inputs(x, laid_out)
    if weights is None:
        w_form, w_arrays = graph_inputs(w)
        arrays += w_arrays
    if bias is not None:
        arrays.append(bias)
    arrays += output_inputs(output)
    recipe = (operator, window, x_form, w_form, bias is not None, output and output.dtype.name)
    channels = (3 if x_form[0] else 1,)
    if weights:
        y = weights.run(_graph, recipe, arrays, (channels,))
    else:
        parameters = ((), ()) if x_form[1] else ()
        y = run(_graph, *arrays, fixed=(channels, *parameters, (0, 1, 2, 3)), recipe=recipe)
    made = as_result(y, output)
    made._data = made._data.transpose(_CHANNELS_FIRST)
    return made


def is_deep(x: Tensor, w: Tensor, depth: int, channel_axis: int) -> bool:
    """Whether a convolution is one of integers, with too many products for int32."""
    if depth <= MAX_K or not (fits_integer_kernel(x) and fits_integer_kernel(w)):
        return False
    assert x._quantization and w._quantization
    return x._quantization.axis is None and w._quantization.axis in (None, channel_axis)


def centered_integers(x: Tensor) -> Array:
    """Return the integers less their zero points in float64, which sums their products exactly."""
    assert x._quantization
    trailing = x.ndim - 1 - (x._quantization.axis or 0)
    zero_points = x._quantization.zero_points.reshape(-1, *[1] * trailing)
    return np.subtract(elements_of(x), zero_points, dtype=np.float64)


def scaled_images(
    total: Array, x: Tensor, w_scales: Array, bias: Array | None, output: Output | None
) -> Tensor:
    assert x._quantization
    multiplier = (x._quantization.scales * w_scales).reshape(-1, 1, 1)
    bias = None if bias is None else bias[:, None, None]
    return as_result(scaled_accumulators(total, multiplier, bias, output), output)


def common_attributes(stride: Any, dilation: Any, groups: int) -> Attributes:
    """Check the arguments that a convolution and a transposed one share."""
    return (
        ("strides", pair(stride, "stride")),
        ("dilations", pair(dilation, "dilation")),
        ("group", checked_integer(groups, "groups", 1)),
    )


def _check_convolution(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> tuple[Tensor, Tensor, Tensor | None, Attributes]:
    x, weight = as_tensor(x), as_tensor(weight)
    require_images(x._data.shape)
    require_images(shape := weight._data.shape, "the weight")
    if isinstance(padding, str) and padding not in _AUTO_PADS:
        raise InvalidValueError(f'padding is "{padding}", but must be "same", "valid" or sizes')
    window = (
        *common_attributes(stride, dilation, groups),
        ("auto_pad", _AUTO_PADS[padding])
        if isinstance(padding, str)
        else ("pads", pair(padding, "padding", 0) * 2),
    )
    return x, weight, checked_bias(bias, shape[0]), window


def _quantized_conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    output: Output | None,
) -> Tensor:
    x, weight, bias, window = _check_convolution(x, weight, bias, stride, padding, dilation, groups)
    if is_deep(x, weight, math.prod(weight._data.shape[1:]), 0):
        total = _convolve(window, centered_integers(x), centered_integers(weight))
        return scaled_images(total, x, weight._quantization.scales, float_bias(bias), output)
    return run_convolution("Conv", window, x, weight, float_bias(bias), output)


@operation("Conv", _quantized_conv2d, operands=3, fuses_output=True)
def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve `[N, C, H, W]` images with `[outputs, C / groups, height, width]` weights."""
    x, weight, bias, window = _check_convolution(x, weight, bias, stride, padding, dilation, groups)
    return in_one_dtype(partial(_plain_conv2d, window), x, weight, bias)


def in_one_dtype(convolve: Function, *operands: Tensor | None) -> Tensor:
    """Apply a function of arrays to the operands, each converted to the dtype of the result."""

    def converted(*arrays: Array | None) -> Array:
        dtype = np.result_type(*(array for array in arrays if array is not None))
        return convolve(*(None if x is None else x.astype(dtype, copy=False) for x in arrays))

    return in_common_dtype(converted, len(operands), *operands)


def _plain_conv2d(window: Attributes, x: Array, weight: Array, bias: Array | None) -> Array:
    if x.dtype.kind == "f" or x.size * len(weight) < FLOAT_WORK or not weight.size:
        return _convolve(window, x, weight, bias)
    sums = in_floats(partial(_convolve, window), x, weight, weight[0].size)
    return sums if bias is None else sums + bias[:, None, None]


def _convolve(window: Attributes, x: Array, weight: Array, bias: Array | None = None) -> Array:
    if x.dtype != np.float32 or not (x.size and weight.size):
        return lookup("Conv").function(x, weight, bias, **dict(window))  # Exact for integers too.
    return run_convolution("Conv", window, wrap(x), wrap(weight), bias, None)._data
