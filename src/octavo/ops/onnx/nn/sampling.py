"""Reading an image between its pixels: GridSample and DeformConv."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.graph.assumptions import equal_share, require_at_most
from octavo.graph.dims import product
from octavo.graph.nodes import TensorType, Value
from octavo.graph.primitives import cast
from octavo.ops.core.operands import check_choice, widened
from octavo.ops.core.shorthand import WIDE_FLOATS, constants, require_rank, require_shape
from octavo.ops.core.table import operator
from octavo.ops.core.windows import window_attributes, window_of
from octavo.ops.onnx.nn.convolution import conv_rule
from octavo.ops.onnx.nn.resizing import check_interpolation, cubic_weight
from octavo.ops.onnx.tensor.movement import require_dimensions


def _reflect(x: Array, size: int, align_corners: int) -> Array:
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    folded = span - np.abs((x - low) % max(2 * span, 1) - span) + low
    return np.where((x < low) | (x > low + span), folded, x)


def _taps(
    x: Array, size: int, mode: str, padding: str, align_corners: int
) -> list[tuple[Array, Array]]:
    """Return the pixels that the coordinates `x` read along one axis, each with its weights."""
    if mode == "nearest":
        x = np.rint(x)
    if padding == "border":
        x = x.clip(-1, size)
    elif padding == "reflection":
        x = _reflect(x, size, align_corners)
    taps = []
    for offset in {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}[mode]:
        pixel = np.floor(x) + offset
        distance = np.abs(pixel - x)
        weight = cubic_weight(distance, -0.75, np.where) if mode == "cubic" else 1 - distance
        if padding == "zeros":
            weight = np.where((pixel >= 0) & (pixel < size), weight, 0)
        elif padding == "reflection":
            pixel = _reflect(pixel, size, align_corners)
        taps.append((np.nan_to_num(pixel).clip(0, size - 1).astype(np.intp), weight))
    return taps


def _sample(
    image: Array,
    coordinates: Sequence[Array],
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: int = 0,
) -> Array:
    """Read `image[C, ...]` at coordinates in pixels, with one array for each spatial axis."""
    spatial, pixels = image.shape[1:], image.reshape(len(image), math.prod(image.shape[1:]))
    axes = zip(coordinates, spatial, strict=True)
    total: Any = 0
    for corner in itertools.product(*(_taps(*axis, mode, padding, align_corners) for axis in axes)):
        places, weights = zip(*corner, strict=True)
        values = pixels.take(np.ravel_multi_index(places, spatial), axis=1)
        weight = reduce(np.multiply, weights)
        # A pixel that has no weight must not spread its infinity or NaN.
        np.copyto(values, "" if values.dtype == object else values.dtype.type(0), where=weight == 0)
        if mode == "nearest":
            return values
        total += values * weight
    return total


def _grid_sample_rule(
    x: Value, grid: Value, *, mode: str, padding_mode: str, **_: int
) -> TensorType:
    check_interpolation(mode, x.dtype)
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    require_at_most(3, x.ndim, f"X has shape {list(x.shape)}, with no spatial axis")
    spatial = require_rank(grid, x.ndim, "grid")[1:-1]
    require_shape(grid, (x.shape[0], *spatial, x.ndim - 2), "grid")
    return TensorType(x.dtype, (*x.shape[:2], *spatial))


@operator("GridSample", rule=_grid_sample_rule)
def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Array:
    shape = _grid_sample_rule(*constants(x, grid), mode=mode, padding_mode=padding_mode).shape
    y = np.empty(shape, x.dtype)
    for image, points, result in zip(widened(x), widened(grid), y, strict=True):
        coordinates = [
            (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
            for unit, size in zip(np.moveaxis(points, -1, 0)[::-1], x.shape[2:], strict=True)
        ]
        result[...] = cast(_sample(image, coordinates, mode, padding_mode, align_corners), x.dtype)
    return y


def _affine_grid_rule(theta: Value, size: Value, **_: int) -> TensorType:
    batch, _channels, *spatial = require_dimensions(size.sizes())
    require_shape(theta, (batch, len(spatial), len(spatial) + 1), "theta")
    return TensorType(theta.dtype, (batch, *spatial, len(spatial)))


@operator("AffineGrid", WIDE_FLOATS, rule=_affine_grid_rule)
def affine_grid(theta: Array, size: Array, *, align_corners: int = 0) -> Array:
    shape = _affine_grid_rule(*constants(theta, size)).shape
    units = [
        np.linspace(-1, 1, count) * (1 if align_corners else (count - 1) / max(count, 1))
        for count in size[2:].tolist()
    ]
    points = np.stack(np.meshgrid(*units, indexing="ij")[::-1], axis=-1).reshape(-1, len(units))
    matrices = theta.astype(np.float64).mT
    return (points @ matrices[:, :-1] + matrices[:, -1:]).reshape(shape).astype(theta.dtype)


def _deform_conv_rule(
    x: Value,
    w: Value,
    offset: Value,
    b: Value | None = None,
    mask: Value | None = None,
    *,
    offset_group: int,
    **attributes: Any,
) -> TensorType:
    result = conv_rule(x, w, b, **attributes)
    batch, _, *spatial = result.shape
    problem = f"{x.shape[1]} channels do not make {offset_group} groups of offsets"
    equal_share(x.shape[1], offset_group, problem)
    taps = offset_group * product(w.shape[2:])
    require_shape(offset, (batch, taps * len(spatial), *spatial), "offset")
    if mask:
        require_shape(mask, (batch, taps, *spatial), "mask")
    return result


@operator("DeformConv", WIDE_FLOATS, rule=_deform_conv_rule)
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    b: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    attributes = window_attributes(locals())
    inputs = constants(x, w, offset, b, mask)
    shape = _deform_conv_rule(*inputs, offset_group=offset_group, **attributes).shape
    window, rank = window_of(x.shape[2:], w.shape[2:], attributes), x.ndim - 2
    images, taps = widened(x), math.prod(window.kernel)
    y = np.zeros((len(x), group, len(w) // group, math.prod(offset.shape[2:])), images.dtype)
    filters = widened(w).reshape(*y.shape[1:3], w.shape[1], taps)
    shifts = widened(offset).reshape(len(x), offset_group, taps, rank, y.shape[3])
    gains = None if mask is None else widened(mask).reshape(len(x), offset_group, taps, 1, -1)
    outputs = np.indices(offset.shape[2:]).reshape(rank, -1).T
    origins = outputs * window.strides - np.array(window.pads_before)
    for n, (number, tap) in itertools.product(range(len(x)), enumerate(np.ndindex(window.kernel))):
        regular = (origins + np.multiply(tap, window.dilations)).T.astype(y.dtype)
        parts = zip(np.split(images[n], offset_group), shifts[n, :, number], strict=True)
        read = np.stack([_sample(part, list(regular + shift)) for part, shift in parts])
        read = read if gains is None else read * gains[n, :, number]
        y[n] += filters[..., number] @ read.reshape(group, w.shape[1], -1)
    if b is not None:
        y += widened(b).reshape(group, -1, 1)
    return y.reshape(shape).astype(x.dtype, copy=False)
