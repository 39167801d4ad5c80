"""Two-dimensional convolution."""

from __future__ import annotations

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
from octavo.tensors.ops.array_functions import in_common_dtype
from octavo.tensors.ops.dispatch import Output, operation
from octavo.tensors.ops.gemm.graphs import convolved, run_product
from octavo.tensors.ops.gemm.matmul import FLOAT_WORK, checked_bias, in_floats
from octavo.tensors.ops.nn.images import pair, require_images
from octavo.tensors.quantization.packed_weights import weights_of

__all__ = ["conv2d"]

_AUTO_PADS = {"same": "SAME_UPPER", "valid": "VALID"}


def _check_convolution(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> tuple[Tensor, Tensor, Tensor | None, Attributes]:
    x, weight = as_tensor(x), as_tensor(weight)
    require_images(x._data.shape)
    require_images(shape := weight._data.shape, "the weight")
    if isinstance(padding, str) and padding not in _AUTO_PADS:
        raise InvalidValueError(f'padding is "{padding}", but must be "same", "valid" or sizes')
    window = (
        ("strides", pair(stride, "stride")),
        ("dilations", pair(dilation, "dilation")),
        ("group", checked_integer(groups, "groups", 1)),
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
    return run_product(convolved, window, x, weights_of(weight) or weight, bias, output)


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
    return in_common_dtype(partial(_in_own_dtype, window), 3, x, weight, bias)


def _in_own_dtype(window: Attributes, x: Array, weight: Array, bias: Array | None) -> Array:
    dtype = np.result_type(*(array for array in (x, weight, bias) if array is not None))
    x, weight = x.astype(dtype, copy=False), weight.astype(dtype, copy=False)
    if dtype.kind == "f" or x.size * len(weight) < FLOAT_WORK or not weight.size:
        return _convolve(window, x, weight, None if bias is None else bias.astype(dtype))
    sums = in_floats(partial(_convolve, window), x, weight, weight[0].size)
    return sums if bias is None else sums + bias[:, None, None]


def _convolve(window: Attributes, x: Array, weight: Array, bias: Array | None = None) -> Array:
    if x.dtype != np.float32 or not (x.size and weight.size):
        return lookup("Conv").function(x, weight, bias, **dict(window))  # Exact for integers too.
    operands = wrap(x), wrap(weight), None if bias is None else wrap(bias)
    return run_product(convolved, window, *operands, None)._data
