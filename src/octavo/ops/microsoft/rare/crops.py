"""TensorFlow's crop_and_resize, which converted detectors use."""

import numpy as np

from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import Size
from octavo.graph.expression import Expr, apply, where
from octavo.graph.nodes import Value
from octavo.ops.core.build import as_value, compute, op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.shorthand import expand, move_axis, require_rank, require_shape
from octavo.ops.core.table import composite
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import reshaped, sliced


def _samples(rois: Value, axis: int, size: Size, count: int) -> tuple[Value, Value]:
    """Return where each box is sampled along an axis, and whether that is inside the image.

    They are shaped to broadcast to `[box, row, column, channel]`. What is outside is moved to 0.
    """
    last = cast_to(as_value(size - 1), rois.dtype)
    start, end = (sliced(rois, 1, column, column + 1) for column in (axis, axis + 2))

    def position(start: Expr, end: Expr, last: Expr, number: Expr) -> Expr:
        if count == 1:
            return (start + end) * 0.5 * last
        between = start * last + number * ((end - start) * last / (count - 1))
        return where(apply("equal", number, count - 1), end * last, between)

    places = compute(position, start, end, last, np.arange(count, dtype=rois.dtype))
    places = reshaped(places, (rois.shape[0], *((1, count) if axis else (count, 1)), 1))
    inside = compute(lambda place, last: (place >= 0) & (place <= last), places, last)
    return compute(lambda place, inside: where(inside, place, 0), places, inside), inside


@composite("com.microsoft.CropAndResize", frozenset({"float32", "float64"}))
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
    _, _, height, width = require_rank(x, 4, "the input")
    (boxes,) = require_rank(batch_indices, 1, "batch_indices")
    require_shape(rois, (boxes, 4), "rois")
    require_shape(crop_size, (2,), "crop_size")
    sizes = crop_size.integers()
    require_at_most(1, min(sizes), f"crop_size is {sizes}, but must be positive")
    rows, rows_inside = _samples(rois, 0, height, sizes[0])
    columns, columns_inside = _samples(rois, 1, width, sizes[1])
    pixels, images = move_axis(x, 1, -1), reshaped(batch_indices, (boxes, 1, 1, 1))

    def at(row: Value, column: Value) -> Value:
        parts = (expand(cast_to(v, np.int64), (boxes, *sizes, 1)) for v in (images, row, column))
        return op.GatherND(pixels, op.Concat(*parts, axis=3))

    def between(low: Value, high: Value, place: Value) -> Value:
        return compute(lambda a, b, at: a + (b - a) * (at - apply("floor", at)), low, high, place)

    if mode == "nearest":
        y = at(*(compute(lambda x: apply("floor", x + 0.5), place) for place in (rows, columns)))
    else:
        left, right = op.Floor(columns), op.Ceil(columns)
        top, bottom = (
            between(at(row, left), at(row, right), columns)
            for row in (op.Floor(rows), op.Ceil(rows))
        )
        y = between(top, bottom, rows)
    y = op.Where(op.And(rows_inside, columns_inside), y, x.dtype.type(extrapolation_value))
    return move_axis(y, -1, 1)
