"""Col2Im, which adds overlapping blocks back into an image."""

import math
from collections.abc import Sequence

from octavo.dtypes.elements import ANY
from octavo.graph.assumptions import equal_share, require_equal
from octavo.graph.dims import product
from octavo.graph.nodes import Value
from octavo.ops.core.build import as_value, op
from octavo.ops.core.shorthand import (
    expand,
    require_rank,
    transpose,
    widen_value,
    zero_of,
)
from octavo.ops.core.table import composite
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

    # Each element's place in the padded image, which ScatterND adds it to.
    places = as_value(0)
    for position, size, start in zip(
        tap_positions(window), padded, window.pads_before, strict=True
    ):
        places = op.Add(op.Mul(places, size), op.Add(position, start))
    count, planes = math.prod(window.kernel) * blocks, batch * channels
    updates = transpose(reshaped(widen_value(x), (planes, count)), (1, 0))
    zeros = expand(zero_of(updates.dtype), (product(padded), planes))
    sums = op.ScatterND(zeros, reshaped(places, (count, 1)), updates, reduction="add")
    y = reshaped(transpose(sums, (1, 0)), (batch, channels, *padded))
    for axis, (start, size) in enumerate(zip(window.pads_before, image, strict=True), 2):
        y = sliced(y, axis, start, start + size)
    return cast_to(y, x.dtype)
