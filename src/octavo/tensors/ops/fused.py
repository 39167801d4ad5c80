"""Dequantize, compute and quantize in one compiled graph, with no float tensor in between."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from octavo.dtypes.dtype import DTYPES, float32
from octavo.dtypes.elements import Array, Element
from octavo.dtypes.quantization import Shape
from octavo.graph.nodes import Value, untyped
from octavo.tensors.core.codec import FLOAT32, dequantizing, quantizing
from octavo.tensors.core.programs import Plan, cached_plans, inverse, memory_order, plan
from octavo.tensors.core.tensor import Tensor, elements_of, make, stored
from octavo.tensors.ops.dispatch import Function, Output, on_real_values
from octavo.tensors.quantization.quantize import dequantize

CHANNELS_LAST = (0, 2, 3, 1)

# How an operand enters a graph: the order of its axes in memory, unless that is the usual one,
# and if it is quantized, its axis, its block size and whether its zero points are floats.
Form = tuple[Shape, tuple[int | None, int, bool] | None]
Layout = Callable[[Array], tuple[Array, Shape]]


def in_memory_order(array: Array) -> tuple[Array, Shape]:
    """Return an array with its axes as they lie in memory, and that order if it is unusual."""
    if array.flags.c_contiguous or (order := memory_order(array)) == tuple(range(array.ndim)):
        return array, ()
    return array.transpose(order), order


def graph_inputs(x: Tensor, layout: Layout = in_memory_order) -> tuple[Form, list[Array]]:
    """Return the arrays that stand for an operand: float32, or integers and their parameters."""
    if (parameters := x._quantization) is None:
        values, order = layout(x._data if x._dtype is float32 else dequantize(x)._data)
        return (order, None), [values]
    integers, order = layout(elements_of(x))
    scales, zero_points = parameters.scales, parameters.zero_points
    scheme = (parameters.axis, parameters.block_size, zero_points.dtype.kind == "f")
    return (order, scheme), [integers, scales, zero_points]


def in_usual_order(x: Value, order: Shape) -> Value:
    return untyped("Transpose", x, perm=inverse(order)) if order else x


def real_values(form: Form, inputs: Iterator[Value]) -> Value:
    """Build an operand's float32 values from the graph's next inputs."""
    order, scheme = form
    first = in_usual_order(next(inputs), order)
    if scheme is None:
        return first
    return dequantizing(
        first, next(inputs), next(inputs), axis=scheme[0] or 0, block_size=scheme[1]
    )


def output_inputs(output: Output | None) -> Sequence[Array]:
    return (output.parameters.scales, output.parameters.zero_points) if output else ()


def as_result(elements: Array, output: Output | None) -> Tensor:
    return stored(elements, output.dtype, output.parameters) if output else make(elements, float32)


def _binary_graph(*inputs: Value, operator: str, dtype: str | None) -> Value:
    result = untyped(operator, dequantizing(*inputs[:3]), dequantizing(*inputs[3:6]))
    return quantizing(result, *inputs[6:], dtype=dtype) if dtype else result


def has_one_scale(x: Any) -> bool:
    return type(x) is Tensor and x._quantization is not None and x._quantization.axis is None


def in_one_pass(operator: str, plain: Function, a: Any, b: Any, *, output: Output | None) -> Tensor:
    """Combine two quantized tensors, as a residual connection does."""
    if not (has_one_scale(a) and has_one_scale(b) and a.shape == b.shape and a.size):
        return on_real_values(plain, a, b)
    first, second = elements_of(a), elements_of(b)
    first, order = in_memory_order(first)
    x, y = a._quantization, b._quantization
    types = first.dtype, x.zero_points.dtype, second.dtype, y.zero_points.dtype
    dtype = output.dtype if output else float32
    result = np.empty(first.shape, dtype.working)
    second = second.transpose(order) if order else second
    arrays = [first, x.scales, x.zero_points, second, y.scales, y.zero_points]
    binary = _binary_plan(operator, first.size, types, dtype.name)
    binary.launch([*arrays, *output_inputs(output), result])
    return as_result(result.transpose(inverse(order)) if order else result, output)


@cached_plans
def _binary_plan(operator: str, size: int, types: tuple[Element, ...], dtype: str) -> Plan:
    """`types` are those of each operand's integers and zero point."""
    number, target = (FLOAT32, ()), DTYPES[dtype]
    a, a_zero_point, b, b_zero_point = types
    inputs = [(a, (size,)), number, (a_zero_point, ()), (b, (size,)), number, (b_zero_point, ())]
    inputs += [number, (target.working, ())] * target.is_quantized
    attributes = ("operator", operator), ("dtype", dtype if target.is_quantized else None)
    return plan(_binary_graph, attributes, tuple(inputs))
