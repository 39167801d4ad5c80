"""Quantize, dequantize and clamp arrays of any scheme, each in one pass of a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from octavo.dtypes.dtype import DType
from octavo.dtypes.elements import Array, Element, to_onnx
from octavo.dtypes.propagation import transposed
from octavo.dtypes.quantization import Quantization, Shape
from octavo.graph.nodes import Value, constant, untyped
from octavo.tensors.core.programs import Build, Fixed, cached_plans, inverse, memory_order, plan

FLOAT32 = np.dtype(np.float32)
_NUMBER = (FLOAT32, ())


def as_float32(x: Value) -> Value:
    return untyped("Cast", x, to=to_onnx(FLOAT32))


def quantizing(
    x: Value, scale: Value, zero_point: Value, *, dtype: DType, axis: int = 1, block_size: int = 0
) -> Value:
    """Build integers of the dtype's working type."""
    x = as_float32(x)
    integers = untyped("QuantizeLinear", x, scale, zero_point, axis=axis, block_size=block_size)
    if dtype.bits >= 8:
        return integers
    limits = (constant(np.array(end, dtype.working)) for end in (dtype.min, dtype.max))
    return untyped("Clip", integers, *limits)


def dequantizing(
    x: Value, scale: Value, zero_point: Value, *, axis: int = 1, block_size: int = 0, **_: DType
) -> Value:
    return untyped("DequantizeLinear", x, scale, zero_point, axis=axis, block_size=block_size)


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
        if parameters.axis is None:
            executor, binding = _per_tensor_plan(build, x.dtype, size, dtype, len(numbers))
            executor.launch(binding, [x, scales, zero_points, *numbers, result])
        else:
            layout = (x.shape, parameters.axis, parameters.block_size)
            executor, binding = _per_axis_plan(build, x.dtype, *layout, dtype, len(numbers))
            executor.run(binding, [x, scales, zero_points, *numbers], [result])
        return result

    return convert


encode, decode = _converter(quantizing, None), _converter(dequantizing, FLOAT32)
clamp_integers = _converter(_clamping, None)


@cached_plans
def _per_tensor_plan(build: Build, source: Element, size: int, dtype: DType, numbers: int) -> Any:
    types = ((source, (size,)), _NUMBER, (dtype.working, ()), *[_NUMBER] * numbers)
    return plan(build, (("dtype", dtype),), types)


@cached_plans
def _per_axis_plan(
    build: Build, source: Element, shape: Shape, axis: int, block: int, dtype: DType, numbers: int
) -> Any:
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
    types = ((source, (outer, length, inner)), (FLOAT32, each), (dtype.working, each))
    attributes = (("dtype", dtype), ("block_size", block))
    return plan(build, attributes, (*types, *[_NUMBER] * numbers), fixed)
