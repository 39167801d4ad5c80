"""Resize, one axis at a time, with places and weights that are expressions of the position."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import index
from typing import Any, NamedTuple

import numpy as np

from octavo.dtypes.elements import Array, Element, is_float, is_integer
from octavo.errors import InvalidTypeError, InvalidValueError
from octavo.graph.assumptions import may_guess, require_at_most, require_equal
from octavo.graph.dims import Dim, Size, ceil_div, maximum, typical
from octavo.graph.expression import Expr, apply, literal, quantize, where
from octavo.graph.nodes import Value
from octavo.ops.core.axes import normalize_axes
from octavo.ops.core.build import as_value, call, compute, op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.shorthand import (
    along,
    constants,
    count_to,
    expand,
    flatten_from,
    require_shape,
    widen_value,
    zero_of,
)
from octavo.ops.core.staged import Evaluate, carrying_sizes
from octavo.ops.core.table import composite
from octavo.ops.internal.interpolation import LONGEST_AXIS, nearest_place
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import require_dimensions, reshaped

Attributes = Mapping[str, Any]


class _Geometry(NamedTuple):
    """An output position, the axis' length before and after, the scale, and the region's ends."""

    position: Expr
    before: Expr
    after: Expr
    scale: Expr
    start: Expr
    end: Expr


def _half_pixel(g: _Geometry) -> Expr:
    return (g.position + 0.5) / g.scale - 0.5


def _cropped(g: _Geometry) -> Expr:
    span = (g.end - g.start) * (g.before - 1)
    return g.start * (g.before - 1) + where(
        g.after > 1, g.position * span / (g.after - 1), span / 2
    )


COORDINATES: dict[str, Callable[[_Geometry], Expr]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda g: (g.before - g.after / g.scale) / 2 + _half_pixel(g),
    "pytorch_half_pixel": lambda g: where(g.after > 1, _half_pixel(g), 0),
    "align_corners": lambda g: g.position * (g.before - 1) / apply("max", g.after - 1, 1),
    "asymmetric": lambda g: g.position / g.scale,
    "tf_half_pixel_for_nn": lambda g: (g.position + 0.5) / g.scale,
    "tf_crop_and_resize": _cropped,
}

ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda x: apply("ceil", x - 0.5),
    "round_prefer_ceil": lambda x: apply("floor", x + 0.5),
    "floor": partial(apply, "floor"),
    "ceil": partial(apply, "ceil"),
}


def check_interpolation(mode: str, dtype: Element) -> None:
    check_choice("mode", mode, ("nearest", "linear", "cubic"))
    if mode != "nearest" and not (is_float(dtype) or is_integer(dtype)):
        raise InvalidTypeError(f"{dtype} cannot be interpolated; use mode='nearest'")


def cubic_weight(distance: Expr, a: float) -> Expr:
    """Keys' kernel at a distance."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return where(distance <= 1, near, where(distance < 2, far, 0))


class _Axis(NamedTuple):
    """An axis to resize. Without a `scale`, it is the ratio of the lengths.

    The last three fields are values where they are not known until the model runs.
    """

    number: int
    before: Size
    after: Size
    scale: float | Value | None
    start: float | Value = 0.0
    end: float | Value = 1.0


