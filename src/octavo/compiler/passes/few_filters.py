"""Give each tap a filter of its own, where a convolution has too few filters to fill a vector.

The last layer of an image model has one to three. Its taps along the last axes become channels,
and the output is the sum of those, each shifted by its tap.
"""

from __future__ import annotations

import math
import operator
from functools import reduce

import numpy as np

from octavo.compiler.rewriting import Uses
from octavo.graph.dims import Dim, ceil_div
from octavo.graph.nodes import Node, Value
from octavo.jit.values import LANES
from octavo.ops.core.build import call, compute
from octavo.ops.core.shorthand import expand, transpose
from octavo.ops.core.windows import window_of
from octavo.ops.onnx.tensor.movement import reshaped, sliced

# Each shifted tap is an operand of one elementwise step.
_MAX_TAPS = 16
# What storing and adding one element costs, in vector multiplications.
_SHIFT_COST = 3


def spread_taps(node: Node, _: Uses) -> Value | None:
    """The convolution must have lost its bias to `canonicalize`."""
    if node.op not in ("Conv", "ConvInteger") or node.attributes["group"] != 1:
        return None
    x, w, zero_points = *node.operands[:2], node.input(3)
    if not w.is_constant or w.dtype == np.float64 or any(isinstance(n, Dim) for n in w.shape):
        return None
    if (node.op == "Conv" and node.input(2)) or not (count := _axes_to_spread(w)):
        return None
    window = window_of(x.shape[2:], w.shape[2:], node.attributes)
    if set(window.strides) != {1}:
        return None
    (filters, channels), first, taps = w.shape[:2], w.ndim - count, window.kernel[-count:]
    total = math.prod(taps) * filters
    by_tap = transpose(w, (*range(first, w.ndim), *range(first)))
    w = reshaped(by_tap, (total, channels, *window.kernel[:-count], *[1] * count))
    if zero_points and zero_points.shape == (filters,):
        zero_points = reshaped(expand(zero_points, (*taps, filters)), (total,))
    others = [node.input(2), zero_points] if node.op == "ConvInteger" else []
    pads = [*window.pads_before, *window.pads_after]
    products = call(node.op, x, w, *others, pads=pads, dilations=window.dilations)
    products.producer.name = node.name

    def shifted(number: int, tap: tuple[int, ...]) -> Value:
        part = sliced(products, 1, number * filters, (number + 1) * filters)
        for axis, position in enumerate(tap, first):
            start = position * window.dilations[axis - 2]
            part = sliced(part, axis, start, start + window.output[axis - 2])
        return part

    parts = [shifted(number, tap) for number, tap in enumerate(np.ndindex(taps))]
    return compute(lambda *terms: reduce(operator.add, terms), *parts)


def _axes_to_spread(w: Value) -> int:
    """Return how many of the last axes should lose their taps, to save a third of the work."""
    filters, *window = map(operator.index, w.shape)
    # One instruction takes four bytes of a window.
    depth = math.prod(window) * w.dtype.itemsize / 4

    def cost(count: int) -> float:
        taps = math.prod(window[len(window) - count :])
        if not 1 < taps <= _MAX_TAPS:
            return math.inf
        return ceil_div(filters * taps, LANES) * depth / taps + _SHIFT_COST * filters * taps

    best = min(range(1, len(window)), key=cost)
    return best if 0 < filters < LANES and 1.5 * cost(best) < depth else 0
