"""Arithmetic on two quantized tensors in one pass, as a residual connection needs."""

from __future__ import annotations

from typing import Any

from octavo.dtypes.dtype import DType
from octavo.graph.nodes import Value, untyped
from octavo.tensors.core.codec import dequantizing, quantizing
from octavo.tensors.core.programs import inverse, memory_order, run
from octavo.tensors.core.tensor import Tensor, elements_of, stored, wrap
from octavo.tensors.ops.dispatch import Function, Output, on_real_values


def _graph(*inputs: Value, operator: str, dtype: DType | None) -> Value:
    result = untyped(operator, dequantizing(*inputs[:3]), dequantizing(*inputs[3:6]))
    return quantizing(result, *inputs[6:], dtype=dtype) if dtype else result


def _has_one_scale(x: Any) -> bool:
    return type(x) is Tensor and x._quantization is not None and x._quantization.axis is None


def in_one_pass(operator: str, plain: Function, a: Any, b: Any, *, output: Output | None) -> Tensor:
    """The result is that of dequantizing, computing and quantizing one after the other."""
    if not (_has_one_scale(a) and _has_one_scale(b) and a.shape == b.shape and a.size):
        return on_real_values(plain, a, b)
    first, second = elements_of(a), elements_of(b)
    order = memory_order(first)
    first, second = first.transpose(order), second.transpose(order)
    arrays = [first.ravel(), a._quantization.scales, a._quantization.zero_points]
    arrays += second.ravel(), b._quantization.scales, b._quantization.zero_points
    if output:
        arrays += output.parameters.scales, output.parameters.zero_points
    flat = run(_graph, *arrays, operator=operator, dtype=output and output.dtype)
    result = flat.reshape(first.shape).transpose(inverse(order))
    return stored(result, output.dtype, output.parameters) if output else wrap(result)
