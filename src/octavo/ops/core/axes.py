"""Checked axes."""

from collections.abc import Iterable
from operator import index

from octavo.errors import InvalidIndexError, InvalidValueError


def normalize_axis(axis: int, ndim: int) -> int:
    """Return the axis counted from the front."""
    if not -ndim <= axis < ndim:
        raise InvalidIndexError(f"axis {axis} is out of range for a tensor with {ndim} dimensions")
    return index(axis) % ndim


def normalize_axes(axes: Iterable[int], ndim: int) -> tuple[int, ...]:
    """Return distinct axes counted from the front, in the order given."""
    normalized = tuple(normalize_axis(axis, ndim) for axis in axes)
    if len(set(normalized)) < len(normalized):
        raise InvalidValueError(f"axes {list(normalized)} name an axis twice")
    return normalized
