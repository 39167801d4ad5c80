"""Operators that read a shape, or change it and keep the order of the elements."""

from operator import index
from typing import Any

from octavo.dtypes.elements import Array
from octavo.errors import InvalidIndexError
from octavo.graph.assumptions import require_equal
from octavo.graph.dims import product
from octavo.graph.nodes import Value
from octavo.ops.core.axes import normalize_axes, normalize_axis
from octavo.ops.core.build import as_value
from octavo.ops.core.table import composite
from octavo.ops.onnx.tensor.movement import reshaped


@composite("Identity")
def identity(input: Any) -> Value:
    """Its input may be a sequence or an optional too."""
    return input


@composite("Shape")
def shape_of(data: Value, *, start: int = 0, end: int | None = None) -> Value:
    return as_value(list(data.shape[start:end]))


@composite("Size")
def size_of(data: Value) -> Value:
    return as_value(product(data.shape))


def _matrix_shape(input: Value | Array, axis: int) -> list[Any]:
    if not -input.ndim <= axis <= input.ndim:
        raise InvalidIndexError(f"axis {axis} is out of range for shape {list(input.shape)}")
    return [product(input.shape[:axis]), product(input.shape[axis:])]


@composite("Flatten", prepared=lambda given: lambda x: x.reshape(_matrix_shape(x, given["axis"])))
def flatten(input: Value, *, axis: int = 1) -> Value:
    return reshaped(input, _matrix_shape(input, axis))


@composite("Squeeze")
def squeeze(data: Value, axes: Value | None = None) -> Value:
    listed = axes.integers() if axes else []
    if not listed:  # Whether a symbolic dimension goes is undecided, and with it the rank.
        return reshaped(data, [size for size in data.shape if size > 1 or index(size) == 0])
    dropped = {normalize_axis(axis, data.ndim) for axis in listed}
    for axis in dropped:
        require_equal(data.shape[axis], 1, f"axis {axis} of shape {list(data.shape)} is not 1")
    return reshaped(data, [size for axis, size in enumerate(data.shape) if axis not in dropped])


@composite("Unsqueeze")
def unsqueeze(data: Value, axes: Value) -> Value:
    listed = axes.integers()
    ndim = data.ndim + len(listed)
    added, sizes = normalize_axes(listed, ndim), iter(data.shape)
    return reshaped(data, [1 if axis in added else next(sizes) for axis in range(ndim)])
