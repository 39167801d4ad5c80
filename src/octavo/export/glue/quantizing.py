"""Quantize and dequantize a tensor, with the programs of `export.conversions`."""

from __future__ import annotations

import numpy as np

from octavo.export.glue.handles import destroy_model, new_model
from octavo.export.glue.language import Function, Glue, Status
from octavo.export.glue.processor import required_target
from octavo.export.glue.records import PER_TENSOR, Program, Quantization, ScalarType, Tensor
from octavo.export.glue.running import execute
from octavo.export.glue.tensors import (
    Owner,
    check_tensor,
    dense_data,
    free_tensors,
    own_tensor,
    refuse_unknown_type,
    scalar_type,
)
from octavo.export.scalar_types import code_of
from octavo.jit.memory import Pointer
from octavo.jit.values import I64, Vec

_FLOAT32 = code_of("float32")


def quantize(
    b: Glue, tensor: Tensor, parameters: Quantization, dtype: Vec, result: Tensor, error: Vec
) -> Vec:
    _begin(b, tensor, result, error)
    b.refuse_if(
        tensor.dtype.differs(_FLOAT32),
        Status.WRONG_DTYPE,
        "only float32 can be quantized, but the tensor is %s",
        scalar_type(b, tensor.dtype).name,
    )
    refuse_unknown_type(b, dtype, "the result")
    integers = scalar_type(b, dtype)
    program = required_target(b).quantize[integers.storage]
    return _convert(b, program, tensor, parameters, integers, dtype, result, error)


def dequantize(
    b: Glue, tensor: Tensor, parameters: Quantization, result: Tensor, error: Vec
) -> Vec:
    _begin(b, tensor, result, error)
    integers = scalar_type(b, tensor.dtype)
    program = required_target(b).dequantize[integers.storage]
    return _convert(b, program, tensor, parameters, integers, _FLOAT32, result, error)


def _begin(b: Glue, tensor: Tensor, result: Tensor, error: Vec) -> None:
    b.clear_message()
    is_unusable = result.is_null | result.address.equals(tensor.address)
    b.refuse_if(is_unusable, Status.INVALID_ARGUMENT, "the result is null, or is the tensor itself")
    result.clear()
    b.check(check_tensor(b, tensor, "the tensor", error))


@Function
def _convert(
    b: Glue,
    program: Program,
    tensor: Tensor,
    parameters: Quantization,
    integers: ScalarType,
    dtype: Vec,
    result: Tensor,
    error: Vec,
) -> Vec:
    message = "%s is not a quantized dtype; use qint8, quint8 or qint32"
    b.refuse_if(program.is_null, Status.WRONG_DTYPE, message, integers.name)
    _check_parameters(b, tensor, parameters, integers)
    flat, like, copy = b.local(Tensor), b.local(Tensor), b.stack(I64, 1)
    like.dtype, like.rank, like.shape, copy[0] = dtype, tensor.rank, tensor.shape, 0
    status = b.variable(_run(b, program, tensor, parameters, copy, flat, error))
    b.c("free", copy[0])
    with b.when(status.value.equals(Status.OK)):
        status.value = own_tensor(b, result, like, Owner(flat.owner).storage, error)
        free_tensors(b, flat, 1)
    return status.value


def _check_parameters(
    b: Glue, tensor: Tensor, parameters: Quantization, integers: ScalarType
) -> None:
    invalid = Status.INVALID_ARGUMENT
    b.refuse_if(parameters.is_null, invalid, "the quantization parameters are null")
    axis, count, channels = parameters.axis, parameters.count, b.variable(1)
    with b.when(axis.differs(PER_TENSOR)):
        message = "axis %lld is out of range for a tensor with %lld dimensions"
        outside = (axis < 0) | (axis >= tensor.rank)
        b.refuse_if(outside, Status.WRONG_SHAPE, message, axis, tensor.rank)
        channels.value = tensor.shape[axis]
    message = "there are %lld scales and zero points, but this tensor needs %lld"
    b.refuse_if(count.differs(channels.value), Status.WRONG_SHAPE, message, count, channels.value)
    scales, zero_points = parameters.scales, parameters.zero_points
    is_null = (count > 0) & (scales.address.equals(0) | zero_points.address.equals(0))
    b.refuse_if(is_null, invalid, "the scales or the zero points are null")
    for channel in b.range(count):
        scale, point = scales[channel], b.index(zero_points[channel])
        message = "scale %lld must be finite and positive in float32"
        b.refuse_if(~((scale > 0.0) & (scale < np.inf)), invalid, message, channel)
        b.refuse_if(
            (point < integers.lowest) | (point > integers.highest),
            invalid,
            "zero point %lld is outside %s's range, %lld to %lld",
            *(point, integers.name, integers.lowest, integers.highest),
        )


@Function
def _run(
    b: Glue,
    program: Program,
    tensor: Tensor,
    parameters: Quantization,
    copy: Pointer,
    result: Tensor,
    error: Vec,
) -> Vec:
    """Any rank is three axes: those before the parameters' axis, that one, and those after it."""
    shape, inputs = b.stack(I64, 3), b.local(Tensor, 3)
    shape.fill(b.index(1), 3)
    for axis in b.range(tensor.rank):
        part = b.index(axis >= parameters.axis) + b.index(axis > parameters.axis)
        shape[part] *= tensor.shape[axis]
    inputs.rank, inputs.shape = shape[2].equals(1).select(2, 3), shape
    inputs.data = dense_data(b, tensor, copy)
    for position, values in enumerate((parameters.scales, parameters.zero_points), 1):
        vector = inputs.item(position)
        vector.rank, vector.shape, vector.data = 1, shape + 1, values
    model = new_model(b, program, 1)
    status = execute(b, model, inputs, result, error)
    destroy_model(b, model)
    return status
