"""Min/max observers: the finest parameters that cover some values and zero. NaN is ignored."""

from __future__ import annotations

import math

import numpy as np

from octavo.dtypes.dtype import DTYPES, DType
from octavo.dtypes.elements import Array
from octavo.dtypes.propagation import transposed
from octavo.dtypes.quantization import Quantization, blocks_shape
from octavo.errors import InvalidValueError
from octavo.graph.nodes import Value, constant, untyped
from octavo.tensors.core.codec import FLOAT32, as_float32, quantizing
from octavo.tensors.core.programs import inverse, memory_order, run_all

# The lowest and the highest integer to use.
Limits = tuple[int, int]

_SMALLEST_NORMAL = 2.0**-126


def min_max_per_tensor(values: Array, dtype: DType, limits: Limits) -> Quantization:
    """For quint8 this is the arithmetic of DynamicQuantizeLinear."""
    flat = values.ravel("K") if values.size else np.zeros(1, FLOAT32)
    scale, zero_point = run_all(_for_whole, flat, dtype=dtype.name, limits=limits)
    _require_finite(scale.item())
    return Quantization(scale, scale, zero_point)


def min_max_per_block(values: Array, dtype: DType, axis: int, block_size: int) -> Quantization:
    """The zero points of a signed dtype are 0."""
    order = memory_order(values)
    values, axis = values.transpose(order), order.index(axis)
    shape, length = blocks_shape(values.shape, axis, block_size), values.shape[axis]
    size = max(1, min(block_size, length))
    if length % size:
        values = np.pad(values, [(0, -length % size * (a == axis)) for a in range(values.ndim)])
    blocks = values.reshape(math.prod(shape[: axis + 1]), size, math.prod(shape[axis + 1 :]))
    scales, zero_points = (
        parameter.reshape(shape)
        for parameter in run_all(_for_blocks, blocks, fixed=((1,),), dtype=dtype.name)
    )
    _require_finite(scales.max(initial=1))
    return transposed(Quantization(scales, scales, zero_points, axis, block_size), inverse(order))


def _require_finite(scale: float) -> None:
    if not math.isfinite(scale):
        raise InvalidValueError(
            "no finite float32 scale covers these values; clamp them, or give the scale"
        )


def _for_whole(x: Value, *, dtype: str, limits: Limits) -> list[Value]:
    observed = untyped("octavo.ObserveRange", as_float32(x))
    above, below = (untyped("Gather", observed, constant(np.int64(side))) for side in (0, 1))
    return _with_zero_point(above, below, DTYPES[dtype], limits)


def _for_blocks(blocks: Value, *, dtype: str) -> list[Value]:
    def reach(x: Value) -> Value:
        beyond_zero = untyped("Where", untyped("Greater", x, _number(0)), x, _number(0))
        return untyped("ReduceMax", beyond_zero, constant(np.array([-1])))

    x = as_float32(untyped("Transpose", blocks, perm=(0, 2, 1)))
    above, below = reach(x), reach(untyped("Neg", x))
    if not (target := DTYPES[dtype]).is_signed:
        return _with_zero_point(above, below, target, (target.min, target.max))
    scale = _scale(untyped("Max", above, below), (above, target.max), (below, -target.min))
    return [
        scale,
        untyped("Expand", constant(np.zeros((), target.working)), untyped("Shape", scale)),
    ]


def _with_zero_point(above: Value, below: Value, dtype: DType, limits: Limits) -> list[Value]:
    span = untyped("Add", above, below)
    scale = _scale(span, (span, limits[1] - limits[0]))
    low, high = (constant(np.array(end, dtype.working)) for end in limits)
    zero_point = quantizing(untyped("Div", below, scale), _number(1), low, dtype=dtype.name)
    return [scale, untyped("Min", zero_point, high)]


def _scale(reach: Value, *needs: tuple[Value, int]) -> Value:
    """Each need is a distance and the steps that must span it. With no reach, the scale is 1."""
    needed = (untyped("Div", distance, _number(steps)) for distance, steps in needs)
    scale = untyped("Max", *needed, _number(_SMALLEST_NORMAL))
    return untyped("Where", untyped("Greater", reach, _number(0)), scale, _number(1))


def _number(value: float) -> Value:
    return constant(np.float32(value))
