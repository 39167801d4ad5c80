"""Matrix products."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from octavo.dtypes.dtype import float32
from octavo.dtypes.elements import Array
from octavo.errors import InvalidValueError
from octavo.graph.nodes import Value, untyped
from octavo.tensors.core.conversion import as_tensor
from octavo.tensors.core.programs import run
from octavo.tensors.core.tensor import Tensor, make
from octavo.tensors.ops.arithmetic import UFUNCS, add, attach_operator
from octavo.tensors.ops.array_functions import computed
from octavo.tensors.ops.dispatch import Function, Output, operation
from octavo.tensors.ops.fused import as_result
from octavo.tensors.ops.gemm.quantized import is_table, linear_product, matrix_transpose
from octavo.tensors.quantization.quantize import dequantize

__all__ = ["linear", "matmul"]

# NumPy's integer product is a plain loop. From this many multiply-adds it pays to find out whether
# floats would be exact, and from this many to compile a kernel.
FLOAT_WORK, _KERNEL_WORK = 1 << 16, 1 << 24


def _integer_product(a: Value, b: Value) -> Value:
    return untyped("MatMulInteger", a, b)


def in_floats(multiply: Function, a: Array, b: Array, depth: int) -> Array:
    """Multiply integers as floats, for which there is quick code, if no sum of `depth` products
    could then be rounded."""
    largest = depth * math.prod(max(-int(x.min()), int(x.max())) for x in (a, b))
    if largest > 2**53:
        return multiply(a, b)
    real = np.float32 if largest <= 2**24 else np.float64
    sums = multiply(a.astype(real), b.astype(real)).astype(np.int64)
    return sums.astype(np.result_type(a, b), copy=False)


def _plain_product(a: Any, b: Any) -> Array:
    if not (type(a) is type(b) is np.ndarray and b.ndim > 1):
        return np.matmul(a, b)
    # Converting an operand costs as much as a few multiply-adds with each of its elements.
    work = a.size * b.shape[-1]
    if work < FLOAT_WORK or work < 4 * (a.size + b.shape[-2] * b.shape[-1]) or not b.size:
        return np.matmul(a, b)
    dtype = np.result_type(a, b)
    if dtype.char in "bB" and a.dtype == b.dtype and b.ndim == 2 and work >= _KERNEL_WORK:
        return run(_integer_product, a, b).astype(dtype)
    if dtype == np.float16:  # NumPy's own loop also sums in float32.
        return np.matmul(a, b, dtype=np.float32).astype(dtype)
    return np.matmul(a, b) if dtype.kind == "f" else in_floats(np.matmul, a, b, b.shape[-2])


def _quantized_matmul(_: Function, a: Any, b: Any, output: Output | None) -> Tensor:
    a, b = as_tensor(a), as_tensor(b)
    left, right = a._data.shape, b._data.shape
    if not (left and right and left[-1] == right[-2:][0]):
        raise InvalidValueError(f"shapes {list(left)} and {list(right)} cannot be multiplied")
    # The right side is often an activation, and packing it pays only if it comes again.
    if len(right) > 1:
        return _quantized_product(a, matrix_transpose(b), None, output, at_once=False)
    y = _quantized_product(a, b[None], None, output, at_once=False)
    return make(y._data[..., 0], y._dtype, y._quantization)


def _quantized_product(
    x: Tensor, w: Tensor, bias: Tensor | None, output: Output | None, *, at_once: bool
) -> Tensor:
    shape, offsets = w._data.shape, float_bias(bias)
    if x._data.ndim == 1:
        return as_result(
            linear_product(x[None], w, offsets, output, at_once=at_once)[..., 0, :], output
        )
    if len(shape) > 2 or not is_table(x, shape[0]):
        return as_result(linear_product(x, w, offsets, output, at_once=at_once), output)
    output = output if offsets is None else None  # The caller quantizes after the bias.
    y = np.ascontiguousarray(linear_product(w, x, None, output, at_once=False).T)
    return as_result(y if offsets is None else y + offsets, output)


def float_bias(bias: Tensor | None) -> Array | None:
    if bias is None:
        return None
    return bias._data if bias._dtype is float32 else dequantize(bias)._data


@computed("MatMul", _quantized_matmul, operands=2, engine=_plain_product, fuses_output=True)
def matmul(a: Any, b: Any) -> Array:
    """Multiply matrices, or stacks of them, as NumPy does."""
    return _plain_product(a, b)


def checked_bias(bias: Any, length: int) -> Tensor | None:
    if bias is not None and (bias := as_tensor(bias))._data.shape != (length,):
        raise InvalidValueError(f"the bias has shape {list(bias.shape)}, but must be [{length}]")
    return bias


def _check_linear(x: Any, weight: Any, bias: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    x, weight = as_tensor(x), as_tensor(weight)
    if len(shape := weight._data.shape) != 2 or x._data.shape[-1:] != shape[1:]:
        raise InvalidValueError(
            f"an input of shape {list(x.shape)} needs a weight of shape [outputs, inputs] "
            f"with as many inputs as its last axis, not {list(shape)}"
        )
    return x, weight, checked_bias(bias, shape[0])


def _quantized_linear(x: Any, weight: Any, bias: Any = None, *, output: Output | None) -> Tensor:
    x, weight, bias = _check_linear(x, weight, bias)
    return _quantized_product(x, weight, bias, output, at_once=True)


@operation("Gemm", _quantized_linear, operands=3, fuses_output=True)
def linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    """Return `x @ weight.T + bias`."""
    x, weight, bias = _check_linear(x, weight, bias)
    product = matmul(x, weight.T)
    return product if bias is None else add(product, bias)


UFUNCS[np.matmul] = matmul
attach_operator("matmul", matmul)