class _Method(NamedTuple):
    """The attributes that say how elements are computed."""

    mode: str
    coordinates: str
    rounding: str
    antialias: int
    cubic_coeff_a: float
    exclude_outside: int
    extrapolation_value: float

    def apply(self, x: Value, axes: Sequence[_Axis]) -> Value:
        if any(axis.after == 0 for axis in axes):
            lengths = dict(enumerate(x.shape)) | {axis.number: axis.after for axis in axes}
            return expand(zero_of(x.dtype), list(lengths.values()))
        fits = self.mode == "nearest" or x.dtype == np.float32 or x.dtype.itemsize < 4
        dtype = np.dtype(np.float32 if fits else np.float64)
        y, sampled = x, [axis for axis in axes if not self.repeats(axis)]
        for axis in sampled:
            require_at_most(1, axis.before, f"axis {axis.number} is empty, and cannot grow")
            longest = maximum(axis.before, axis.after)
            require_at_most(longest, LONGEST_AXIS, f"axis {axis.number} is too long")
        turns = sorted(sampled, key=_turn)
        if self.mode == "nearest" and _shrink_last_two(turns, x.ndim):
            y, turns = self.nearest_pixels(x, turns[0], turns[1], dtype), []
        for axis in turns:
            y = (self.nearest if self.mode == "nearest" else self.interpolate)(y, axis, dtype)
        if y.dtype != x.dtype and is_integer(x.dtype):
            y = compute(lambda y: quantize(y, literal(0, x.dtype)), y)
        y = cast_to(y, x.dtype)
        for axis in sampled if self.coordinates == "tf_crop_and_resize" else ():
            inside = self.tabulate(axis, dtype, lambda at, g: (at >= 0) & (at <= g.before - 1))
            outside = cast_to(as_value(np.float32(self.extrapolation_value)), x.dtype)
            y = op.Where(along(inside, axis.number, y.ndim), y, outside)
        return _repeated(y, {a.number: self.repeats(a) for a in axes if a not in sampled})

    def tabulate(
        self, axis: _Axis, dtype: Element, function: Callable[..., Expr], *operands: Any
    ) -> Value:
        """Compute `function(source coordinate, geometry, *operands)` for each output position."""

        def entry(*inputs: Expr) -> Expr:
            position, before, after, scale, start, end = (x.cast(dtype) for x in inputs[:6])
            scale = after / before if axis.scale is None else scale
            geometry = _Geometry(position, before, after, scale, start, end)
            return function(COORDINATES[self.coordinates](geometry), geometry, *inputs[6:])

        numbers = (n if isinstance(n, Value) else dtype.type(n or 0) for n in axis[-3:])
        return compute(entry, count_to(axis.after), axis.before, axis.after, *numbers, *operands)

    def repeats(self, axis: _Axis) -> int:
        """Return how often each input is repeated, if that is all there is to do, or else 0."""
        factor = axis.after // axis.before
        if isinstance(factor, Dim) or axis.after != axis.before * factor:
            return 0
        if axis.scale not in (None, factor) or (axis.start, axis.end) != (0, 1):
            return 0
        if factor == 1:
            return 1
        if self.coordinates in ("asymmetric", "tf_half_pixel_for_nn"):
            return factor * (self.mode == "nearest" and self.rounding == "floor")
        centered = "half_pixel" in self.coordinates and self.rounding.startswith("round")
        return factor * (self.mode == "nearest" and centered)

    def nearest_places(self, axis: _Axis, dtype: Element) -> Value:
        def chosen(source: Expr, _: _Geometry, size: Expr) -> Expr:
            return nearest_place(ROUNDINGS[self.rounding](source), size)

        return self.tabulate(axis, dtype, chosen, axis.before)

    def nearest(self, x: Value, axis: _Axis, dtype: Element) -> Value:
        return op.Gather(x, self.nearest_places(axis, dtype), axis=axis.number)

    def nearest_pixels(self, x: Value, down: _Axis, across: _Axis, dtype: Element) -> Value:
        """Gather along two axes at once, which saves copying rows of which little is kept."""
        rows, columns = (cast_to(self.nearest_places(a, dtype), np.int64) for a in (down, across))
        places = op.Add(op.Mul(along(rows, 0, 2), across.before), columns)
        return op.Gather(flatten_from(x, down.number), places, axis=down.number)

    def radius(self, axis: _Axis) -> Size:
        """Return how many inputs on each side may count toward an output.

        To antialias, the filter is stretched to cover the inputs that one output stands for.
        """
        support, before, after = 1 if self.mode == "linear" else 2, axis.before, axis.after
        if not self.antialias:
            return support
        if isinstance(axis.scale, float):
            return math.ceil(support / min(axis.scale, 1))
        # A length is at most half an element more than its scale gives.
        halves = maximum(2 * after - (axis.scale is not None), 1)
        return maximum(ceil_div(2 * support * before, halves), support)

    def interpolate(self, x: Value, axis: _Axis, dtype: Element) -> Value:
        def place(source: Expr, _: _Geometry, tap: Expr, size: Expr) -> Expr:
            return nearest_place(apply("floor", source) + tap.cast(dtype), size)

        def weight(source: Expr, g: _Geometry, tap: Expr) -> Expr:
            at = apply("floor", source) + tap.cast(dtype)
            distance = apply("abs", at - source)
            if self.antialias:
                distance = distance * apply("min", g.scale, 1)
            share = apply("max", 1 - distance, 0)
            if self.mode == "cubic":
                share = cubic_weight(distance, self.cubic_coeff_a)
            inside = (at >= 0) & (at <= g.before - 1)
            return where(inside, share, 0) if self.exclude_outside else share

        radius = self.radius(axis)
        taps = along(op.Add(count_to(2 * radius, np.int64), 1 - radius), 0, 2)
        places = self.tabulate(axis, dtype, place, taps, axis.before)
        weights = self.tabulate(axis, dtype, weight, taps)
        if self.antialias or self.exclude_outside:
            weights = compute(
                lambda w, total: where(apply("equal", total, 0), w, w / total),
                *(weights, op.ReduceSum(weights, [0])),
            )
        shape = [2 * radius, *(axis.after if a == axis.number else 1 for a in range(x.ndim))]
        tables = (reshaped(table, shape) for table in (places, weights))
        return call("octavo.WeightedGather", widen_value(x), *tables, axis=axis.number)


def _turn(axis: _Axis) -> tuple[bool, int]:
    """Shrink first and grow last, which keeps the tensors in between small. An inner axis is
    gathered element by element, so it goes when the tensor is smallest."""
    grows = typical(axis.after) > typical(axis.before)
    return grows, -axis.number if grows else axis.number


def _shrink_last_two(axes: Sequence[_Axis], rank: int) -> bool:
    return [_turn(axis) for axis in axes] == [(False, rank - 2), (False, rank - 1)]


