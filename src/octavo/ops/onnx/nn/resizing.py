"""Resize, one axis at a time: gathers, and weights that are expressions of the position."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import index
from typing import Any, NamedTuple

import numpy as np

from octavo.dtypes.elements import Element, is_float, is_integer
from octavo.errors import InvalidTypeError, InvalidValueError
from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import Dim, Size, typical
from octavo.graph.expression import Expr, apply, clip, literal, quantize, where
from octavo.graph.nodes import Value
from octavo.ops.core.axes import normalize_axes
from octavo.ops.core.build import as_value, compute, op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.shorthand import along, count_to, expand, require_shape, zero_of
from octavo.ops.core.table import composite
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import require_dimensions, reshaped


class _Geometry(NamedTuple):
    """An output position, the axis' length before and after, the scale, and the region's ends."""

    position: Expr
    before: Expr
    after: Expr
    scale: Expr
    start: float
    end: float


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


def cubic_weight(distance: Any, a: float, choose: Callable[..., Any] = where) -> Any:
    """Keys' kernel at a distance, as an expression or, with `np.where`, as an array."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return choose(distance <= 1, near, choose(distance < 2, far, 0))


class _Axis(NamedTuple):
    """An axis to resize. Without a `scale`, it is the ratio of the lengths."""

    number: int
    before: Size
    after: Size
    scale: float | None
    start: float = 0.0
    end: float = 1.0


@dataclass(frozen=True)
class _Method:
    mode: str
    coordinates: str
    rounding: str
    antialias: int
    cubic_coeff_a: float
    exclude_outside: int
    dtype: Element

    def tabulate(self, axis: _Axis, function: Callable[[Expr, Expr], Expr]) -> Value:
        """Compute `function(source coordinate, last index)` for each output position."""

        def entry(position: Expr, before: Expr, after: Expr) -> Expr:
            scale = after / before if axis.scale is None else literal(axis.scale, self.dtype)
            geometry = _Geometry(position.cast(self.dtype), before, after, scale, *axis[-2:])
            return function(COORDINATES[self.coordinates](geometry), before - 1)

        lengths = (cast_to(as_value(size), self.dtype) for size in (axis.before, axis.after))
        return compute(entry, count_to(axis.after), *lengths)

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

    def nearest(self, x: Value, axis: _Axis) -> Value:
        def chosen(source: Expr, last: Expr) -> Expr:
            return clip(ROUNDINGS[self.rounding](source), 0, last).cast(np.int32)

        return op.Gather(x, self.tabulate(axis, chosen), axis=axis.number)

    def interpolate(self, x: Value, axis: _Axis) -> Value:
        # To antialias, the kernel is stretched to cover the inputs that one output stands for.
        narrowing = 1.0
        if self.antialias:
            narrowing = min(1.0, axis.scale or index(axis.after) / index(axis.before))
        radius = math.ceil((1 if self.mode == "linear" else 2) / narrowing)

        def place(tap: int, source: Expr, last: Expr) -> Expr:
            return clip(apply("floor", source) + tap, 0, last).cast(np.int32)

        def weight(tap: int, source: Expr, last: Expr) -> Expr:
            at = apply("floor", source) + tap
            distance = apply("abs", at - source) * narrowing
            share = apply("max", 1 - distance, 0)
            if self.mode == "cubic":
                share = cubic_weight(distance, self.cubic_coeff_a)
            return where((at >= 0) & (at <= last), share, 0) if self.exclude_outside else share

        taps = range(1 - radius, radius + 1)
        weights = [self.tabulate(axis, partial(weight, tap)) for tap in taps]
        if self.antialias or self.exclude_outside:
            total = op.Sum(*weights)
            weights = [
                compute(lambda w, total: where(apply("equal", total, 0), w, w / total), w, total)
                for w in weights
            ]
        terms = (
            compute(
                lambda x, w: x.cast(self.dtype) * w,
                op.Gather(x, self.tabulate(axis, partial(place, tap)), axis=axis.number),
                along(w, axis.number, x.ndim),
            )
            for tap, w in zip(taps, weights, strict=True)
        )
        return reduce(op.Add, terms)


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


@composite("Resize")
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
    coordinates, policy = coordinate_transformation_mode, keep_aspect_ratio_policy
    check_interpolation(mode, x.dtype)
    check_choice("coordinate_transformation_mode", coordinates, COORDINATES)
    check_choice("nearest_mode", nearest_mode, ROUNDINGS)
    check_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    fits = mode == "nearest" or x.dtype == np.float32 or x.dtype.itemsize < 4
    dtype = np.dtype(np.float32 if fits else np.float64)
    method = _Method(
        mode, coordinates, nearest_mode, antialias, cubic_coeff_a, exclude_outside, dtype
    )

    numbers = normalize_axes(axes or range(x.ndim), x.ndim)
    regions = [[0.0, 1.0]] * len(numbers)
    if crops := coordinates == "tf_crop_and_resize":
        if roi is None:
            raise InvalidValueError("tf_crop_and_resize needs roi, with two ends for each axis")
        require_shape(roi, (2 * len(numbers),), "roi, with two ends for each axis,")
        regions = roi.constant.reshape(2, -1).T.tolist()
    targets = _targets([x.shape[number] for number in numbers], scales, sizes, policy)
    resized = [
        _Axis(number, x.shape[number], *target, *region)
        for number, target, region in zip(numbers, targets, regions, strict=True)
    ]
    if any(axis.after == 0 for axis in resized):
        lengths = dict(enumerate(x.shape)) | {axis.number: axis.after for axis in resized}
        return expand(zero_of(x.dtype), list(lengths.values()))

    y, sampled = x, [axis for axis in resized if not method.repeats(axis)]
    # Shrinking first and growing last keeps the tensors in between small.
    for axis in sorted(
        sampled, key=lambda a: (typical(a.after) / max(typical(a.before), 1), -a.number)
    ):
        require_at_most(1, axis.before, f"axis {axis.number} is empty, and cannot grow")
        y = method.nearest(y, axis) if mode == "nearest" else method.interpolate(y, axis)
    if y.dtype != x.dtype and is_integer(x.dtype):
        y = compute(lambda y: quantize(y, literal(0, x.dtype)), y)
    y = cast_to(y, x.dtype)
    for axis in sampled if crops else ():
        inside = method.tabulate(axis, lambda source, last: (source >= 0) & (source <= last))
        outside = cast_to(as_value(np.float32(extrapolation_value)), x.dtype)
        y = op.Where(along(inside, axis.number, y.ndim), y, outside)
    return _repeated(
        y, {axis.number: method.repeats(axis) for axis in resized if axis not in sampled}
    )
