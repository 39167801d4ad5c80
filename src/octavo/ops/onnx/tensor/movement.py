"""The few operators that all other data movement is built from.

Each definition takes its output shape from its rule, so a bad shape is diagnosed in one place.
Results may be views of the inputs.
"""

from collections.abc import Sequence
from contextlib import suppress
from operator import index
from typing import Any, NamedTuple

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidValueError
from octavo.graph.assumptions import (
    assume_not_negative,
    assumed_sign,
    broadcast,
    require_at_most,
    require_equal,
    resolve,
)
from octavo.graph.dims import Dim, Size, ceil_div, maximum, minimum, product
from octavo.graph.nodes import TensorType, Value, constant
from octavo.ops.core.axes import normalize_axes, normalize_axis
from octavo.ops.core.build import op
from octavo.ops.core.operands import common_dtype
from octavo.ops.core.table import Trait, operator

# A constant index into a symbolic axis is assumed to lie within it up to NEAR, and beyond it from
# FAR, where exporters mean "to the end". Between the two, as in x[:512], either is ordinary.
NEAR = 32
FAR = 10**9


def reshaped(data: Value, shape: Sequence[Size]) -> Value:
    """Build a Reshape in which 0 means 0."""
    if tuple(shape) == data.shape:
        return data
    return op.Reshape(data, list(shape), allowzero=1)


def sliced(data: Value, axis: int, start: Size, end: Size) -> Value:
    """Build `data[start:end]` along an axis, which must be long enough."""
    if (start, end) == (0, data.shape[axis]):
        return data
    problem = f"axis {axis} of shape {list(data.shape)} has fewer than {end} elements"
    require_at_most(end, data.shape[axis], problem)
    shape = list(data.shape)
    shape[axis] = end - start
    return reshaped(op.Slice(data, [start], [end], [axis]), shape)


def require_dimensions(shape: Sequence[Size]) -> tuple[Size, ...]:
    """Require that no dimension is negative."""
    for size in shape:
        require_at_most(0, size, f"shape {list(shape)} has a negative dimension")
    return tuple(shape)


def _concrete(known: TensorType) -> tuple[int, ...]:
    return tuple(map(index, known.shape))


def _reshape_rule(data: Value, shape: Value, *, allowzero: int = 0) -> TensorType:
    source = [resolve(size) for size in data.shape]
    target = [resolve(size) for size in shape.sizes()]
    problem = f"a tensor of shape {source} cannot be reshaped to {target}"
    kept = set()
    for axis, size in enumerate(target):
        if axis < len(source) and (size == source[axis] or (size == 0 and not allowzero)):
            target[axis] = source[axis]
            kept.add(axis)
        elif size != -1:  # A symbolic size must not turn out to mean "copy" or "infer".
            require_at_most(0 if allowzero else 1, size, problem)
    if target.count(-1) > 1:
        raise InvalidValueError(f"{problem}: only one dimension can be -1")
    if -1 in target:
        # Leaving out the axes that stay as they are lets those be empty.
        total = product(size for axis, size in enumerate(source) if axis not in kept)
        others = -product(size for axis, size in enumerate(target) if axis not in kept)
        require_at_most(1, others, problem)
        target[target.index(-1)] = total // others
    require_equal(product(source), product(target), problem)
    return TensorType(data.dtype, tuple(target))


@operator("Reshape", rule=_reshape_rule, symbolic=True, traits=Trait.MOVEMENT | Trait.PERMUTATION)
def reshape(data: Array, shape: Array, *, allowzero: int = 0) -> Array:
    sizes = shape.tolist() if shape.ndim == 1 and shape.dtype == np.int64 else []
    if sizes and min(sizes) >= -1 and 0 not in sizes:  # Opening a model does hundreds.
        with suppress(ValueError):
            return data.reshape(sizes)
    known = _reshape_rule(constant(data), constant(shape), allowzero=allowzero)
    return data.reshape(_concrete(known))


