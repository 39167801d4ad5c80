"""Carry quantization parameters through a movement of the integers.

Each function gives None where the moved elements no longer share their parameters.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.dtypes.quantization import Quantization, Shape, blocks_shape

Move = Callable[[Array], Array]


def moved_coordinates(source: Quantization, shape: Shape, move: Move) -> tuple[Array, ...]:
    """Return, for each element of the moved tensor, where its parameters are in the source's.

    Coordinates are broadcast, so a movement that gives a view of them touches no memory.
    """

    def along(axis: int) -> Array:
        count = source.scales.shape[axis if source.block_size else 0]
        line = np.arange(count, dtype=np.min_scalar_type(count))
        if count < shape[axis]:
            line = line.repeat(min(source.block_size, shape[axis]))[: shape[axis]]
        spread = np.broadcast_to(line.reshape(len(line), *[1] * (len(shape) - axis - 1)), shape)
        return np.asarray(move(spread))

    assert source.axis is not None
    return tuple(map(along, range(len(shape)) if source.block_size else [source.axis]))


def carried(source: Quantization, moved: Sequence[Array]) -> Quantization | None:
    """See what pattern the moved coordinates make."""
    result = moved[0].shape
    if 0 in result:
        return Quantization.of(np.ones(()), np.zeros((), source.zero_points.dtype))
    coordinates = [_collapsed(coordinate) for coordinate in moved]
    varying = [a for a in range(len(result)) if any(c.shape[a] > 1 for c in coordinates)]

    def gathered(places: Sequence[Array], wanted: Shape, *layout: int) -> Quantization:
        picked = (p[tuple(places)] for p in (source.given, source.zero_points))
        given, zero_points = (
            np.broadcast_to(p, wanted).copy() if layout[1:] else p.reshape(wanted) for p in picked
        )
        return Quantization.of(given, zero_points, *layout)

    if not varying and not source.block_size:
        # One channel is left. A slice keeps its axis, which shows in its stride, and an index not.
        ones = [a for a, n in enumerate(result) if n == 1]
        if kept := [a for a in ones if moved[0].strides[a] or source.scales.size == 1]:
            return gathered(coordinates, (1,), source.axis if source.axis in kept else kept[0])
        return gathered(coordinates, ())
    length = result[varying[0]] if len(varying) == 1 else None
    few = length is not None and length <= source.scales.size
    if length and not source.block_size and (few or length < math.prod(result)):
        return gathered(coordinates, (length,), varying[0])
    runs = [_run_length(coordinates, axis, n) for axis, n in enumerate(result)]
    if (size := max(runs, default=1)) > 1:
        axis = runs.index(size)
        firsts = [c[(*[slice(None)] * axis, slice(None, None, size))] for c in coordinates]
        return gathered(firsts, blocks_shape(result, axis, size), axis, size)
    if length and few:
        return gathered(coordinates, (length,), varying[0])
    return None if varying else gathered(coordinates, ())


def _collapsed(coordinate: Array) -> Array:
    """Cut down to length 1 each axis along which nothing changes."""
    coordinate = coordinate[(*(slice(None if s else 1) for s in coordinate.strides), ...)]
    for axis in range(coordinate.ndim):
        first = coordinate[(*[slice(None)] * axis, slice(1))]
        if coordinate.shape[axis] > 1 and (coordinate == first).all():
            coordinate = first
    return coordinate


def _run_length(coordinates: Sequence[Array], axis: int, length: int) -> int:
    """Return the largest block along an axis within which no coordinate changes."""
    common = 0
    for coordinate in (c for c in coordinates if c.shape[axis] > 1):
        lines = np.moveaxis(coordinate, axis, 0)
        changes = (lines[1:] != lines[:-1]).any(axis=tuple(range(1, lines.ndim)))
        common = math.gcd(common, int(np.gcd.reduce(np.flatnonzero(changes) + 1)))
    return common or length


def for_each_element(source: Quantization, moved: Sequence[Array]) -> Quantization:
    """Return the parameters of the moved elements as if they were flattened into channels."""
    places = tuple(coordinate.reshape(-1) for coordinate in moved)
    return Quantization.of(source.scales[places], source.zero_points[places], 0)


def axes_indexed(key: Any) -> float:
    """Return a number of leading axes beyond which an index leaves a tensor as it is."""
    items = key if type(key) is tuple else (key,)
    count = 0.0
    for item in items[:-1] if items and items[-1] is ... else items:
        if item is ...:
            return math.inf
        if item is not None:
            count += item.ndim if type(item) is np.ndarray and item.dtype == bool else 1
    return count


def indexed(source: Quantization, shape: Shape, key: Any, result: Shape) -> Quantization | None:
    """Follow the commonest indices, those that pick rows, without coordinates. For any other,
    None means only that `carried` must decide."""
    axis, size, arrays = source.axis, source.block_size, source.arrays
    if axis is None:
        return source
    if 0 in result:
        return None
    if axes_indexed(key) <= axis:
        given, scales, zero_points = (x[key] if size else x for x in arrays)
        return Quantization(given, scales, zero_points, axis + len(result) - len(shape), size)
    item = key[0] if type(key) is tuple and len(key) == 1 else key
    if axis or (rows := _first_axis_parameters(item, shape, size)) is None:
        return None
    given, scales, zero_points = (np.asarray(x[rows]) for x in arrays)
    return Quantization(given, scales, zero_points, *((0, size) if scales.ndim else ()))


def _first_axis_parameters(item: Any, shape: Shape, block_size: int) -> Any:
    """Turn an index of the first axis into one of the parameters along it, if there is one."""
    if type(item) is np.ndarray:
        return item if item.ndim == 1 < len(shape) and not block_size else None
    if type(item) is slice and block_size:
        start, stop, step = item.indices(shape[0])
        whole = step == 1 and start % block_size == 0
        return slice(start // block_size, -(-stop // block_size)) if whole else None
    if type(item) is int and block_size:
        return item % shape[0] // block_size if len(shape) == 1 else None
    return item if type(item) in (int, slice) else None


def transposed(source: Quantization, order: Sequence[int]) -> Quantization:
    """What `carried` finds for a permutation of the axes, in constant time."""
    if source.axis is None:
        return source
    arrays = source.arrays
    given, scales, zero_points = (x.transpose(order) if source.block_size else x for x in arrays)
    return Quantization(given, scales, zero_points, order.index(source.axis), source.block_size)


def joined(
    parts: Sequence[Quantization], shapes: Sequence[Shape], axis: int
) -> Quantization | None:
    """Return the parameters of a concatenation of tensors that are not empty."""
    first = parts[0]
    lengths = [shape[axis] for shape in shapes]
    pairs = [(part.given, part.zero_points) for part in parts]
    if first.block_size:
        alike = all((p.axis, p.block_size) == (first.axis, first.block_size) for p in parts)
        aligned = first.axis != axis or not any(n % first.block_size for n in lengths[:-1])
        if not (alike and aligned):
            return None
        given, zero_points = (np.concatenate(arrays, axis) for arrays in zip(*pairs, strict=True))
        return Quantization.of(given, zero_points, first.axis, first.block_size)
    if first.axis != axis and all(map(first.equals, parts)):
        return first
    if any(part.block_size or part.axis not in (None, axis) for part in parts):
        return None
    given, zero_points = (
        np.concatenate([np.broadcast_to(x, n) for x, n in zip(arrays, lengths, strict=True)])
        for arrays in zip(*pairs, strict=True)
    )
    return Quantization.of(given, zero_points, axis)


def through_any_move(source: Quantization, shape: Shape, move: Move) -> Quantization:
    """Carry parameters without fail: if neighbours share none, each element is its own block."""
    if source.axis is None:
        return source
    coordinates = moved_coordinates(source, shape, move)
    if parameters := carried(source, coordinates):
        return parameters
    given, zero_points = (array[coordinates] for array in (source.given, source.zero_points))
    return Quantization.of(given, zero_points, given.ndim - 1, 1)
