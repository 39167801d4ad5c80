"""Choose the Winograd kernel for a convolution, where it is exact and pays."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from octavo.compiler.filters import centred
from octavo.compiler.lowering.gemm import Draft
from octavo.compiler.lowering.schedule import Schedule
from octavo.graph.dims import product, typical
from octavo.jit.values import LANES
from octavo.kernels.access import Access
from octavo.kernels.conv.winograd import FILTER_TRANSFORM, LIMIT, Winograd
from octavo.ops.core.build import as_value, call
from octavo.runtime.staging import at_run_time, multiple_at_run_time

# Transformed filters are eight times as large. Past this many, they save little time for the
# memory and the start-up that they take.
_MOST_FILTERS = 128 * 128
_FEWEST_CHANNELS, _FEWEST_PIXELS = 8, 100
_BOTH_WAYS = np.kron(FILTER_TRANSFORM, FILTER_TRANSFORM).astype(np.float32)


def as_winograd(schedule: Schedule, direct: Draft) -> Winograd | None:
    """Return a kernel that gives the same results as a GEMM, if there is a quicker one."""
    node, patches = direct.chain.anchor, direct.source
    suits = node.op == "ConvInteger" and direct.batch == (1,)
    if not suits or not Winograd.supports(schedule.target, patches.axes):
        return None
    (x, w), zero_points = node.operands[:2], node.input(3)
    if not w.is_constant or (zero_points and not zero_points.is_constant):
        return None
    columns, channels = w.constant.shape[:2]
    pixels = typical(product(patches.shape[-2:]))
    if channels < _FEWEST_CHANNELS or channels * columns > _MOST_FILTERS or pixels < _FEWEST_PIXELS:
        return None
    sizes = np.abs(centred(w.constant, zero_points.constant if zero_points else None))
    if (
        int(sizes.max()) * np.abs(_BOTH_WAYS).sum(1).max() > 32767
        or 255 * sizes.sum((1, 2, 3)).max() >= LIMIT
    ):
        return None
    shape: Any = (1, *patches.shape)[-3:]
    source = Access(patches.source.pointer, (0, *patches.source.strides[1:])[-3:])
    axes: Any = tuple(replace(axis, size=at_run_time(axis.size)) for axis in patches.axes)
    zero_point = schedule.view(node.input(2) or as_value(0, x.dtype)).address
    weights = schedule.view(
        call("octavo.PackWinograd", w, zero_points, transform=FILTER_TRANSFORM)
    ).address
    widths = multiple_at_run_time(channels, LANES), multiple_at_run_time(columns, LANES)
    return Winograd(
        at_run_time(shape),
        *widths,
        at_run_time(source),
        axes,
        zero_point,
        weights,
        at_run_time(direct.section.epilogue),
    )
