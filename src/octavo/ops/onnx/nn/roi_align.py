"""RoiAlign: pooling over boxes."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidIndexError, InvalidValueError
from octavo.graph.assumptions import require_at_most
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.operands import check_choice, widened
from octavo.ops.core.shorthand import WIDE_FLOATS, constants, require_rank, require_shape
from octavo.ops.core.table import operator
from octavo.ops.core.windows import per_axis
from octavo.ops.onnx.tensor.gathering import check_index_dtype

_TRANSFORMATIONS = ("half_pixel", "output_half_pixel")
_MAX_SAMPLES = 1024


def images_of(x: Array, batch_indices: Array) -> Iterator[Array]:
    if not ((batch_indices >= 0) & (batch_indices < len(x))).all():
        raise InvalidIndexError(f"a region's batch index must be from 0 to {len(x) - 1}")
    return (x[number] for number in batch_indices.astype(np.intp))


def _roi_align_rule(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> TensorType:
    check_choice("mode", mode, ("avg", "max"))
    check_choice("the coordinates' mode", coordinate_transformation_mode, _TRANSFORMATIONS)
    if not 0 <= sampling_ratio <= _MAX_SAMPLES:
        raise InvalidValueError(f"sampling_ratio must be from 0 to {_MAX_SAMPLES}")
    check_index_dtype(batch_indices)
    for size in require_rank(x, 4, "X")[2:]:
        require_at_most(1, size, "the image is empty, so it cannot be sampled")
    (count,) = require_rank(batch_indices, 1, "batch_indices")
    require_shape(rois, (count, 4), "rois")
    bins = per_axis((output_height, output_width), 2, 1, "the output's height and width")
    return TensorType(x.dtype, (count, x.shape[1], *bins))


def _bin_taps(start: Any, length: Any, bins: int, samples: int, size: int) -> tuple[Array, Array]:
    """Return pixels and weights `[bins, 2 * samples]`: each sample reads two neighbours."""
    step = length / bins
    samples = samples or max(math.ceil(step), 0)
    within = (np.arange(samples, dtype=step.dtype) + 0.5) * step / max(samples, 1)
    points = (start + np.arange(bins, dtype=step.dtype) * step)[:, None] + within
    inside = (points >= -1) & (points <= size)
    fraction, low = np.modf(np.nan_to_num(points).clip(0, size - 1))
    pixels = np.hstack([low, np.minimum(low + 1, size - 1)]).astype(np.intp)
    return pixels, np.hstack([(1 - fraction) * inside, fraction * inside])


def _averaging_matrix(pixels: Array, weights: Array) -> tuple[slice, Array]:
    """Return the span of pixels that the bins read, and each bin's weights over it."""
    first, stop = pixels.min(), pixels.max() + 1
    matrix = np.zeros((len(pixels), stop - first), weights.dtype)
    np.add.at(matrix, (np.arange(len(pixels))[:, None], pixels - first), weights)
    return slice(first, stop), matrix / (pixels.shape[1] // 2)


@operator("RoiAlign", WIDE_FLOATS, rule=_roi_align_rule)
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    """As in ONNX's reference, `max` is over the weighted neighbours of the samples."""
    attributes = {k: v for k, v in locals().items() if k not in ("x", "rois", "batch_indices")}
    shape = _roi_align_rule(*constants(x, rois, batch_indices), **attributes).shape
    transformation, bins = coordinate_transformation_mode, (output_height, output_width)
    corners = widened(rois) * spatial_scale - (0.5 if transformation == "half_pixel" else 0)
    starts, lengths = corners[:, 1::-1], corners[:, :1:-1] - corners[:, 1::-1]
    if transformation != "half_pixel":
        lengths = np.maximum(lengths, 1)
    y = np.zeros(shape, x.dtype)
    for i, image in enumerate(images_of(widened(x), batch_indices)):
        rows, columns = map(
            _bin_taps, starts[i], lengths[i], bins, [sampling_ratio] * 2, x.shape[2:]
        )
        if not rows[0].size or not columns[0].size:
            continue
        if mode == "avg":
            (height, down), (width, across) = _averaging_matrix(*rows), _averaging_matrix(*columns)
            y[i] = down @ image[:, height, width] @ across.T
        else:
            read = image[:, rows[0][..., None, None], columns[0]]
            y[i] = (read * np.multiply.outer(rows[1], columns[1])).max(axis=(2, 4))
    return y
