"""Sequences, which are lists of arrays, and optionals, which are a value or None.

No operator changes a list in place, since other nodes may still read it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array, element
from octavo.errors import InvalidIndexError, InvalidTypeError, InvalidValueError
from octavo.graph.nodes import TensorType
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.table import operator


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Array]:
    """A list has no dtype until it has an item."""
    return []


@operator("SequenceConstruct")
def sequence_construct(*inputs: Array) -> list[Array]:
    return of_one_dtype(list(inputs))


@operator("SequenceLength", rule=lambda input_sequence: TensorType(element("int64"), ()))
def sequence_length(input_sequence: list[Array]) -> Array:
    return np.array(len(as_sequence(input_sequence)), np.int64)


@operator("SequenceAt")
def sequence_at(input_sequence: list[Array], position: Array) -> Array:
    return input_sequence[_index(input_sequence, position)]


@operator("SequenceInsert")
def sequence_insert(
    input_sequence: list[Array], tensor: Array, position: Array | None = None
) -> list[Array]:
    of_one_dtype([*as_sequence(input_sequence)[:1], tensor])
    at = len(input_sequence) if position is None else _index(input_sequence, position, or_end=True)
    return [*input_sequence[:at], tensor, *input_sequence[at:]]


@operator("SequenceErase")
def sequence_erase(input_sequence: list[Array], position: Array | None = None) -> list[Array]:
    at = _index(input_sequence, np.array(-1) if position is None else position)
    return [*input_sequence[:at], *input_sequence[at + 1 :]]


@operator("SplitToSequence")
def split_to_sequence(
    input: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    axis = normalize_axis(axis, input.ndim)
    length = input.shape[axis]
    if split is None or not split.ndim:
        if (step := 1 if split is None else split.item()) < 1:
            raise InvalidValueError(f"split must be positive, but it is {step}")
        sizes = [min(step, length - start) for start in range(0, length, step)]
    elif min(sizes := split.tolist(), default=0) < 0 or sum(sizes) != length:
        raise InvalidValueError(f"split {sizes} must be lengths that add up to {length}")
    parts = np.split(input, np.cumsum(sizes, dtype=np.int64), axis)[:-1]
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]


@operator("ConcatFromSequence")
def concat_from_sequence(input_sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    if not as_sequence(input_sequence):
        raise InvalidValueError("the sequence is empty")
    return stack(input_sequence, axis) if new_axis else np.concatenate(input_sequence, axis)


def stack(items: Sequence[Array], axis: int = 0) -> Array:
    """`np.stack`, which is several times slower for many small items."""
    if axis or len({(item.dtype, item.shape) for item in items}) > 1 or items[0].dtype.hasobject:
        return np.stack(items, axis)
    return np.array(items, items[0].dtype)


@operator("Optional")
def optional(input: Any = None, *, type: str = "") -> Any:
    return input


@operator("OptionalHasElement", rule=lambda input=None: TensorType(element("bool"), ()))
def optional_has_element(input: Any = None) -> Array:
    return np.array(input is not None)


@operator("OptionalGetElement")
def optional_get_element(input: Any) -> Any:
    if input is None:
        raise InvalidValueError("the optional is empty")
    return input


def as_sequence(data: Any) -> list[Array]:
    if not isinstance(data, list):
        raise InvalidTypeError("the first input must be a sequence")
    return data


def of_one_dtype(items: list[Array]) -> list[Array]:
    if not all(isinstance(item, np.ndarray) and item.dtype == items[0].dtype for item in items):
        raise InvalidTypeError("the items of a sequence must be tensors of one dtype")
    return items


def _index(sequence: list[Array], position: Array, *, or_end: bool = False) -> int:
    length, at = len(as_sequence(sequence)), position.item()
    if not -length <= at < length + or_end:
        raise InvalidIndexError(f"position {at} is out of range for a sequence of {length}")
    return at + length if at < 0 else at
