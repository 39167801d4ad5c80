"""Col2Im, which adds overlapping blocks back into an image."""

import math
from collections.abc import Sequence

import numpy as np

from octavo.dtypes.elements import ANY, Array
from octavo.graph.assumptions import equal_share, require_equal
from octavo.graph.dims import product
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.build import as_value, call, op
from octavo.ops.core.operands import single_size
from octavo.ops.core.shorthand import along, require_rank, widen_value
from octavo.ops.core.table import composite, operator
from octavo.ops.core.windows import window_attributes, window_of
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.nn.taps import tap_positions
from octavo.ops.onnx.tensor.movement import reshaped, sliced


@composite("Col2Im", ANY - {"object"})
def columns_to_image(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    attributes = window_attributes(locals())
    (batch, rows, blocks), image = require_rank(x, 3, "the input"), image_shape.sizes()
    window = window_of(tuple(image), block_shape.sizes(), attributes)
    problem = f"an input {list(x.shape)} is not {list(window.output)} blocks of {window.kernel}"
    channels = equal_share(rows, math.prod(window.kernel), problem)
    require_equal(blocks, product(window.output), problem)
    padded = [
        n + a + b for n, a, b in zip(image, window.pads_before, window.pads_after, strict=True)
    ]

    # Where each row of each tap starts in the padded image.
    *outer, _ = tap_positions(window)
    taps, (*lines, width) = math.prod(window.kernel), window.output
    starts = as_value(0)
    for position, size, start in zip(outer, padded[1:], window.pads_before, strict=False):
        starts = op.Mul(op.Add(starts, op.Add(position, start)), size)
    reach = np.arange(taps) % window.kernel[-1] * window.dilations[-1]
    starts = op.Add(starts, along(as_value(reach), 0, 1 + len(padded)))
    count = taps * product(lines)
    sums = call(
        "octavo.OverlapAdd",
        reshaped(widen_value(x), (batch * channels, count, width)),
        reshaped(starts, (count,)),
        product(padded),
        step=window.strides[-1],
    )
    y = reshaped(sums, (batch, channels, *padded))
    for axis, (start, size) in enumerate(zip(window.pads_before, image, strict=True), 2):
        y = sliced(y, axis, start, start + size)
    return cast_to(y, x.dtype)


def _overlap_rule(rows: Value, starts: Value, size: Value, *, step: int) -> TensorType:
    return TensorType(rows.dtype, (rows.shape[0], single_size(size, "size")))


@operator("octavo.OverlapAdd", rule=_overlap_rule)
def overlap_add(rows: Array, starts: Array, size: Array, *, step: int) -> Array:
    """Add each of `rows[plane]` to a plane of zeros, from its start on and `step` apart."""
    sums = np.zeros((len(rows), size.item()), rows.dtype)
    places = starts[:, None] + step * np.arange(rows.shape[2])
    np.add.at(sums.T, places, rows.transpose(1, 2, 0))
    return sums
