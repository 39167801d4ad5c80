"""Padding and cropping, as slices of the input joined to it."""

from collections.abc import Sequence

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidValueError
from octavo.graph.assumptions import assume_not_negative, require_at_most, require_equal
from octavo.graph.dims import Dim, Size, maximum
from octavo.graph.expression import Expr, apply
from octavo.graph.nodes import Value, constant
from octavo.ops.core.axes import normalize_axes
from octavo.ops.core.build import compute, op
from octavo.ops.core.operands import check_choice, common_dtype
from octavo.ops.core.shorthand import count_to, scalar, zero_of
from octavo.ops.core.staged import Evaluate, carrying_sizes
from octavo.ops.core.table import composite
from octavo.ops.onnx.tensor.movement import reshaped, sliced


def _pad_by_data(
    run: Evaluate,
    data: Array,
    pads: Array,
    constant_value: Array | None = None,
    axes: Array | None = None,
    *,
    mode: str,
) -> Array:
    """Only the signs of the amounts are compiled in, so that one plan serves for all their sizes.
    Each is carried with 1 added, since a size of 1 would be compiled in."""
    amounts = constant(pads).integers()
    settings = {
        "signs": tuple((n > 0) - (n < 0) for n in amounts),
        "axes": None if axes is None else tuple(constant(axes).integers()),
        "mode": mode,
    }
    carriers = [carrying_sizes([abs(n) + 1]) for n in amounts if n]
    return run("octavo.PadBy", [data, constant_value, *carriers], settings, 1)[0]


@composite("octavo.PadBy")
def pad_by(
    data: Value,
    constant_value: Value | None,
    *carriers: Value,
    signs: Sequence[int],
    axes: Sequence[int] | None,
    mode: str,
) -> Value:
    sizes = (carrier.shape[1] - 1 for carrier in carriers)
    amounts = [sign and sign * next(sizes) for sign in signs]
    return op.Pad(data, amounts, constant_value, axes, mode=mode)


@composite("Pad", staged=_pad_by_data)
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
    """Split an amount of padding of either sign. One of the two parts is 0."""
    cropped = maximum(-amount, 0)
    return cropped, amount + cropped


def _folded(data: Value, axis: int, before: Size, after: Size, mode: str) -> Value:
    """Reflect or wrap by any amounts, which may pass the axis' length several times."""
    size = data.shape[axis]

    def source(position: Expr, before: Expr, period: Expr) -> Expr:
        phase = apply("mod", position - before, apply("max", period, 1))
        return phase if mode == "wrap" else apply("min", phase, period - phase)

    period = size if mode == "wrap" else maximum(2 * size - 2, 1)
    sources = compute(source, count_to(before + size + after, np.int64), before, period)
    return op.Gather(data, sources, axis=axis)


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
        spare = kept - (mode == "reflect") - maximum(before, after)
        if not assume_not_negative(spare):
            return _folded(data, axis, before, after, mode)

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
        backward = op.Slice(data, [-1], [-(2**63)], [axis], [-1])
        first = kept - 1 - length if leading else 1
        return sliced(backward, axis, first, first + length)

    leading = [] if before == 0 else [margin(before, leading=True)]
    trailing = [] if after == 0 else [margin(after, leading=False)]
    return op.Concat(*leading, data, *trailing, axis=axis)
