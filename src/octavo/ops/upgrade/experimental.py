"""ONNX's experimental operators. Opset 10 dropped them, but old exports have them."""

from collections.abc import Sequence

import numpy as np

from octavo.dtypes.elements import FLOATS
from octavo.graph.assumptions import require_at_most, require_equal
from octavo.graph.expression import Expr, apply
from octavo.graph.nodes import Value, constant
from octavo.ops.core.build import compute, op
from octavo.ops.core.shorthand import WIDE_FLOATS, along, require_rank, widen
from octavo.ops.core.table import composite, elementwise
from octavo.ops.core.windows import per_axis
from octavo.ops.onnx.nn.activations import softplus
from octavo.ops.onnx.tensor.movement import sliced


@elementwise("Affine", FLOATS)
def affine(x: Expr, *, alpha: float = 1.0, beta: float = 0.0) -> Expr:
    return x * alpha + beta


@elementwise("Scale", FLOATS)
def scaled(x: Expr, *, scale: float = 1.0) -> Expr:
    return x * scale


@elementwise("ScaledTanh", FLOATS)
def scaled_tanh(x: Expr, *, alpha: float = 1.0, beta: float = 1.0) -> Expr:
    return apply("tanh", x * beta) * alpha


@elementwise("ParametricSoftplus", FLOATS)
def parametric_softplus(x: Expr, *, alpha: float = 1.0, beta: float = 1.0) -> Expr:
    return softplus(x * beta) * alpha


@composite("ImageScaler", WIDE_FLOATS)
def image_scaler(x: Value, *, bias: Sequence[float] = (), scale: float = 1.0) -> Value:
    channels = require_rank(x, 4, "the input")[1]
    if bias:
        require_equal(channels, len(bias), f"{len(bias)} biases do not suit {channels} channels")
    biases = along(constant(np.array(bias or [0], np.float32)), 1, 4)
    return compute(
        lambda x, b: (widen(x) * scale + b.cast(widen(x).dtype)).cast(x.dtype), x, biases
    )


@composite("Crop")
def crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """`border` is left, top, right and bottom. `scale` is the height and width to keep."""
    require_rank(x, 4, "the input")
    left, top, right, bottom = per_axis(border, 4, 0, "border")
    for axis, start, margin in ((2, top, bottom), (3, left, right)):
        size = x.shape[axis]
        stop = start + per_axis(scale, 2, 0, "scale")[axis - 2] if scale else size - margin
        problem = f"the crop does not fit in axis {axis} of shape {list(x.shape)}"
        require_at_most(start + margin, size, problem)
        require_at_most(stop, size, problem)
        x = sliced(x, axis, start, stop)
    return x


@composite("DynamicSlice")
def dynamic_slice(data: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return op.Slice(data, starts, ends, axes)
