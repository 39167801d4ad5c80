"""Filters in the forms that no file stores. Each open makes them, so this imports no kernel."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from octavo.dtypes.elements import Array
from octavo.graph.dims import ceil_div, product, round_up
from octavo.graph.nodes import TensorType, Value
from octavo.jit.indices import planned
from octavo.jit.values import F32, I8, I16, I32, LANES, U8
from octavo.kernels.conv.minimal_filtering import Filtering, nested_planes
from octavo.kernels.gemm.layouts.float_panels import FloatPanels
from octavo.ops.core.table import operator
from octavo.runtime.huge_pages import weight_memory

# Filters are transformed this many at a time, which keeps the work in the cache.
_CHUNK = 16384


def centred(filters: Array, zero_points: Array | None) -> Array:
    return np.subtract(
        filters, 0 if zero_points is None else zero_points.reshape(-1, 1, 1, 1), dtype=np.int16
    )


def _rule(
    filters: Value, zero_points: Value | None, *, transform: Sequence[Sequence[int]]
) -> TensorType:
    columns, channels = filters.shape[:2]
    return TensorType(
        I16, (len(transform) ** 2, ceil_div(columns, LANES), ceil_div(channels, 2), LANES, 2)
    )


@operator("octavo.PackWinograd", rule=_rule)
def pack_winograd(
    filters: Array, zero_points: Array | None, *, transform: Sequence[Sequence[int]]
) -> Array:
    """Transform 3x3 filters along their rows and then their columns. The results fit in int16."""
    columns, channels = filters.shape[:2]
    taps = centred(filters, zero_points).reshape(columns, channels, 9).swapaxes(1, 2)
    if columns % LANES or channels % 2:
        taps = np.pad(taps, [(0, -columns % LANES), (0, 0), (0, channels % 2)])
    pairs = np.ascontiguousarray(taps).view(np.int32)  # NumPy moves these far faster than twos.
    pairs = pairs.reshape(len(taps) // LANES, LANES, 9, -1).transpose(2, 0, 3, 1)
    side, flat = len(transform), np.ascontiguousarray(pairs).reshape(3, 3, -1).view(I16)
    packed = weight_memory(2 * side * side * flat.shape[-1]).view(I16).reshape(side, side, -1)
    halfway = np.empty((side, 3, _CHUNK), I16)
    for start in range(0, flat.shape[-1], _CHUNK):
        chunk = flat[..., start : start + _CHUNK]
        rows = halfway[..., : chunk.shape[-1]]
        _combine(transform, chunk, rows)
        _combine(transform, rows.swapaxes(0, 1), packed[..., start : start + _CHUNK].swapaxes(0, 1))
    return packed.reshape(side * side, *pairs.shape[1:], 2)


def _planes_rule(filters: Value, *, paired: Sequence[bool], width: int) -> TensorType:
    columns, channels, *taps = map(int, filters.shape)
    terms = math.prod(Filtering(*axis).multiplications for axis in zip(taps, paired, strict=True))
    return TensorType(F32, (ceil_div(columns, width), terms * channels * width))


@operator("octavo.PackFloatWinograd", rule=_planes_rule)
def pack_float_winograd(filters: Array, *, paired: Sequence[bool], width: int) -> Array:
    """Transform filters that have two axes, in the layout of `FloatWinograd`."""
    (columns, channels, *taps), tiles = filters.shape, ceil_div(len(filters), width)
    planes = nested_planes(*(Filtering(*axis) for axis in zip(taps, paired, strict=True)))
    panels = np.pad(filters, [(0, -columns % width), *[(0, 0)] * 3]) if columns % width else filters
    panels = panels.reshape(tiles, width // LANES, LANES, channels, *taps)
    by_tap = np.ascontiguousarray(panels.transpose(4, 5, 0, 1, 3, 2))
    packed = weight_memory(by_tap[0, 0].nbytes * sum(map(len, planes))).view(F32).reshape(tiles, -1)
    ends = np.cumsum([len(terms) * channels * width for terms in planes])
    for terms, plane in zip(planes, np.split(packed, ends[:-1], axis=1), strict=True):
        results = plane.reshape(tiles, -1, len(terms), channels, LANES).transpose(2, 0, 1, 3, 4)
        for (down, across), result in zip(terms, results, strict=True):
            factors = [y * x for y in down.taps.values() for x in across.taps.values()]
            _combine([factors], [by_tap[i, j] for i in down.taps for j in across.taps], [result])
    return packed


def _taps_rule(filters: Value, zero_points: Value | None) -> TensorType:
    channels, *taps = filters.shape
    return TensorType(U8, (planned(FloatPanels(product(taps), channels).size),))


@operator("octavo.PackTaps", rule=_taps_rule)
def pack_taps(filters: Array, zero_points: Array | None) -> Array:
    """Return depthwise filters, less their zero points, as float panels with a row for each tap."""
    taps = filters.reshape(len(filters), -1).astype(np.float32)
    if zero_points is not None:
        taps -= zero_points.reshape(-1, 1)
    panels = np.pad(taps, [(0, -len(taps) % LANES), (0, 0)]).reshape(-1, LANES, taps.shape[1])
    packed = weight_memory(panels.nbytes)
    packed.view(np.float32)[:] = panels.swapaxes(1, 2).ravel()
    return packed


def _columns_rule(
    filters: Value, zero_points: Value | None, *, shifts: Sequence[int], depth: int, group: int
) -> TensorType:
    channels, _, height, width = filters.shape
    rows = len(shifts) * width * ceil_div(height, depth) + 1
    return TensorType(I32, (ceil_div(channels, group), rows, group))


@operator("octavo.PackTapColumns", rule=_columns_rule)
def pack_tap_columns(
    filters: Array, zero_points: Array | None, *, shifts: Sequence[int], depth: int, group: int
) -> Array:
    """Return depthwise filters, less their zero points, with `depth` rows in each 32 bits: four as
    int8, which they must fit, or two as int16. Each `group` of channels has
    `[shift][column][layer of rows][channel][depth]`, with the rows moved down by each of the
    `shifts`, and then each channel's sum."""
    taps, (channels, _, height, width) = centred(filters, zero_points)[:, 0], filters.shape
    groups = ceil_div(channels, group)
    shape = groups * group, len(shifts), width, round_up(height, depth)
    moved = np.zeros(shape, I8 if depth == 4 else I16)
    for i, shift in enumerate(shifts):
        moved[:channels, i, :, shift : shift + height] = taps.swapaxes(1, 2)
    sums = moved[:, 0].sum((1, 2), I32)
    words = np.column_stack([moved.view(I32).reshape(len(moved), -1), sums])
    return words.reshape(groups, group, -1).swapaxes(1, 2)


def _combine(
    transform: Sequence[Sequence[float]], terms: Iterable[Array], results: Iterable[Array]
) -> None:
    """Multiply by a small matrix, without BLAS: its threads would take longer to start."""
    for factors, result in zip(transform, results, strict=True):
        (factor, term), *others = [pair for pair in zip(factors, terms, strict=True) if pair[0]]
        np.multiply(term, factor, out=result)
        for factor, term in others:
            result += term if factor == 1 else term * factor
