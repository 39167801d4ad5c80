"""Pool one axis at a time, where the kernel's vectors of channels would be mostly empty."""

from __future__ import annotations

from octavo.compiler.fusion import has_trait
from octavo.compiler.rewriting import Uses
from octavo.graph.dims import product
from octavo.graph.nodes import Node, Value
from octavo.jit.values import LANES
from octavo.ops.core.build import call
from octavo.ops.core.shorthand import transpose, widen_value
from octavo.ops.core.table import Trait
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import reshaped


def pool_by_axes(node: Node, _: Uses) -> Value | None:
    """A window is a box, so its maximum or mean is that of its lines. While one axis is pooled the
    others serve as channels. That also covers three axes, which the kernel does not take."""
    has_window = has_trait(node, Trait.POOL) and "kernel_shape" in node.attributes
    if not has_window or len(node.outputs) > 1:
        return None
    x, attributes = node.operands[0], node.attributes
    rank, channels = x.ndim - 2, x.shape[1]
    has_few_channels = isinstance(channels, int) and channels <= LANES // 4
    if rank < 2 or not (rank > 2 or has_few_channels):
        return None
    if node.op != "MaxPool" and max(attributes["dilations"] or [1]) > 1:
        return None  # One dilated axis changes what the others count of their padding.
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