def _permutation(perm: Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    if perm is None:
        return tuple(reversed(range(ndim)))
    if sorted(perm) != list(range(ndim)):
        raise InvalidValueError(f"perm {list(perm)} must name each of the {ndim} axes once")
    return tuple(perm)


def _transpose_rule(data: Value, *, perm: Sequence[int] | None = None) -> TensorType:
    return TensorType(data.dtype, tuple(data.shape[a] for a in _permutation(perm, data.ndim)))


@operator(
    "Transpose", rule=_transpose_rule, symbolic=True, traits=Trait.MOVEMENT | Trait.PERMUTATION
)
def transpose(data: Array, *, perm: Sequence[int] | None = None) -> Array:
    return data.transpose(_permutation(perm, data.ndim))


def _expand_rule(input: Value, shape: Value) -> TensorType:
    return TensorType(input.dtype, broadcast(input.shape, require_dimensions(shape.sizes())))


@operator("Expand", rule=_expand_rule, symbolic=True, traits=Trait.MOVEMENT)
def expand(input: Array, shape: Array) -> Array:
    return np.broadcast_to(input, _concrete(_expand_rule(constant(input), constant(shape))))


def _concat_rule(*inputs: Value | Array, axis: int) -> TensorType:
    dtype = common_dtype(*inputs)
    shapes = [list(value.shape) for value in inputs]
    axis = normalize_axis(axis, len(shapes[0]))
    problem = f"tensors of shapes {shapes} cannot be joined along axis {axis}"
    joined: list[Size] = list(shapes[0])
    for shape in shapes[1:]:
        if len(shape) != len(joined):
            raise InvalidValueError(problem)
        for position, size in enumerate(shape):
            so_far = joined[position]
            joined[position] = (
                so_far + size if position == axis else require_equal(so_far, size, problem)
            )
    return TensorType(dtype, tuple(joined))


@operator("Concat", rule=_concat_rule, symbolic=True)
def concat(*inputs: Array, axis: int) -> Array:
    _concat_rule(*inputs, axis=axis)
    return np.concatenate(inputs, axis)


class _Window(NamedTuple):
    first: Size
    step: int
    length: Size


def count_steps(start: Size, end: Size, step: int) -> Size:
    """Return the length of `range(start, end, step)`."""
    if step == 0:
        raise InvalidValueError("a step cannot be 0")
    distance = resolve(end - start if step > 0 else start - end)
    return ceil_div(distance if assume_not_negative(distance) else maximum(distance, 0), abs(step))


def _clamp(position: Size, size: Size, low: int, high: Size) -> Size:
    """Count a position from the front of its axis, and keep it from `low` to `high`."""
    problem = f"position {position} is outside an axis of size {size}"
    if isinstance(size, Dim) and not isinstance(position, Dim) and abs(position) >= FAR:
        if abs(position) < 2**62:
            require_at_most(size, abs(position) - 1, problem)
        return high if position > 0 else _at_most(low, high)
    sign = assumed_sign(position)
    is_backward = int(sign < 0) if sign else minimum(maximum(-position, 0), 1)
    from_front = position + size * is_backward
    if not isinstance(position, Dim) and abs(position) > NEAR:
        return minimum(maximum(from_front, low), high)
    return _at_most(-_at_most(-from_front, -low), high)


def _at_most(value: Size, limit: Size) -> Size:
    """Return the lower of the two, which ordinarily is `value`."""
    return value if assume_not_negative(limit - value) else minimum(value, limit)


def _windows(
    data: Value, starts: Value, ends: Value, axes: Value | None, steps: Value | None
) -> list[_Window]:
    firsts, lasts = starts.sizes(), ends.sizes()
    chosen = normalize_axes(axes.integers() if axes else range(len(firsts)), data.ndim)
    strides = steps.integers() if steps else [1] * len(firsts)
    if not len(firsts) == len(lasts) == len(chosen) == len(strides):
        raise InvalidValueError("starts, ends, axes and steps must have the same length")
    windows = [_Window(0, 1, size) for size in data.shape]
    for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        size = resolve(data.shape[axis])
        high = size if step > 0 else size - 1
        first = _clamp(resolve(start), size, 0, high)
        length = count_steps(first, _clamp(resolve(end), size, 0 if step > 0 else -1, high), step)
        windows[axis] = _Window(
            0 if length == 0 else first, 1 if length in (0, 1) else step, length
        )
    return windows


def slice_windows(
    data: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> list[tuple[Size, int]]:
    """Return the first index and the step of a Slice along every axis."""
    return [(window.first, window.step) for window in _windows(data, starts, ends, axes, steps)]


def _slice_rule(
    data: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> TensorType:
    windows = _windows(data, starts, ends, axes, steps)
    return TensorType(data.dtype, tuple(window.length for window in windows))


@operator("Slice", rule=_slice_rule, symbolic=True, traits=Trait.MOVEMENT)
def slice_axes(
    data: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array:
    values: list[Any] = [x if x is None else constant(x) for x in (data, starts, ends, axes, steps)]
    windows = _windows(*values)
    if not windows:  # Indexing would give the element, not an array.
        return data
    strided = data[tuple(slice(index(w.first), None, w.step) for w in windows)]
    return strided[tuple(slice(index(w.length)) for w in windows)]
