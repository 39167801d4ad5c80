"""Choose one of Winograd's algorithms for a convolution, where it is as good and pays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from octavo.compiler.filters import centred
from octavo.compiler.lowering.gemm import Draft
from octavo.compiler.lowering.schedule import Schedule
from octavo.graph.dims import Index, ceil_div, product, round_up, typical
from octavo.jit.indices import min_size
from octavo.jit.targets.target import Target
from octavo.jit.values import LANES
from octavo.kernels.access import Access
from octavo.kernels.conv.minimal_filtering import Filtering
from octavo.kernels.conv.winograd_f32 import FloatWinograd, Patches
from octavo.kernels.conv.winograd_i16 import (
    FILTER_TRANSFORM,
    LIMIT,
    SIDE,
    Image,
    Winograd,
)
from octavo.kernels.either import Either
from octavo.kernels.gemm.im2col import WindowAxis
from octavo.ops.core.build import as_value, call
from octavo.ops.onnx.tensor.movement import reshaped
from octavo.runtime.kernel import Kernel
from octavo.runtime.plan import THREADS
from octavo.runtime.staging import always_at_run_time, at_run_time, multiple_at_run_time

# Transformed filters are eight times as large. Past this many, they save little time for the
# memory and the start-up that they take.
_MAX_FILTERS = 256 * 256
# Reading them takes as long as the products unless an image has a pixel for every so many.
_FILTERS_PER_PIXEL = 128
_MIN_CHANNELS, _MIN_PIXELS = 8, 100
# A thread has to multiply this many patches by a tile of them to repay reading it.
_MIN_SHARE, _MIN_SHARE_WITH_DOT = 8, 20
# Likewise for floats, whose code has a line for each term.
_MAX_FLOATS, _MAX_TERMS, _MIN_PATCHES = 2**21, 64, 32
# Transforming a value takes as long as this many multiply-adds.
_TRANSFORM_COST = 6
_BOTH_WAYS = np.kron(FILTER_TRANSFORM, FILTER_TRANSFORM).astype(np.float32)


def as_winograd(schedule: Schedule, direct: Draft, as_gemm: Callable[[], Kernel]) -> Kernel:
    """Return a kernel that is quicker than the GEMM if there is one, and otherwise that."""
    if direct.batch != (1,):
        return as_gemm()
    if direct.chain.anchor.op == "Conv":
        return _float(schedule, direct) or as_gemm()
    if not (kernel := _integer(schedule, direct)):
        return as_gemm()
    share = _MIN_SHARE_WITH_DOT if schedule.target.has_dot else _MIN_SHARE
    return Either(min_size(1, kernel.patch_tiles() // (share * THREADS)), kernel, as_gemm())


def _float(schedule: Schedule, direct: Draft) -> FloatWinograd | None:
    """The choice changes the rounding, so it depends on neither the target nor the threads."""
    rows, w = direct.source, direct.chain.anchor.operands[1]
    is_plain = w.is_constant and not direct.problem.narrow_weights
    if not is_plain or len(rows.axes) not in (1, 2) or len(rows.shape) > len(rows.axes) + 1:
        return None
    # An image of one axis gets a second, and one that stands alone gets a batch.
    axes: Any = (WindowAxis(1, 1, 1, 1, 0), *rows.axes)[-2:]
    shape: Any = _with_three_axes(rows.shape, len(rows.axes), 1)
    strides = _with_three_axes(rows.source.strides[1:], len(rows.axes), 0)
    down, across = (
        Filtering(axis.kernel, axis.stride == 1 < axis.kernel and typical(size) > axis.dilation)
        for axis, size in zip(axes, shape[1:], strict=True)
    )
    patches = Patches(
        Access(rows.source.pointer, strides), shape, rows.channels, axes, (down, across)
    )
    if not _pays(patches, direct):
        return None
    filters, tile = (
        reshaped(w, (*w.shape[:2], down.taps, across.taps)),
        replace(direct.tile, coarse=True),
    )
    weights = call(
        "octavo.PackFloatWinograd", filters, paired=(down.paired, across.paired), width=tile.width
    )
    blocks = patches.blocks(ceil_div(direct.section.n, tile.width))
    shared: Any = tuple(axis.shared() for axis in axes)
    patches = replace(
        patches,
        source=at_run_time(patches.source),
        shape=at_run_time(shape),
        channels=multiple_at_run_time(rows.channels, LANES),
        axes=shared,
    )
    return FloatWinograd(
        patches,
        tile.shared_n(direct.section.n),
        tile,
        schedule.view(weights).address,
        schedule.view(w).address,
        at_run_time(direct.section.epilogue),
        always_at_run_time(blocks),
    )


def _with_three_axes(sizes: Sequence[Index], windowed: int, missing: int) -> tuple[Index, ...]:
    """Put `missing` in for the images or the rows, if there are none."""
    return (*(sizes[:-windowed] or [missing]), *[missing] * (2 - windowed), *sizes[-windowed:])


def _pays(patches: Patches, direct: Draft) -> bool:
    channels, columns, terms = typical(patches.channels), direct.problem.n, sum(patches.depths)
    count = typical(product(patches.grid))
    if terms > _MAX_TERMS or terms * channels * columns > _MAX_FLOATS or count < _MIN_PATCHES:
        return False
    channels, columns = round_up(channels, LANES), round_up(columns, LANES)
    transforming = _TRANSFORM_COST * (terms * channels + len(patches.depths) * columns)
    multiplying = terms * typical(patches.channels) * columns
    return count * (multiplying + transforming) < direct.problem.m * direct.problem.k * columns


def _integer_pays(target: Target, image: Sequence[Index], channels: int, columns: int) -> bool:
    pixels = typical(product(image))
    if pixels < _MIN_PIXELS or channels * columns > min(_MAX_FILTERS, _FILTERS_PER_PIXEL * pixels):
        return False
    if not target.has_dot:
        return channels >= _MIN_CHANNELS
    # A byte dot product is twice as quick, so little of a vector or a patch may go to waste.
    covered = typical(product([round_up(size, SIDE) for size in image]))
    return channels >= LANES and 4 * pixels >= 3 * covered


def _integer(schedule: Schedule, direct: Draft) -> Winograd | None:
    node, patches = direct.chain.anchor, direct.source
    if not Winograd.supports(schedule.target, patches.axes):
        return None
    (x, w), zero_points = node.operands[:2], node.input(3)
    if not w.is_constant or (zero_points and not zero_points.is_constant):
        return None
    columns, channels = w.constant.shape[:2]
    if not _integer_pays(schedule.target, patches.shape[-2:], channels, columns):
        return None
    sizes = np.abs(centred(w.constant, zero_points.constant if zero_points else None))
    if (
        int(sizes.max()) * np.abs(_BOTH_WAYS).sum(1).max() > 32767
        or 255 * sizes.sum((1, 2, 3)).max() >= LIMIT
    ):
        return None
    shape: Any = (1, *patches.shape)[-3:]
    source = Access(patches.source.pointer, (0, *patches.source.strides[1:])[-3:])
    zero_point = schedule.view(node.input(2) or as_value(0, x.dtype)).address
    image = Image(shape, channels, source, (patches.axes[0], patches.axes[1]), zero_point)
    weights = schedule.view(call("octavo.PackWinograd", w, zero_points, transform=FILTER_TRANSFORM))
    return Winograd.of(schedule.target, image, columns, weights.address, direct.section.epilogue)
