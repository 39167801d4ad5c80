"""Operators that make a tensor from a few numbers."""

import math
from operator import index

import numpy as np

from octavo.dtypes.elements import Array, from_onnx, is_integer
from octavo.errors import InvalidValueError
from octavo.graph.dims import Size, Undecided
from octavo.graph.nodes import TensorType, Value, constant
from octavo.ops.core.build import op
from octavo.ops.core.float_sizes import ratios
from octavo.ops.core.operands import ARITHMETIC, common_dtype, single_size, working_dtype
from octavo.ops.core.staged import Evaluate
from octavo.ops.core.table import composite, operator
from octavo.ops.onnx.tensor.movement import count_steps, require_dimensions


def _fill(value: Array | None) -> Array:
    if value is not None and value.size != 1:
        raise InvalidValueError(f"value must have one element, but it has {value.size}")
    return np.zeros((), np.float32) if value is None else value.reshape(())


def _constant_by_data(_: Evaluate, input: Array, *, value: Array | None) -> Array:
    """A decoder may do this for each token, to make a size of its length."""
    shape = require_dimensions(constant(input).integers())
    return np.broadcast_to(_fill(value), tuple(map(index, shape)))


@composite("ConstantOfShape", staged=_constant_by_data)
def constant_of_shape(input: Value, *, value: Array | None = None) -> Value:
    return op.Expand(_fill(value), input)


def _range_rule(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> TensorType:
    dtype = common_dtype(start, limit, delta)
    if is_integer(dtype):
        ends = single_size(start, "start"), single_size(limit, "limit")
        return TensorType(dtype, (count_steps(*ends, index(single_size(delta, "delta"))),))
    if not (start.is_constant and limit.is_constant and delta.is_constant):
        return TensorType(dtype, (_steps_between_sizes(start, limit, delta),))
    first, last, step = (float(value.constant.item()) for value in (start, limit, delta))
    if step == 0 or not math.isfinite(steps := (last - first) / step):
        raise InvalidValueError(f"the range from {first} to {last} by {step} has no end")
    return TensorType(dtype, (max(math.ceil(steps), 0),))


def _steps_between_sizes(*bounds: Value) -> Size:
    """Return the length of a range of floats that are made from sizes."""
    parts = [ratios(value).item() for value in bounds]
    if any(part.rounded for part in parts):
        raise Undecided("the length of a range between rounded numbers")
    scale = max(part.denominator for part in parts)
    first, last, step = (part.numerator * (scale // part.denominator) for part in parts)
    return count_steps(first, last, index(step))


def _range_of_sizes(start: Array, limit: Array, delta: Array, *, stash_type: int) -> list[Size]:
    first, step = start.item(), index(delta.item())
    return [first + i * step for i in range(count_steps(first, limit.item(), step))]


@operator("Range", ARITHMETIC, rule=_range_rule, symbolic=_range_of_sizes)
def arange(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    dtype, (length,) = _range_rule(constant(start), constant(limit), constant(delta))
    working = dtype if working_dtype(dtype) == dtype else from_onnx(stash_type)
    first, step = start.reshape(()).astype(working), delta.reshape(()).astype(working)
    numbers = np.arange(index(length)).astype(working, copy=False)
    if step != 1:
        numbers *= step
    if first != 0 or step < 0:  # Even 0 makes the first element of a falling range +0.
        numbers += first
    return numbers.astype(dtype, copy=False)
