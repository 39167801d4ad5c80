"""Reading an image between its pixels: GridSample and DeformConv."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_, mul
from typing import NamedTuple

import numpy as np

from octavo.graph.assumptions import equal_share, require_at_most
from octavo.graph.dims import Shape, product
from octavo.graph.expression import Expr, apply, clip, where
from octavo.graph.nodes import Value
from octavo.ops.core.build import call, compute, op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    along,
    count_to,
    expand,
    flatten_from,
    require_rank,
    require_shape,
    transpose,
    widen,
    widen_value,
    zero_of,
)
from octavo.ops.core.table import composite
from octavo.ops.core.windows import window_attributes, window_of
from octavo.ops.internal.interpolation import LONGEST_AXIS, nearest_place
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.nn.convolution import conv_rule
from octavo.ops.onnx.nn.resizing import check_interpolation, cubic_weight
from octavo.ops.onnx.nn.taps import tap_positions
from octavo.ops.onnx.tensor.movement import require_dimensions, reshaped

_OFFSETS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}


class _Tap(NamedTuple):
    """The pixel that a coordinate reads along one axis, at one offset."""

    place: Expr
    weight: Expr
    inside: Expr


class _Sampler(NamedTuple):
    mode: str = "linear"
    padding: str = "zeros"
    align_corners: int = 0

    def read(self, pixels: Value, spatial: Shape, coordinates: Sequence[Value]) -> Value:
        """Read an image, whose `spatial` axes are joined into its last, at coordinates in pixels.

        Those have the rank of `pixels`, and there is one for each spatial axis.
        """
        require_at_most(1, product(spatial), "the image is empty, so it cannot be sampled")
        require_at_most(product(spatial), LONGEST_AXIS, "the image has too many pixels")
        rank, axis = len(spatial), pixels.ndim - 1
        corners = np.array([*itertools.product(_OFFSETS[self.mode], repeat=rank)], np.float32)
        offsets = [column.reshape(-1, *[1] * pixels.ndim) for column in corners.T]

        def tabulate(function: Callable[[list[_Tap], Sequence[Expr]], Expr]) -> Value:
            def entry(*operands: Expr) -> Expr:
                taps = [self._tap(*operands[i::rank]) for i in range(rank)]
                return function(taps, operands[2 * rank :])

            return compute(entry, *coordinates, *offsets, *spatial)

        def place(taps: list[_Tap], sizes: Sequence[Expr]) -> Expr:
            flat = taps[0].place
            for tap, size in zip(taps[1:], sizes[1:], strict=True):
                flat = flat * size.cast(np.int32) + tap.place
            return flat

        def inside(taps: list[_Tap], _: Sequence[Expr]) -> Expr:
            return reduce(and_, (tap.inside for tap in taps))

        places = tabulate(place)
        if self.mode == "nearest":
            shape = (*pixels.shape[:-1], places.shape[-1])
            places = expand(reshaped(places, places.shape[1:]), shape)
            chosen = op.GatherElements(pixels, places, axis=axis)
            if self.padding != "zeros":
                return chosen
            mask = tabulate(inside)
            return op.Where(reshaped(mask, mask.shape[1:]), chosen, zero_of(pixels.dtype))

        pixels = widen_value(pixels)
        is_narrow = pixels.dtype == np.float32 or pixels.dtype.itemsize < 4

        def weight(taps: list[_Tap], sizes: Sequence[Expr]) -> Expr:
            share: Expr = reduce(mul, (tap.weight for tap in taps))
            share = where(inside(taps, sizes), share, 0) if self.padding == "zeros" else share
            return share if is_narrow else share.cast(np.float64)

        return call("octavo.WeightedGather", pixels, places, tabulate(weight), axis=axis)

    def _tap(self, x: Expr, offset: Expr, size: Expr) -> _Tap:
        length = size.cast(x.dtype)
        if self.mode == "nearest":
            x = apply("rint", x)
        if self.padding == "border":
            x = clip(x, -1, length)
        elif self.padding == "reflection":
            x = self._reflected(x, length)
        pixel = apply("floor", x) + offset.cast(x.dtype)
        distance = apply("abs", pixel - x)
        weight = cubic_weight(distance, -0.75) if self.mode == "cubic" else 1 - distance
        read = self._reflected(pixel, length) if self.padding == "reflection" else pixel
        return _Tap(nearest_place(read, size), weight, (pixel >= 0) & (pixel < length))

    def _reflected(self, x: Expr, length: Expr) -> Expr:
        low, span = (0, length - 1) if self.align_corners else (-0.5, length)
        period = apply("max", 2 * span, 1)
        phase = x - low - apply("floor", (x - low) / period) * period
        return where((x < low) | (x > low + span), span - apply("abs", phase - span) + low, x)


@composite("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    check_interpolation(mode, x.dtype)
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    require_at_most(3, x.ndim, f"X has shape {list(x.shape)}, with no spatial axis")
    (batch, channels, *spatial), wanted = x.shape, require_rank(grid, x.ndim, "grid")[1:-1]
    require_shape(grid, (batch, *wanted, len(spatial)), "grid")

    def in_pixels(unit: Expr, size: Expr) -> Expr:
        unit = widen(unit)
        size = size.cast(unit.dtype)
        return (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2

    points = reshaped(grid, (batch, 1, product(wanted), len(spatial)))
    coordinates = [
        compute(in_pixels, op.Gather(points, len(spatial) - 1 - axis, axis=3), size)
        for axis, size in enumerate(spatial)
    ]
    sampler = _Sampler(mode, padding_mode, align_corners)
    y = sampler.read(flatten_from(x, 2), tuple(spatial), coordinates)
    return reshaped(cast_to(y, x.dtype), (batch, channels, *wanted))


@composite("AffineGrid", WIDE_FLOATS)
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    batch, _channels, *spatial = require_dimensions(size.sizes())
    rank = len(spatial)
    require_shape(theta, (batch, rank, rank + 1), "theta")
    matrices = reshaped(widen_value(theta), (batch, *[1] * rank, rank, rank + 1))

    def unit(position: Expr, count: Expr) -> Expr:
        position, count = position.cast(matrices.dtype), count.cast(matrices.dtype)
        if align_corners:
            return 2 * position / apply("max", count - 1, 1) - 1
        return (2 * position + 1) / count - 1

    grid = op.Gather(matrices, rank, axis=-1)
    for axis, count in enumerate(spatial):
        units = along(compute(unit, count_to(count), count), axis + 1, rank + 2)
        grid = op.Add(grid, op.Mul(units, op.Gather(matrices, rank - 1 - axis, axis=-1)))
    return cast_to(grid, theta.dtype)


@composite("DeformConv", WIDE_FLOATS)
def deform_conv(
    x: Value,
    w: Value,
    offset: Value,
    b: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    """An im2col that samples between the pixels, and a matrix product."""
    attributes = window_attributes(locals())
    batch, filters, *outputs = conv_rule(x, w, b, **attributes).shape
    window, rank = window_of(x.shape[2:], w.shape[2:], attributes), x.ndim - 2
    problem = f"{x.shape[1]} channels do not make {offset_group} groups of offsets"
    channels = equal_share(x.shape[1], offset_group, problem)
    taps, count = math.prod(window.kernel), product(outputs)
    require_shape(offset, (batch, offset_group * taps * rank, *outputs), "offset")

    def by_output(per_tap: Value) -> Value:
        """[batch, offset groups, taps, *outputs] becomes a row of each output's taps in turn."""
        rows = transpose(reshaped(per_tap, (batch, offset_group, taps, count)), (0, 1, 3, 2))
        return reshaped(rows, (batch, offset_group, 1, count * taps))

    shifts = reshaped(widen_value(offset), (batch, offset_group, taps, rank, *outputs))
    coordinates = [
        by_output(op.Add(op.Gather(shifts, axis, axis=3), cast_to(regular, shifts.dtype)))
        for axis, regular in enumerate(tap_positions(window))
    ]
    pixels = reshaped(x, (batch, offset_group, channels, product(x.shape[2:])))
    read = _Sampler().read(pixels, x.shape[2:], coordinates)
    if mask:
        require_shape(mask, (batch, offset_group * taps, *outputs), "mask")
        read = op.Mul(read, by_output(widen_value(mask)))

    depth, width = w.shape[1], filters // group
    patches = transpose(reshaped(read, (batch, group, depth, count, taps)), (0, 1, 3, 4, 2))
    columns = transpose(reshaped(widen_value(w), (group, width, depth, taps)), (0, 3, 2, 1))
    leading = (group,) if group > 1 else ()
    y = op.MatMul(flatten_from(patches, 3), reshaped(columns, (*leading, taps * depth, width)))
    y = reshaped(transpose(y, (0, 1, 3, 2)), (batch, filters, *outputs))
    return cast_to(op.Add(y, along(widen_value(b), 1, y.ndim)) if b else y, x.dtype)
