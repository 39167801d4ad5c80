"""Max pooling over regions, which RoiAlign has replaced."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.operands import widened
from octavo.ops.core.shorthand import WIDE_FLOATS, constants, require_rank, require_shape
from octavo.ops.core.table import operator
from octavo.ops.core.windows import per_axis
from octavo.ops.onnx.nn.roi_align import images_of


def _max_roi_pool_rule(
    x: Value, rois: Value, *, pooled_shape: Sequence[int], **_: Any
) -> TensorType:
    count = require_rank(rois, 2, "rois")[0]
    require_shape(rois, (count, 5), "rois")
    bins = per_axis(pooled_shape, 2, 1, "pooled_shape")
    return TensorType(x.dtype, (count, require_rank(x, 4, "X")[1], *bins))


def _whole_bins(first: int, last: int, bins: int) -> list[slice]:
    edges = np.arange(bins + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / bins)
    return [
        slice(max(first + math.floor(low), 0), max(first + math.ceil(high), 0))
        for low, high in itertools.pairwise(edges)
    ]


@operator("MaxRoiPool", WIDE_FLOATS, rule=_max_roi_pool_rule)
def max_roi_pool(
    x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Array:
    y = np.zeros(_max_roi_pool_rule(*constants(x, rois), pooled_shape=pooled_shape).shape, x.dtype)
    scaled = widened(rois[:, 1:]) * spatial_scale
    corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(np.int64).tolist()
    channels_last = np.ascontiguousarray(np.moveaxis(widened(x), 1, -1))
    for result, image, box in zip(y, images_of(channels_last, rois[:, 0]), corners, strict=True):
        rows, columns = map(_whole_bins, box[1::-1], box[:1:-1], pooled_shape)
        span = slice(columns[0].start, columns[-1].stop)
        if not (bands := [(i, b) for i, row in enumerate(rows) if (b := image[row, span]).size]):
            continue
        filled = [i for i, _ in bands]
        maxima = np.stack([band.max(axis=0) for _, band in bands], axis=1)
        for j, column in enumerate(columns):
            if (part := maxima[column.start - span.start : column.stop - span.start]).size:
                result[:, filled, j] = part.max(axis=0).T
    return y
