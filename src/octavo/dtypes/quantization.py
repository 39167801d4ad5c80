"""Quantization parameters, and the checks on them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from operator import index
from typing import Any

import numpy as np

from octavo.dtypes.dtype import DTYPES, DType, as_dtype, hash_like_torch
from octavo.dtypes.elements import Array
from octavo.errors import InvalidAxisError, InvalidTypeError, InvalidValueError, OutOfRangeError

Shape = tuple[int, ...]

_ROUNDS_TO_ZERO, _ROUNDS_TO_INFINITY = 2.0**-150, 2.0**128 - 2.0**103


class QScheme(StrEnum):
    per_tensor_affine = "per_tensor_affine"
    per_channel_affine = "per_channel_affine"
    per_block_affine = "per_block_affine"
    per_channel_affine_float_qparams = "per_channel_affine_float_qparams"

    def __eq__(self, other: object) -> bool:
        """A scheme equals its name, and PyTorch's scheme of that name."""
        return str(other).removeprefix("torch.") == str(self)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash_like_torch(str(self))


@dataclass(frozen=True, slots=True, eq=False)
class Quantization:
    """A real value is `(integer - zero_point) * scale`. The arrays never change.

    They are shaped as for ONNX's QuantizeLinear: one number if there is no `axis`, a vector along
    the axis, or, with a `block_size`, like the tensor with one entry for each block on the axis.
    `scales` are float32, which arithmetic uses, and `given` are the same before rounding.
    `zero_points` have the integers' type, or are float32, as those of PyTorch's embeddings are.
    """

    given: Array
    scales: Array
    zero_points: Array
    axis: int | None = None
    block_size: int = 0

    @classmethod
    def of(
        cls, given: Array, zero_points: Array, axis: int | None = None, block_size: int = 0
    ) -> Quantization:
        given = np.asarray(given)
        scales = given.astype(np.float32, copy=False)
        if (zero_points := np.asarray(zero_points)).dtype.kind == "f":
            zero_points = zero_points.astype(np.float32, copy=False)
        return cls(given, scales, zero_points, axis, block_size)

    @property
    def has_float_zero_points(self) -> bool:
        return self.zero_points.dtype.kind == "f"

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        return self.given, self.scales, self.zero_points

    @property
    def scheme(self) -> QScheme:
        if self.axis is None:
            return QScheme.per_tensor_affine
        if self.block_size:
            return QScheme.per_block_affine
        if self.has_float_zero_points:
            return QScheme.per_channel_affine_float_qparams
        return QScheme.per_channel_affine

    def equals(self, other: Quantization) -> bool:
        return self is other or (
            (self.axis, self.block_size) == (other.axis, other.block_size)
            and np.array_equal(self.scales, other.scales)
            and np.array_equal(self.zero_points, other.zero_points)
        )


def quantized_dtype(spelled: Any) -> DType:
    if not (dtype := as_dtype(spelled)).is_quantized:
        choices = ", ".join(name for name, known in DTYPES.items() if known.is_quantized)
        raise InvalidTypeError(f"{dtype.name} is not a quantized dtype; use one of {choices}")
    return dtype


def quantized_form(storage: DType) -> DType:
    """Return the quantized dtype whose integers have this one."""
    if (dtype := DTYPES.get(f"q{storage.name}")) is None:
        choices = ", ".join(known.storage.name for known in DTYPES.values() if known.is_quantized)
        raise InvalidTypeError(f"the integers are {storage.name}, but must be one of {choices}")
    return dtype


def checked_integer(value: Any, name: str, min_value: int | None = None) -> int:
    try:
        number = index(value)
    except TypeError:
        raise InvalidTypeError(f"{name} must be an integer, not {value!r}") from None
    if min_value is not None and number < min_value:
        raise InvalidValueError(f"{name} is {number}, but must be at least {min_value}")
    if number.bit_length() > 63:
        raise OutOfRangeError(f"{name} is {number}, which does not fit in int64")
    return number


