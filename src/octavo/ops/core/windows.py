"""The geometry of a window that slides over the spatial axes, for convolution and pooling."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import index
from typing import Any

from octavo.errors import InvalidValueError
from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import Shape, Size, ceil_div, maximum
from octavo.ops.core.operands import check_choice

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Window:
    """Output `o` reads the inputs `o * stride + tap * dilation - pad_before` on each axis.

    With `ceil_mode` the last window may reach past `pads_after`.
    """

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads_before: Shape
    pads_after: Shape
    output: Shape

    @property
    def extents(self) -> tuple[int, ...]:
        """How many inputs the window spans on each axis."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    def taps(self, axis: int, size: int) -> Iterator[tuple[int, slice, slice]]:
        """Yield each tap along an axis with the outputs and the inputs that it joins."""
        stride, dilation, pad = self.strides[axis], self.dilations[axis], self.pads_before[axis]
        # Only these can meet the input, however much larger than it the window is.
        lowest = max(0, index(pad - (self.output[axis] - 1) * stride) // dilation)
        for tap in range(lowest, min(self.kernel[axis], ceil_div(size + pad, dilation))):
            offset = tap * dilation - index(pad)
            first = max(0, -(offset // stride))
            stop = min(index(self.output[axis]), (size - 1 - offset) // stride + 1)
            if first < stop:
                last_input = (stop - 1) * stride + offset
                yield (
                    tap,
                    slice(first, stop),
                    slice(first * stride + offset, last_input + 1, stride),
                )


def per_axis(
    given: Sequence[Size] | None, count: int, min_value: int, name: str
) -> tuple[int, ...]:
    """Return an attribute that has `count` numbers, each `min_value` unless it is given."""
    numbers = tuple(map(index, given or [min_value] * count))
    if len(numbers) != count or min(numbers, default=min_value) < min_value:
        raise InvalidValueError(
            f"{name} is {list(numbers)}, but must be {count} numbers of at least {min_value}"
        )
    if (
        max(numbers, default=min_value) >= 2**31
    ):  # So that the product of two fits in a kernel's index.
        raise InvalidValueError(f"{name} is {list(numbers)}, but each must be below 2**31")
    return numbers


def checked_attributes(
    rank: int, kernel: Sequence[Size], attributes: Mapping[str, Any]
) -> tuple[tuple[int, ...], ...]:
    """Return the kernel's shape, the strides, the dilations and the explicit pads."""
    if rank < 1 or not kernel:
        raise InvalidValueError("the input needs a batch axis, a channel axis and a spatial axis")
    taps = per_axis(kernel, rank, 1, "the kernel's shape")
    if tuple(attributes.get("kernel_shape") or taps) != taps:
        raise InvalidValueError(f"kernel_shape differs from the weights' {list(taps)}")
    auto_pad = attributes.get("auto_pad") or "NOTSET"
    check_choice("auto_pad", auto_pad, AUTO_PADS)
    return (
        taps,
        per_axis(attributes.get("strides"), rank, 1, "strides"),
        per_axis(attributes.get("dilations"), rank, 1, "dilations"),
        per_axis(attributes.get("pads") if auto_pad == "NOTSET" else None, 2 * rank, 0, "pads"),
    )


def window_of(spatial: Shape, kernel: Sequence[Size], attributes: Mapping[str, Any]) -> Window:
    """Resolve a node's `strides`, `dilations`, `pads`, `auto_pad` and `ceil_mode`."""
    rank, auto_pad = len(spatial), attributes.get("auto_pad") or "NOTSET"
    taps, strides, dilations, pads = checked_attributes(rank, kernel, attributes)

    def resolved(axis: int) -> tuple[Size, Size, Size]:
        size, stride = spatial[axis], strides[axis]
        extent = (taps[axis] - 1) * dilations[axis] + 1
        if auto_pad.startswith("SAME"):
            output = ceil_div(size, stride)
            total = maximum((output - 1) * stride + extent - size, 0)
            half = (total + (auto_pad == "SAME_LOWER")) // 2
            return half, total - half, output
        before, after = pads[axis::rank]
        if attributes.get("ceil_mode") and auto_pad == "NOTSET":
            # No window starts in the padding after the input.
            return before, after, ceil_div(size + before + min(after - extent + stride, 0), stride)
        return before, after, (size + before + after - extent) // stride + 1

    before, after, output = zip(*map(resolved, range(rank)), strict=True)
    for size in output:
        require_at_most(1, size, f"a kernel of {list(taps)} does not fit in {list(spatial)}")
    return Window(taps, strides, dilations, before, after, output)


def window_attributes(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Pick out of a declaration's arguments the attributes that describe its window and groups."""
    names = ("auto_pad", "ceil_mode", "dilations", "group", "kernel_shape", "pads", "strides")
    return {name: arguments[name] for name in names if name in arguments}
