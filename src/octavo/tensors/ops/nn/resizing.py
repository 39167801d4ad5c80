"""Interpolation, with PyTorch's arguments and coordinates."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.dtypes.quantization import Shape, checked_integer
from octavo.errors import InvalidValueError
from octavo.graph.nodes import Value, constant, untyped
from octavo.ops.core.operands import check_choice
from octavo.tensors.core.tensor import Tensor
from octavo.tensors.ops.fused import CHANNELS_LAST, in_usual_order
from octavo.tensors.ops.nn.layers import Kind, Layer, layer

__all__ = ["interpolate"]

_NEAREST = ("nearest", "nearest-exact")
# The ONNX mode of each other mode, and its number of spatial axes.
_WEIGHTED = {
    "linear": ("linear", 1),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
}
# Pixels of fewer channels are quicker to repeat in registers, as a broadcast does.
_GATHERED_CHANNELS = 8

Factors = tuple[float, ...] | None


def _for_each_axis(given: Any, name: str, axes: int) -> tuple[Any, ...]:
    items = tuple(given) if isinstance(given, list | tuple) else (given,) * axes
    if len(items) != axes:
        raise InvalidValueError(f"{name} is {list(items)}, but the input has {axes} spatial axes")
    return items


def _target(shape: Shape, size: Any, scale_factor: Any) -> tuple[Shape, Factors]:
    if not 3 <= len(shape) <= 5 or 0 in shape[2:]:
        raise InvalidValueError(
            f"the input must be [N, C] and 1 to 3 axes of pixels, not {list(shape)}"
        )
    if (size is None) == (scale_factor is None):
        raise InvalidValueError("give either size or scale_factor")
    factors = None
    if size is None:
        factors = tuple(map(float, _for_each_axis(scale_factor, "scale_factor", len(shape) - 2)))
        size = [math.floor(n * factor) for n, factor in zip(shape[2:], factors, strict=True)]
    sizes = _for_each_axis(size, "size", len(shape) - 2)
    return tuple([checked_integer(n, "the new size", min_value=1) for n in sizes]), factors


def _resize(x: Value, *, sizes: Shape, factors: Factors, **attributes: Any) -> Value:
    target = (
        [constant(np.array(factors, np.float32))] if factors else [None, constant(np.array(sizes))]
    )
    return untyped("Resize", x, None, *target, axes=tuple(range(2, 2 + len(sizes))), **attributes)


def _planes_gathered(x: Value, *positions: Value) -> Value:
    """The last axis goes first, while there is least of it: the others then copy whole rows."""
    for axis in reversed(range(len(positions))):
        x = untyped("Gather", x, positions[axis], axis=2 + axis)
    return x


def _pixels_gathered(x: Value, positions: Value, *, channels: int) -> Value:
    """With channels last, each output pixel is one copy."""
    order = (0, *range(2, 2 + positions.ndim), 1)
    pixels = untyped(
        "Reshape", untyped("Transpose", x, perm=order), constant(np.array([0, -1, channels]))
    )
    return in_usual_order(untyped("Gather", pixels, positions, axis=1), order)


def _rows_gathered(x: Value, positions: Value) -> Value:
    """With channels last, each row of the input gives an output row for each row of `positions`."""
    rows = untyped("Gather", untyped("Transpose", x, perm=CHANNELS_LAST), positions, axis=2)
    shape = untyped("Concat", constant(np.array([0, -1])), untyped("Shape", rows, start=3), axis=0)
    return in_usual_order(untyped("Reshape", rows, shape), CHANNELS_LAST)


def _step(length: int, size: int, factor: float | None) -> np.float32:
    """The distance between two outputs, in inputs. ONNX divides by its reciprocal instead."""
    return np.float32(1 / factor) if factor else np.float32(length) / np.float32(size)


def _nearest(x: Tensor, sizes: Shape, factors: Factors, exact: bool) -> Layer:
    _, channels, *lengths = x._data.shape
    positions, repeats = [], True
    for length, size, factor in zip(lengths, sizes, factors or [None] * len(sizes), strict=True):
        centers = np.arange(size, dtype=np.float32) + np.float32(exact / 2)
        positions.append(np.minimum(centers * _step(length, size, factor), length - 1).astype(int))
        repeats &= np.array_equal(positions[-1], np.arange(length).repeat(size // length))
    is_channels_last = x._data.strides[1] < x._data.strides[-1]
    if repeats and is_channels_last and len(sizes) == 2 and channels >= _GATHERED_CHANNELS:
        columns = np.tile(positions[1], (sizes[0] // lengths[0], 1))
        return Layer(_rows_gathered, (), (columns,), (1,), Kind.MOVEMENT)
    if repeats:
        whole = tuple(size / length for length, size in zip(lengths, sizes, strict=True))
        return Layer(_resize, (("sizes", whole), ("factors", whole)), (), (1,), Kind.MOVEMENT)
    if is_channels_last:
        pixels = np.asarray(np.ravel_multi_index(np.ix_(*positions), lengths))
        return Layer(_pixels_gathered, (("channels", channels),), (pixels,), (1,), Kind.MOVEMENT)
    is_bytes = x._dtype.bits <= 8 and x._dtype.working.kind in "iu"
    if len(sizes) == 2 and is_bytes and (x._quantization is None or x._quantization.axis is None):
        down, across = ((p[None].astype(np.int32), np.ones((1, len(p)))) for p in positions)
        return Layer(_bytes_resampled, (), (*down, *across), (), Kind.MOVEMENT, fixed_taps=True)
    return Layer(_planes_gathered, (), tuple(positions), (), Kind.MOVEMENT)


def _linear_taps(
    length: int, size: int, factor: float | None, align_corners: bool
) -> tuple[Array, Array]:
    if align_corners:
        sources = np.linspace(0, length - 1, size)
    else:
        sources = np.clip((np.arange(size) + 0.5) / (factor or size / length) - 0.5, 0, length - 1)
    before, fraction = np.divmod(sources, 1)
    after = np.where(fraction > 0, before + 1, -1)
    return np.array([before, after], np.int32), np.array([1 - fraction, fraction])


def _resampled(x: Value, *taps: Value) -> Value:
    return untyped("octavo.Resample", x, *taps)


def _bytes_resampled(x: Value, *taps: Value) -> Value:
    """A filter of one tap is exact on bytes, and quicker than gathering them one by one."""
    return untyped("CastLike", _resampled(x, *taps), x)


def _weighted(
    lengths: Shape, sizes: Shape, factors: Factors, mode: str, align_corners: bool
) -> Layer:
    onnx_mode, axes = _WEIGHTED[mode]
    if axes != len(lengths):
        raise InvalidValueError(f'mode "{mode}" is for {axes} spatial axes, not {len(lengths)}')
    if mode == "bilinear":
        down, across = map(
            _linear_taps, lengths, sizes, factors or (None, None), [align_corners] * 2
        )
        return Layer(_resampled, (), (*down, *across), (1,), Kind.LINEAR, fixed_taps=True)
    if factors and (
        align_corners or (np.multiply(lengths, factors, dtype="f4") // 1 != sizes).any()
    ):
        factors = None
    attributes = {
        "sizes": sizes,
        "factors": factors,
        "mode": onnx_mode,
        "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel",
    }
    return Layer(_resize, tuple(attributes.items()), (), tuple(range(1, 2 + axes)))


@layer("Resize")
def interpolate(
    x: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Layer:
    """Resize the axes after `[N, C]`. The modes "nearest" and "nearest-exact" only move elements;
    the others are "linear", "bilinear", "bicubic" and "trilinear"."""
    check_choice("mode", mode, (*_NEAREST, *_WEIGHTED))
    sizes, factors = _target(x._data.shape, size, scale_factor)
    if mode in _WEIGHTED:
        return _weighted(x._data.shape[2:], sizes, factors, mode, bool(align_corners))
    if align_corners:
        raise InvalidValueError(f'align_corners is for the interpolating modes, not "{mode}"')
    return _nearest(x, sizes, factors, mode == "nearest-exact")
