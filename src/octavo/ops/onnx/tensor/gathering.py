"""Operators that read elements at given indices."""

from operator import index

import numpy as np

from octavo.dtypes.elements import Array, is_integer
from octavo.errors import InvalidIndexError, InvalidTypeError, InvalidValueError
from octavo.graph.assumptions import require_at_most, require_equal
from octavo.graph.expression import Expr, apply, where
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.build import compute, op
from octavo.ops.core.shorthand import BYTES, along, constants, count_to, expand, require_shape
from octavo.ops.core.table import Trait, composite, operator
from octavo.ops.onnx.math.casting import cast_to

Coordinates = tuple[Array, ...]


def check_index_dtype(indices: Value | Array) -> None:
    if not is_integer(indices.dtype):
        raise InvalidTypeError(f"indices must be integers, but they are {indices.dtype}")


def checked_indices(indices: Array, size: int, axis: int) -> Array:
    """Return indices that NumPy can use. Negative ones count from the end, as they do there."""
    check_index_dtype(indices)
    for extreme in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not -size <= extreme < size:
            raise InvalidIndexError(
                f"index {extreme} is out of range for axis {axis}, which has size {size}"
            )
    return indices.astype(np.intp, copy=False)


def _gather_rule(data: Value, indices: Value, *, axis: int = 0) -> TensorType:
    check_index_dtype(indices)
    axis = normalize_axis(axis, data.ndim)
    size = data.shape[axis]
    if indices.is_constant and isinstance(size, int):
        checked_indices(indices.constant, size, axis)
    elif indices.is_constant and (known := indices.constant).size:
        needed = max(int(known.max()) + 1, -int(known.min()))
        require_at_most(needed, size, f"the indices need axis {axis} to have size {needed}")
    return TensorType(data.dtype, (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]))


def _gather_sizes(data: Array, indices: Array, *, axis: int) -> Array:
    return gather(data, indices.astype(np.int64), axis=axis)


@operator("Gather", rule=_gather_rule, symbolic=_gather_sizes, traits=Trait.MOVEMENT | Trait.LOOKUP)
def gather(data: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = normalize_axis(axis, data.ndim)
    chosen = checked_indices(indices, data.shape[axis], axis).reshape(-1)
    # Indexing reads a strided view in place, where `take` would first copy all of it.
    gathered = data[(slice(None),) * axis + (chosen,)]
    return gathered.reshape((*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]))


def _look_up_rule(x: Value, table: Value) -> TensorType:
    return TensorType(table.dtype, x.shape)


@operator("octavo.LookUp", BYTES, rule=_look_up_rule)
def look_up(x: Array, table: Array) -> Array:
    """Replace each byte by the entry, of 256, that its bits name."""
    return table[x.view(np.uint8)]


def elements_rule(data: Value, indices: Value, *, axis: int = 0) -> TensorType:
    """Return the type of the elements that have one index each along an axis."""
    check_index_dtype(indices)
    axis = normalize_axis(axis, data.ndim)
    problem = f"indices of shape {list(indices.shape)} do not fit data of shape {list(data.shape)}"
    require_equal(indices.ndim, data.ndim, problem)
    for position, (count, size) in enumerate(zip(indices.shape, data.shape, strict=True)):
        if position != axis:
            require_at_most(count, size, problem)
    return TensorType(data.dtype, indices.shape)


def element_coordinates(data: Array, indices: Array, axis: int) -> Coordinates:
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = checked_indices(indices, data.shape[axis], axis)
    return tuple(coordinates)


@operator("GatherElements", rule=elements_rule, traits=Trait.LOOKUP)
def gather_elements(data: Array, indices: Array, *, axis: int = 0) -> Array:
    elements_rule(*constants(data, indices), axis=axis)
    return data[element_coordinates(data, indices, axis)]


def tuples_rule(data: Value, indices: Value, *, batch_dims: int = 0) -> TensorType:
    """Return the type of the slices that the rows of `indices` address."""
    check_index_dtype(indices)
    problem = f"indices of shape {list(indices.shape)} do not fit data of shape {list(data.shape)}"
    if not 0 <= batch_dims < indices.ndim or batch_dims + index(indices.shape[-1]) > data.ndim:
        raise InvalidValueError(f"{problem} with {batch_dims} batch dimensions")
    for count, size in zip(indices.shape[:batch_dims], data.shape, strict=False):
        require_equal(count, size, problem)
    trailing = data.shape[batch_dims + index(indices.shape[-1]) :]
    return TensorType(data.dtype, (*indices.shape[:-1], *trailing))


def tuple_coordinates(data: Array, indices: Array, batch_dims: int) -> Coordinates:
    """Return coordinates in `data[None]`, whose extra axis is for empty tuples to index."""
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    columns = [
        checked_indices(np.asarray(column), data.shape[axis], axis)
        for axis, column in enumerate(np.moveaxis(indices, -1, 0), batch_dims)
    ]
    return (np.zeros(indices.shape[:-1], np.intp), *batches, *columns)


@operator("GatherND", rule=tuples_rule, traits=Trait.LOOKUP)
def gather_nd(data: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    tuples_rule(*constants(data, indices), batch_dims=batch_dims)
    return np.asarray(data[None][tuple_coordinates(data, indices, batch_dims)], data.dtype)


@operator("Compress")
def compress(input: Array, condition: Array, *, axis: int | None = None) -> Array:
    if condition.ndim != 1 or condition.dtype != bool:
        raise InvalidTypeError("the condition must be a vector of bool")
    data = input.reshape(-1) if axis is None else input
    axis = normalize_axis(axis or 0, data.ndim)
    chosen = np.flatnonzero(condition)
    checked_indices(chosen[-1:], data.shape[axis], axis)
    return data.take(chosen, axis)


def never_from_the_end(index: Expr, size: Expr) -> Expr:
    """Move a negative index out of range, where a gather or scatter would count it from the end."""
    return where(index < 0, apply("min", index, -1 - size), index)


@composite("ReverseSequence")
def reverse_sequence(
    input: Value, sequence_lens: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    if {batch_axis, time_axis} != {0, 1} or input.ndim < 2:
        raise InvalidValueError("batch_axis and time_axis must be the input's first two axes")
    check_index_dtype(sequence_lens)
    require_shape(sequence_lens, (input.shape[batch_axis],), "sequence_lens")
    steps, lengths = input.shape[time_axis], cast_to(sequence_lens, np.int64)

    def source(time: Expr, length: Expr, steps: Expr) -> Expr:
        within = where(time < length, length - 1 - time, time)
        return where(length < 0, never_from_the_end(length, steps), within)

    times = along(count_to(steps, np.int64), time_axis, input.ndim)
    sources = compute(source, times, along(lengths, batch_axis, input.ndim), steps)
    return op.GatherElements(input, expand(sources, input.shape), axis=time_axis)
