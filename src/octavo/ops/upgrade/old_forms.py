"""What older opsets could say and today's cannot. `.octavo` files name these, so they are fixed."""

import numpy as np

from octavo.graph.nodes import Value, constant
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.build import call, op
from octavo.ops.core.shorthand import flatten_from
from octavo.ops.core.table import composite
from octavo.ops.onnx.tensor.movement import reshaped


@composite("octavo.AlignAt")
def align_at(a: Value, b: Value, *, axis: int) -> Value:
    """`b`, shaped so that it broadcasts against `a` starting at an axis."""
    start = axis + a.ndim if axis < 0 else axis
    return reshaped(b, [*b.shape, *[1] * (a.ndim - start - b.ndim)])


@composite("octavo.OverTrailingAxes")
def over_trailing_axes(x: Value, *, operator: str, axis: int) -> Value:
    """Softmax or one of its kin over all the axes from `axis` on, taken together."""
    rows = flatten_from(x, normalize_axis(axis, x.ndim))
    return reshaped(call(operator, rows, axis=-1), x.shape)


@composite("octavo.ResizeFromCorner")
def resize_from_corner(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    """Upsample, and the first Resize: `nearest` rounds down to grow and up to shrink."""
    common = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    if mode == "nearest" and (scales.constant < 1).any():
        x = op.Resize(x, None, np.minimum(scales.constant, 1), nearest_mode="ceil", **common)
        scales = constant(np.maximum(scales.constant, 1))
    return op.Resize(x, None, scales, nearest_mode="floor", **common)


@composite("octavo.PerChannel")
def per_channel(x: Value, per_group: Value) -> Value:
    """A parameter of each group, repeated for each of its channels."""
    (groups,), channels = per_group.shape, x.shape[1]
    repeated = op.Expand(op.Reshape(per_group, [groups, 1]), [groups, channels // groups])
    return op.Reshape(repeated, [channels])
