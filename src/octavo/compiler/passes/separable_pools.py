"""Pool one axis at a time, where the kernel's vectors of channels would be mostly empty."""

from __future__ import annotations

import numpy as np

from octavo.compiler.fusion import has_trait
from octavo.compiler.rewriting import Uses
from octavo.graph.dims import product
from octavo.graph.nodes import Node, Value
from octavo.jit.values import LANES
from octavo.ops.core.build import call, op
from octavo.ops.core.shorthand import transpose, widen_value
from octavo.ops.core.table import Trait
from octavo.ops.core.windows import window_of
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import reshaped

# Up to this many taps, one elementwise step reads them all quicker than three pools do.
_MAX_TAPS = 8


def pool_by_axes(node: Node, _: Uses) -> Value | None:
    """A window is a box, so its maximum or mean is that of its lines. While one axis is pooled the
    others serve as channels. That also covers three axes, which the kernel does not take."""
    has_window = has_trait(node, Trait.POOL) and "pads" in node.attributes
    if not has_window or len(node.outputs) > 1:
        return None
    x, attributes = node.operands[0], node.attributes
    rank, channels = x.ndim - 2, x.shape[1]
    has_few_channels = isinstance(channels, int) and channels <= LANES // 4
    if rank < 2 or not (rank > 2 or has_few_channels):
        return None
    if node.op != "MaxPool" and max(attributes["dilations"] or [1]) > 1:
        return None  # One dilated axis changes what the others count of their padding.
    if node.op == "MaxPool" and rank > 2 and (taps := _taps_inside(node)):
        return op.Max(*taps)
    y = widen_value(x)
    for axis in range(rank):
        own = {
            name: attributes[name] and attributes[name][axis::rank]
            for name in ("kernel_shape", "strides", "dilations", "pads")
        }
        before, length, after = y.shape[: axis + 2], y.shape[axis + 2], y.shape[axis + 3 :]
        if after:
            lines = transpose(reshaped(y, (product(before), length, product(after))), (0, 2, 1))
            lines = transpose(call(node.op, lines, **attributes | own), (0, 2, 1))
        else:
            lines = call(node.op, reshaped(y, (1, product(before), length)), **attributes | own)
        y = reshaped(lines, (*before, node.outputs[0].shape[axis + 2], *after))
    return cast_to(y, x.dtype)


def _taps_inside(node: Node) -> list[Value]:
    """Return what each tap reads, if there are few taps and none ever lies in padding."""
    x, attributes = node.operands[0], node.attributes
    has_padding = attributes["auto_pad"].startswith("SAME") or any(attributes["pads"] or ())
    if has_padding or attributes["ceil_mode"] or product(attributes["kernel_shape"]) > _MAX_TAPS:
        return []
    window, taps = window_of(x.shape[2:], attributes["kernel_shape"], attributes), []
    for tap in np.ndindex(window.kernel):
        starts = [i * dilation for i, dilation in zip(tap, window.dilations, strict=True)]
        spans = zip(starts, window.output, window.strides, strict=True)
        ends = [start + (count - 1) * stride + 1 for start, count, stride in spans]
        part = op.Slice(x, starts, ends, list(range(2, x.ndim)), list(window.strides))
        taps.append(reshaped(part, node.outputs[0].shape))
    return taps
