"""Padding and cropping, as slices of the input joined to it."""

from operator import index

import numpy as np

from octavo.errors import InvalidValueError
from octavo.graph.assumptions import require_at_most, require_equal
from octavo.graph.dims import Dim, Size, maximum, typical
from octavo.graph.nodes import Value
from octavo.ops.core.axes import normalize_axes
from octavo.ops.core.build import op
from octavo.ops.core.operands import check_choice, common_dtype
from octavo.ops.core.shorthand import scalar, zero_of
from octavo.ops.core.table import composite
from octavo.ops.onnx.tensor.movement import reshaped, sliced


@composite("Pad")
def pad(
    data: Value,
    pads: Value,
    constant_value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    check_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    chosen = normalize_axes(axes.integers() if axes else range(data.ndim), data.ndim)
    amounts = pads.sizes()
    if len(amounts) != 2 * len(chosen):
        raise InvalidValueError(
            f"pads {amounts} must have two entries for each of {len(chosen)} axes"
        )
    fill = zero_of(data.dtype)
    if constant_value and 0 not in constant_value.shape:
        common_dtype(data, constant_value)
        fill = scalar(constant_value, "constant_value")
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        data = _pad_axis(data, axis, before, after, mode, fill)
    return data


@composite("CenterCropPad")
def center_crop_pad(input_data: Value, shape: Value, *, axes: list[int] | None = None) -> Value:
    data = input_data
    chosen = normalize_axes(range(data.ndim) if axes is None else axes, data.ndim)
    require_equal(len(shape.sizes()), len(chosen), f"shape must have {len(chosen)} entries")
    for axis, target in zip(chosen, shape.sizes(), strict=True):
        require_at_most(0, target, f"shape {shape.sizes()} has a negative dimension")
        added, cropped = (maximum(sign * (target - data.shape[axis]), 0) for sign in (1, -1))
        data = sliced(data, axis, cropped // 2, cropped // 2 + target - added)
        data = _pad_axis(
            data, axis, added // 2, added - added // 2, "constant", zero_of(data.dtype)
        )
        data = reshaped(data, _with_size(data, axis, target))
    return data


def _with_size(data: Value, axis: int, size: Size) -> list[Size]:
    return [*data.shape[:axis], size, *data.shape[axis + 1 :]]


def _cropped_and_added(amount: Size) -> tuple[Size, Size]:
    """Split an amount of padding by the sign that it ordinarily has."""
    parts = (-amount, 0) if typical(amount) < 0 else (0, amount)
    require_at_most(0, sum(parts), f"the padding {amount} changes sign")
    return parts


def _pad_axis(data: Value, axis: int, before: Size, after: Size, mode: str, fill: Value) -> Value:
    size = data.shape[axis]
    total = before + size + after
    require_at_most(
        0, total, f"pads {before} and {after} remove more than all {size} of axis {axis}"
    )
    (head, before), (tail, after) = _cropped_and_added(before), _cropped_and_added(after)
    if not isinstance(kept := size - head - tail, Dim) and kept < 0 and mode == "constant":
        return op.Expand(fill, _with_size(data, axis, total))
    problem = f"axis {axis} of shape {list(data.shape)} leaves nothing to pad from"
    require_at_most(0, kept, problem)
    data = sliced(data, axis, head, size - tail)
    if before == after == 0:
        return data
    if mode != "constant":
        require_at_most(1, kept, problem)
    if mode in ("reflect", "wrap"):
        available = kept - (mode == "reflect")
        if not any(isinstance(n, Dim) for n in (kept, before, after)) and (
            max(before, after) > available
        ):
            period = index(kept) if mode == "wrap" else max(2 * index(kept) - 2, 1)
            phases = np.arange(-index(before), index(kept + after), dtype=np.int64) % period
            sources = phases if mode == "wrap" else np.minimum(phases, period - phases)
            return op.Gather(data, sources, axis=axis)
        require_at_most(maximum(before, after), available, problem)

    def margin(length: Size, *, leading: bool) -> Value:
        shape = _with_size(data, axis, length)
        if mode == "constant":
            return op.Expand(fill, shape)
        if mode == "edge":
            first = 0 if leading else kept - 1
            return op.Expand(sliced(data, axis, first, first + 1), shape)
        if mode == "wrap":
            first = kept - length if leading else 0
            return sliced(data, axis, first, first + length)
        first = 1 if leading else kept - 1 - length
        forward = sliced(data, axis, first, first + length)
        return op.Slice(forward, [-1], [-(2**63)], [axis], [-1])

    leading = [] if before == 0 else [margin(before, leading=True)]
    trailing = [] if after == 0 else [margin(after, leading=False)]
    return op.Concat(*leading, data, *trailing, axis=axis)
