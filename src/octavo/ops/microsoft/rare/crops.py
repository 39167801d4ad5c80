"""TensorFlow's crop_and_resize, which converted detectors use."""

import numpy as np

from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import Size, product
from octavo.graph.expression import Expr, apply, where
from octavo.graph.nodes import Value, constant
from octavo.ops.core.build import as_value, call, compute, op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    count_to,
    expand,
    move_axis,
    require_rank,
    require_shape,
    widen_value,
)
from octavo.ops.core.table import composite
from octavo.ops.internal.interpolation import nearest_place
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import reshaped, sliced


def _taps(rois: Value, axis: int, size: Size, count: int, mode: str) -> tuple[Value, Value, Value]:
    """Return the pixels that each box reads along an axis, their weights, and whether each sample
    is inside the image. They broadcast to `[row tap, column tap, box, row, column]`."""
    length = cast_to(as_value(size), rois.dtype)
    start, end = (sliced(rois, 1, column, column + 1) for column in (axis, axis + 2))

    def position(start: Expr, end: Expr, length: Expr, number: Expr) -> Expr:
        last = length - 1
        if count == 1:
            return (start + end) * 0.5 * last
        between = start * last + number * ((end - start) * last / (count - 1))
        return where(apply("equal", number, count - 1), end * last, between)

    def pixel(position: Expr, length: Expr, tap: Expr) -> Expr:
        return nearest_place(position + (tap + 0.5 if mode == "nearest" else tap), length)

    def weight(position: Expr, tap: Expr) -> Expr:
        fraction = position - apply("floor", position)
        return tap + 1 if mode == "nearest" else where(tap > 0, fraction, 1 - fraction)

    def on_axis(x: Value, *leading: Size) -> Value:
        return reshaped(x, (*leading, *((1, x.shape[-1]) if axis else (x.shape[-1], 1))))

    positions = compute(position, start, end, length, np.arange(count, dtype=rois.dtype))
    positions = on_axis(positions, rois.shape[0])
    taps = on_axis(constant(np.arange(1 if mode == "nearest" else 2, dtype=rois.dtype)))
    taps = reshaped(taps, (*taps.shape, 1, 1, 1))
    inside = compute(lambda x, length: (x >= 0) & (x <= length - 1), positions, length)
    return compute(pixel, positions, length, taps), compute(weight, positions, taps), inside


@composite("com.microsoft.CropAndResize", WIDE_FLOATS)
def crop_and_resize(
    x: Value,
    rois: Value,
    batch_indices: Value,
    crop_size: Value,
    *,
    extrapolation_value: float = 0.0,
    mode: str = "bilinear",
) -> Value:
    """A box is top, left, bottom and right, from 0 at the first pixel to 1 at the last."""
    check_choice("mode", mode, ("bilinear", "nearest"))
    batch, channels, height, width = require_rank(x, 4, "the input")
    (boxes,) = require_rank(batch_indices, 1, "batch_indices")
    require_shape(rois, (boxes, 4), "rois")
    require_shape(crop_size, (2,), "crop_size")
    sizes = crop_size.integers()
    require_at_most(1, min(sizes), f"crop_size is {sizes}, but must be positive")
    pixels = batch * height * width
    require_at_most(1, pixels, "the images are empty")
    require_at_most(pixels, 2**31 - 1, f"the images have {pixels} pixels, which is too many")
    dtype, x, rois = x.dtype, widen_value(x), widen_value(rois)
    rows, row_weights, rows_inside = _taps(rois, 0, height, sizes[0], mode)
    columns, column_weights, columns_inside = _taps(rois, 1, width, sizes[1], mode)
    # Gathering the images' numbers checks them.
    images = reshaped(op.Gather(count_to(batch), batch_indices), (boxes, 1, 1))
    places = compute(
        lambda image, row, column, height, width: (image * height + row) * width + column,
        *(images, rows, columns, as_value(height, np.int32), as_value(width, np.int32)),
    )
    shape = (product(places.shape[:2]), boxes * product(sizes), 1)
    weights = expand(op.Mul(row_weights, column_weights), places.shape)
    tables = reshaped(places, shape), reshaped(weights, shape)
    source = reshaped(move_axis(x, 1, -1), (pixels, channels))
    y = reshaped(call("octavo.WeightedGather", source, *tables, axis=0), (boxes, *sizes, channels))
    inside = reshaped(op.And(rows_inside, columns_inside), (boxes, *sizes, 1))
    y = op.Where(inside, y, x.dtype.type(extrapolation_value))
    return move_axis(cast_to(y, dtype), -1, 1)
