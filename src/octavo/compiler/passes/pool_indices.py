"""MaxPool's second output, from a gather of each window and a reduction."""

from __future__ import annotations

from functools import reduce

import numpy as np

from octavo.compiler.rewriting import Uses
from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import Size, product
from octavo.graph.expression import Expr, apply, clip, where
from octavo.graph.nodes import Node, Value
from octavo.graph.primitives import extremes
from octavo.ops.core.build import as_value, call, compute, op
from octavo.ops.core.shorthand import along, count_to, flatten_from, transpose, widen
from octavo.ops.core.windows import window_of
from octavo.ops.onnx.nn.taps import tap_positions
from octavo.ops.onnx.tensor.movement import reshaped

# The gathered windows are this many times the result at most.
_MAX_TAPS = 64


def find_pool_indices(node: Node, _: Uses) -> list[Value] | None:
    if node.op != "MaxPool" or len(node.outputs) != 2:
        return None
    x, attributes = node.operands[0], node.attributes
    spatial, planes = x.shape[2:], product(x.shape[:2])
    window, area = window_of(spatial, attributes["kernel_shape"], attributes), product(spatial)
    if product(window.kernel) > _MAX_TAPS or area == 0:
        return None
    require_at_most(1, area, "the input is empty")
    axes = list(zip(tap_positions(window), spatial, strict=True))

    def flat(axes: list[tuple[Value, Size]]) -> Value:
        """Return the positions in a plane with its axes in this order, as [taps, outputs]."""
        place = as_value(0)
        for position, size in axes:
            place = compute(lambda p, i, n: p * n + clip(i, 0, n - 1), place, position, size)
        return flatten_from(place, 1)

    inside = reduce(op.And, (compute(lambda i, n: (i >= 0) & (i < n), *axis) for axis in axes))
    windows = op.Gather(reshaped(x, (planes, area)), flat(axes), axis=1)
    stored = flat(axes[:: -1 if attributes["storage_order"] else 1])

    def index(x: Expr, inside: Expr, stored: Expr, tap: Expr, first: Expr) -> Expr:
        x = widen(x)
        largest = apply("row_max", where(inside, x, extremes(x.dtype)[0]))
        found = inside & (apply("equal", x, largest) | ~apply("equal", x, x))
        best = apply("row_min", where(found, tap, _MAX_TAPS))
        return apply("row_max", where(apply("equal", tap, best), stored + first, -1))

    tables = (transpose(table, (1, 0)) for table in (flatten_from(inside, 1), stored))
    firsts = along(op.Mul(count_to(planes, np.int64), area), 0, 3)
    taps = count_to(product(window.kernel))
    indices = compute(index, transpose(windows, (0, 2, 1)), *tables, taps, firsts)
    return [
        call("MaxPool", x, **attributes | {"outputs": 1}),
        reshaped(indices, node.outputs[1].shape),
    ]
