"""Operators that cut, repeat and shuffle tensors, as views and copies of views."""

from itertools import accumulate

from octavo.errors import InvalidValueError
from octavo.graph.assumptions import equal_share, require_at_most, require_equal
from octavo.graph.dims import Dim, Size, ceil_div
from octavo.graph.nodes import Value
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.build import op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.table import composite
from octavo.ops.onnx.tensor.movement import require_dimensions, reshaped, sliced


@composite("Split")
def split_axis(
    input: Value,
    split: Value | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int,
) -> tuple[Value, ...]:
    axis = normalize_axis(axis, input.ndim)
    size = input.shape[axis]
    lengths = split.sizes() if split else []
    if not lengths:
        longest = ceil_div(size, outputs)
        if isinstance(size, Dim):
            lengths = [longest] * (outputs - 1) + [size - longest * (outputs - 1)]
        else:
            lengths = [max(0, min(longest, size - longest * i)) for i in range(outputs)]
    if len(lengths) != outputs or num_outputs not in (None, outputs):
        parts = num_outputs or len(lengths)
        raise InvalidValueError(f"the node has {outputs} outputs, but asks for {parts} parts")
    ends = list(accumulate(require_dimensions(lengths)))
    require_equal(ends[-1], size, f"the parts {lengths} do not add up to the axis's size, {size}")
    return tuple(sliced(input, axis, end - n, end) for end, n in zip(ends, lengths, strict=True))


@composite("Tile")
def tile(input: Value, repeats: Value) -> Value:
    counts = require_dimensions(repeats.sizes())
    if len(counts) != input.ndim:
        raise InvalidValueError(f"repeats {list(counts)} must have one entry for each axis")
    pairs = list(zip(counts, input.shape, strict=True))
    spaced = reshaped(input, [part for size in input.shape for part in (1, size)])
    repeated = op.Expand(spaced, [part for pair in pairs for part in pair])
    return reshaped(repeated, [count * size for count, size in pairs])


def _image_shape(input: Value, blocksize: int, mode: str) -> tuple[Size, ...]:
    check_choice("mode", mode, ("DCR", "CRD"))
    require_at_most(1, blocksize, f"blocksize must be positive, but it is {blocksize}")
    if input.ndim != 4:
        raise InvalidValueError(f"the input must be [N, C, H, W], but it is {list(input.shape)}")
    return input.shape


def _divided(size: Size, divisor: int, name: str) -> Size:
    problem = f"the {name}, {size}, must be a multiple of {divisor} for this blocksize"
    return equal_share(size, divisor, problem)


@composite("SpaceToDepth")
def space_to_depth(input: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = _image_shape(input, blocksize, mode)
    rows, columns = _divided(height, blocksize, "height"), _divided(width, blocksize, "width")
    blocks = reshaped(input, [batch, channels, rows, blocksize, columns, blocksize])
    perm = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return reshaped(
        op.Transpose(blocks, perm=perm), [batch, channels * blocksize**2, rows, columns]
    )


@composite("DepthToSpace")
def depth_to_space(input: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, depth, rows, columns = _image_shape(input, blocksize, mode)
    channels = _divided(depth, blocksize**2, "number of channels")
    if mode == "DCR":
        parts, perm = [blocksize, blocksize, channels], [0, 3, 4, 1, 5, 2]
    else:
        parts, perm = [channels, blocksize, blocksize], [0, 1, 4, 2, 5, 3]
    blocks = op.Transpose(reshaped(input, [batch, *parts, rows, columns]), perm=perm)
    return reshaped(blocks, [batch, channels, rows * blocksize, columns * blocksize])