def checked_axis(axis: Any, rank: int) -> int:
    if not -rank <= checked_integer(axis, "axis") < rank:
        raise InvalidAxisError(f"axis {axis} is out of range for a tensor with {rank} dimensions")
    return index(axis) % rank


def blocks_shape(shape: Shape, axis: int, block_size: int) -> Shape:
    return (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :])


@lru_cache(maxsize=1024, typed=True)
def per_tensor(scale: float, zero_point: int, dtype_name: str) -> Quantization:
    """Return the parameters for two Python numbers. Calls in a loop mostly repeat them."""
    dtype = DTYPES[dtype_name]
    ordinary = type(zero_point) is int and dtype.min <= zero_point <= dtype.max
    if ordinary and type(scale) is float and _ROUNDS_TO_ZERO < scale < _ROUNDS_TO_INFINITY:
        given, rounded = np.array(scale, np.float64), np.array(scale, np.float32)
        return Quantization(given, rounded, np.array(zero_point, dtype.working))
    return checked(scale, zero_point, dtype)


def checked(
    scales: Any,
    zero_points: Any,
    dtype: DType,
    shape: Shape = (),
    axis: Any = None,
    block_size: int = 0,
    *,
    restoring: bool = False,
) -> Quantization:
    """Check and copy the parameters for a tensor of this shape.

    A single zero point is an integer, unless this is `restoring` one channel of a saved tensor.
    """
    wanted: Shape = ()
    if (block_size := checked_integer(block_size, "block_size", min_value=0)) and axis is None:
        raise InvalidValueError("blocks lie along an axis; give axis as well as block_size")
    if axis is not None:
        axis = checked_axis(axis, len(shape))
        wanted = blocks_shape(shape, axis, block_size) if block_size else (shape[axis],)
    given = _numbers(scales, "scale", "iuf", wanted)
    given = given.astype(np.float32 if given.dtype == np.float32 else np.float64, order="C")
    for end in _ends(given):
        if not _ROUNDS_TO_ZERO < end < _ROUNDS_TO_INFINITY:
            raise InvalidValueError(f"a scale must be finite and positive in float32, not {end}")
    points = np.zeros(wanted, np.int8) if zero_points is None else zero_points
    points = _numbers(
        points, "zero point", "iu" if axis is None and not restoring else "iuf", wanted
    )
    if points.dtype.kind == "f" and points.size:
        for end in _ends(points):
            if not abs(end) < _ROUNDS_TO_INFINITY:
                raise InvalidValueError(f"a zero point must be finite in float32, not {end}")
        return Quantization.of(given, points.astype(np.float32, order="C"), axis, block_size)
    for end in _ends(points):
        if not dtype.min <= end <= dtype.max:
            raise OutOfRangeError(
                f"zero point {end} is outside {dtype.name}'s range, {dtype.min} to {dtype.max}"
            )
    return Quantization.of(given, points.astype(dtype.working, order="C"), axis, block_size)


def _ends(array: Array) -> tuple[Any, ...]:
    """Return the lowest and highest number, or NaN. `min` takes several times as long to call."""
    return (array.item(array.argmin()), array.item(array.argmax())) if array.size else ()


def _numbers(data: Any, name: str, kinds: str, shape: Shape) -> Array:
    if isinstance(data, int) and abs(data) >= 2**63:
        raise OutOfRangeError(f"{name} {data} is out of range")
    try:
        array = np.asarray(data)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidTypeError(f"the {name}s cannot be made into an array: {error}") from error
    if array.dtype.kind not in kinds and array.size:
        expected = "a number" if "f" in kinds else "an integer"
        raise InvalidTypeError(f"a {name} must be {expected}, not {array.dtype.name}")
    if array.shape != shape and (shape or array.size != 1):
        expected = f"shape {list(shape)}" if shape else "one number"
        raise InvalidValueError(
            f"the {name}s have shape {list(array.shape)}, but this tensor needs {expected}"
        )
    return array.reshape(shape)
