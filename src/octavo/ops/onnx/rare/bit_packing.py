"""Pack small codes into a stream of bits, and unpack them. The least significant comes first."""

from operator import index
from typing import NamedTuple

import numpy as np

from octavo.dtypes.elements import Array, from_onnx
from octavo.errors import InvalidValueError
from octavo.graph.assumptions import require_at_most, require_equal
from octavo.graph.dims import Size, ceil_div
from octavo.graph.nodes import TensorType, Value, constant
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.operands import check_choice, single_size
from octavo.ops.core.table import operator


class _Coding(NamedTuple):
    """Each group of codes is one number in base `radix`, stored in `width` bits."""

    radix: int
    group: int

    @property
    def width(self) -> int:
        return (self.radix**self.group - 1).bit_length()

    @property
    def place_values(self) -> Array:
        return np.uint64(self.radix) ** np.arange(self.group, dtype=np.uint64)

    def words(self, codes: Size, word_bytes: int) -> Size:
        return ceil_div(ceil_div(codes, self.group) * self.width, 8 * word_bytes)


def _coding(bits: int | None, radix: int | None, group_size: int | None) -> _Coding:
    if bits and radix is group_size is None and 1 <= bits <= 8:
        return _Coding(2**bits, 1)
    base, group = radix or 0, group_size or 0
    if bits is None and 2 <= base <= 256 and 0 < group < 63 and base**group < 2**63:
        return _Coding(base, group)
    raise InvalidValueError(
        "give either bits from 1 to 8, or a radix from 2 to 256 and a positive group_size "
        "with radix ** group_size below 2 ** 63"
    )


def _padded(rows: Array, length: int) -> Array:
    return np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, length - rows.shape[-1])])


def _pack_rule(x: Value, *, axis: int, output_type: int, **coding: int | None) -> TensorType:
    check_choice("output_type", output_type, (2, 12))
    dtype, shape = from_onnx(output_type), list(x.shape)
    axis = normalize_axis(axis, x.ndim)
    shape[axis] = _coding(**coding).words(shape[axis], dtype.itemsize)
    return TensorType(dtype, tuple(shape))


@operator("Pack", frozenset({"uint8"}), rule=_pack_rule)
def pack(
    x: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
) -> Array:
    spelled = {"bits": bits, "radix": radix, "group_size": group_size}
    dtype, shape = _pack_rule(constant(x), axis=axis, output_type=output_type, **spelled)
    coding, rows = _coding(**spelled), np.moveaxis(x, axis, -1)
    if (highest := int(x.max(initial=0))) >= coding.radix:
        raise InvalidValueError(f"the code {highest} is not below {coding.radix}")
    outer, groups = rows.shape[:-1], -(-rows.shape[-1] // coding.group)
    digits = _padded(rows, groups * coding.group).reshape(*outer, groups, coding.group)
    numbers = (digits @ coding.place_values).astype("<u8", "C")[..., None].view(np.uint8)
    stream = np.unpackbits(numbers, -1, coding.width, "little")
    packed = np.packbits(stream.reshape(*outer, groups * coding.width), -1, "little")
    whole_words = np.ascontiguousarray(_padded(packed, index(shape[axis]) * dtype.itemsize))
    return np.moveaxis(whole_words.view(dtype), -1, axis)


def _unpack_rule(x: Value, count: Value, *, axis: int, **coding: int | None) -> TensorType:
    axis, codes = normalize_axis(axis, x.ndim), single_size(count, "count")
    require_at_most(0, codes, f"count is {codes}, but cannot be negative")
    words = _coding(**coding).words(codes, x.dtype.itemsize)
    require_equal(x.shape[axis], words, f"{codes} codes take {words} words, not {x.shape[axis]}")
    return TensorType(np.dtype(np.uint8), (*x.shape[:axis], codes, *x.shape[axis + 1 :]))


@operator("Unpack", frozenset({"uint8", "uint32"}), rule=_unpack_rule)
def unpack(
    x: Array,
    count: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Array:
    spelled = {"bits": bits, "radix": radix, "group_size": group_size}
    codes = index(_unpack_rule(constant(x), constant(count), axis=axis, **spelled).shape[axis])
    coding, rows = _coding(**spelled), np.ascontiguousarray(np.moveaxis(x, axis, -1))
    outer, groups = rows.shape[:-1], -(-codes // coding.group)
    stream = np.unpackbits(rows.view(np.uint8), -1, groups * coding.width, "little")
    packed = np.packbits(stream.reshape(*outer, groups, coding.width), -1, "little")
    numbers = _padded(packed, 8).view("<u8")
    digits = (numbers // coding.place_values % coding.radix).astype(np.uint8)
    return np.moveaxis(digits.reshape(*outer, groups * coding.group)[..., :codes], -1, axis)