def _scaled_length(size: Size, scale: float) -> Size:
    """The product is rounded to float32 before it is truncated, so that 10 * 0.7 is 7."""
    if not 0 < scale < math.inf:
        raise InvalidValueError(f"a scale is {scale}, but must be positive")
    numerator, denominator = scale.as_integer_ratio()
    if denominator <= 256:
        return size * numerator // denominator
    return int(np.float32(index(size)) * np.float32(scale))


def _targets(
    lengths: Sequence[Size], scales: Value | None, sizes: Value | None, policy: str
) -> list[tuple[Size, float | None]]:
    """Return each axis' new length and its scale."""
    scales, sizes = (given if given and given.shape != (0,) else None for given in (scales, sizes))
    if scales and not sizes:
        require_shape(scales, (len(lengths),), "scales")
        pairs = zip(lengths, scales.constant.tolist(), strict=True)
        return [(_scaled_length(length, scale), scale) for length, scale in pairs]
    if scales or not sizes:
        raise InvalidValueError("exactly one of scales and sizes must be given")
    require_shape(sizes, (len(lengths),), "sizes")
    wanted = require_dimensions(sizes.sizes())
    if policy == "stretch":
        return [(size, None) for size in wanted]
    ratios = [index(size) / index(length) for size, length in zip(wanted, lengths, strict=True)]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(scale * index(length) + 0.5), scale) for length in lengths]


def _repeated(x: Value, factors: dict[int, int]) -> Value:
    split, stretched, merged = [], [], []
    for number, size in enumerate(x.shape):
        factor = factors.get(number, 1)
        split += [size, 1] if factor > 1 else [size]
        stretched += [size, factor] if factor > 1 else [size]
        merged.append(size * factor)
    return reshaped(expand(reshaped(x, split), stretched), merged)


def _resized_axes(
    attributes: Attributes, x: Value, roi: Value | None, scales: Value | None, sizes: Value | None
) -> list[_Axis]:
    policy = attributes["keep_aspect_ratio_policy"]
    check_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    numbers = normalize_axes(attributes["axes"] or range(x.ndim), x.ndim)
    regions = [[0.0, 1.0]] * len(numbers)
    if attributes["coordinate_transformation_mode"] == "tf_crop_and_resize":
        if roi is None:
            raise InvalidValueError("tf_crop_and_resize needs roi, with two ends for each axis")
        require_shape(roi, (2 * len(numbers),), "roi, with two ends for each axis,")
        regions = roi.constant.reshape(2, -1).T.tolist()
    targets = _targets([x.shape[number] for number in numbers], scales, sizes, policy)
    return [
        _Axis(number, x.shape[number], *target, *region)
        for number, target, region in zip(numbers, targets, regions, strict=True)
    ]


def _method(dtype: Element, attributes: Attributes) -> _Method:
    mode, coordinates = attributes["mode"], attributes["coordinate_transformation_mode"]
    check_interpolation(mode, dtype)
    check_choice("coordinate_transformation_mode", coordinates, COORDINATES)
    check_choice("nearest_mode", attributes["nearest_mode"], ROUNDINGS)
    others = (attributes[name] for name in _Method._fields[3:])
    return _Method(mode, coordinates, attributes["nearest_mode"], *others)


def _resize_by_data(
    run: Evaluate,
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    **attributes: Any,
) -> Array:
    """Work out the new lengths here, so that one plan serves for all of them."""
    method = _method(x.dtype, attributes)
    axes = _resized_axes(attributes, *constants(x, roi, scales, sizes))
    axes = [axis for axis in axes if axis.after == 0 or method.repeats(axis) != 1]
    numbers = np.array([[axis.scale or 0, axis.start, axis.end] for axis in axes], np.float64)
    settings = {
        "axes": tuple(axis.number for axis in axes),
        "scaled": any(axis.scale for axis in axes),
        "method": tuple(method),
    }
    lengths = carrying_sizes([axis.after for axis in axes])
    return run("octavo.ResizeTo", [x, lengths, numbers], settings, 1)[0]


@composite("octavo.ResizeTo")
def resize_to(
    x: Value, lengths: Value, numbers: Value, *, axes: Sequence[int], scaled: bool, method: Any
) -> Value:
    """`lengths` carries the axes' new lengths, and `numbers` has their scales, starts and ends."""
    resized = []
    for i, (number, after) in enumerate(zip(axes, lengths.shape[1:], strict=True)):
        scale, start, end = (op.Gather(op.Gather(numbers, i), j) for j in range(3))
        resized.append(_Axis(number, x.shape[number], after, scale if scaled else None, start, end))
    return _Method(*method).apply(x, resized)


@composite("Resize", staged=_resize_by_data)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    attributes = locals()
    method = _method(x.dtype, attributes)
    resized = _resized_axes(attributes, x, roi, scales, sizes)
    for i, axis in enumerate(resized):
        # Exporters leave the batch free and yet fix its new size, which is not meant to mix images.
        is_fixed_batch = axis.number == 0 and x.ndim > 2 and isinstance(axis.after, int)
        if is_fixed_batch and axis.scale is None and may_guess(axis.before):
            require_equal(axis.before, axis.after, "the batch is resized")
            resized[i] = axis._replace(before=axis.after)
    return method.apply(x, resized)
