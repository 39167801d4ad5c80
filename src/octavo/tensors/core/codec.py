"""Quantize, dequantize and clamp arrays of any scheme, each in one pass of a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from octavo.dtypes.dtype import DTYPES, DType
from octavo.dtypes.elements import Array, Element, to_onnx
from octavo.dtypes.propagation import transposed
from octavo.dtypes.quantization import Quantization, Shape
from octavo.graph.nodes import Value, constant, untyped
from octavo.tensors.core.programs import (
    Build,
    Fixed,
    Plan,
    cached_plans,
    inverse,
    memory_order,
    plan,
)

FLOAT32 = np.dtype(np.float32)
_NUMBER = (FLOAT32, ())


def as_float32(x: Value) -> Value:
    return untyped("Cast", x, to=to_onnx(FLOAT32))


def quantizing(
    x: Value, scale: Value, zero_point: Value, *, dtype: str, axis: int = 1, block_size: int = 0
) -> Value:
    """Build integers of the working type of the dtype with this name."""
    x, target = as_float32(x), DTYPES[dtype]
    if zero_point.dtype == FLOAT32:
        scale, shift = (_for_each_element(p, x, axis, block_size) for p in (scale, zero_point))
        x = untyped("Add", untyped("Div", x, scale), shift)
        scale, zero_point = constant(np.float32(1)), constant(np.zeros((), target.working))
    integers = untyped("QuantizeLinear", x, scale, zero_point, axis=axis, block_size=block_size)
    if target.bits >= 8:
        return integers
    limits = (constant(np.array(end, target.working)) for end in (target.min, target.max))
    return untyped("Clip", integers, *limits)


def dequantizing(
    x: Value, scale: Value, zero_point: Value, *, axis: int = 1, block_size: int = 0, **_: str
) -> Value:
    if zero_point.dtype != FLOAT32:
        return untyped("DequantizeLinear", x, scale, zero_point, axis=axis, block_size=block_size)
    scale, shift = (_for_each_element(p, x, axis, block_size) for p in (scale, zero_point))
    return untyped("Mul", untyped("Sub", as_float32(x), shift), scale)


def _for_each_element(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """Spread a float parameter over a tensor, as the scale of a tensor of ones."""
    if not parameter.ndim:
        return parameter
    ones = untyped("Expand", constant(np.int8(1)), untyped("Shape", x))
    return untyped("DequantizeLinear", ones, parameter, axis=axis, block_size=block_size)


def _clamping(x: Value, scale: Value, zero_point: Value, *bounds: Value, **layout: Any) -> Value:
    """Quantizing keeps order, so the nearest integers to the bounds bound the integers."""
    low, high = (
        quantizing(untyped("Expand", bound, untyped("Shape", x)), scale, zero_point, **layout)
        for bound in bounds
    )
    return untyped("Min", untyped("Max", x, low), high)


def _converter(build: Build, result_type: Element | None) -> Callable[..., Array]:
    def convert(
        x: Array, parameters: Quantization, dtype: DType, numbers: tuple[Array, ...] = ()
    ) -> Array:
        """`numbers` are further inputs of the graph: float32 arrays with no axes."""
        flags = x.flags
        if not (flags.c_contiguous and flags.aligned):
            # Keep the order of the axes in memory, as NumPy does, so that nothing is transposed.
            order = memory_order(x)
            ordered = np.require(x.transpose(order), requirements=["C", "A"])
            result = convert(ordered, transposed(parameters, order), dtype, numbers)
            return result.transpose(inverse(order))
        result = np.empty(x.shape, dtype.working if result_type is None else result_type)
        if not (size := x.size):
            return result
        scales, zero_points = parameters.scales, parameters.zero_points
        types = (x.dtype, zero_points.dtype, dtype.name, len(numbers))
        if parameters.axis is None:
            _per_tensor_plan(build, size, *types).launch([x, scales, zero_points, *numbers, result])
        else:
            layout = (x.shape, parameters.axis, parameters.block_size)
            _per_axis_plan(build, *layout, *types).run([x, scales, zero_points, *numbers], [result])
        return result

    return convert


encode, decode = _converter(quantizing, None), _converter(dequantizing, FLOAT32)
clamp_integers = _converter(_clamping, None)


@cached_plans
def _per_tensor_plan(
    build: Build, size: int, source: Element, zero_point: Element, dtype: str, numbers: int
) -> Plan:
    types = ((source, (size,)), _NUMBER, (zero_point, ()), *[_NUMBER] * numbers)
    return plan(build, (("dtype", dtype),), types)


@cached_plans
def _per_axis_plan(
    build: Build,
    shape: Shape,
    axis: int,
    block: int,
    source: Element,
    zero_point: Element,
    dtype: str,
    numbers: int,
) -> Plan:
    """Any rank is three axes: those before the parameters' axis, that one, and those after it."""
    outer, length, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    fixed: Fixed = ()
    if block and length % block == 0:
        blocks = outer * length // block
        if inner == 1:  # Each block is a channel, whose graph has no reshapes to keep steps apart.
            outer, length, inner, block, fixed = 1, blocks, block, 0, ((2,),)
        else:
            outer, length, fixed = blocks, block, ((1,),)
    each = (outer, -(-length // block), inner) if block else (length,)
    types = ((source, (outer, length, inner)), (FLOAT32, each), (zero_point, each))
    attributes = (("dtype", dtype), ("block_size", block))
    return plan(build, attributes, (*types, *[_NUMBER] * numbers), fixed)
