"""Make tensors of other data, and change a tensor's dtype."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy import ndarray

from octavo.dtypes import dtype as types
from octavo.dtypes.dtype import NATIVE, DType, as_dtype
from octavo.dtypes.elements import Array
from octavo.errors import InvalidTypeError, InvalidValueError, OutOfRangeError
from octavo.graph.primitives import cast
from octavo.tensors.core.nibbles import Nibbles
from octavo.tensors.core.numpy_errors import REFUSALS, refusal
from octavo.tensors.core.tensor import Tensor, copied, make, method, storage_of, stored, values_of
from octavo.tensors.interop.pytorch import from_torch, is_torch_tensor

__all__ = ["as_tensor", "tensor"]

_LITERALS = (list, tuple, range, int, float)


def tensor(data: Any, dtype: Any = None) -> Tensor:
    """Copy numbers, lists, an array or a tensor into a new tensor."""
    made = as_tensor(data, dtype)
    fresh = isinstance(data, _LITERALS)
    return made if fresh else make(copied(made), made._dtype, made._quantization)


def as_tensor(data: Any, dtype: Any = None) -> Tensor:
    """Return data as a tensor, sharing its memory if the dtype allows."""
    if type(data) is Tensor:
        made = data
    elif type(data) is ndarray and (native := NATIVE.get(data.dtype)):
        made = make(data.view(), native)
    elif isinstance(data, np.generic) and (native := NATIVE.get(data.dtype)):
        made = make(np.array(data), native)
    elif is_torch_tensor(data):
        made = from_torch(data)
    else:
        try:
            made = _converted(data, None if dtype is None else plain_dtype(dtype))
        except REFUSALS as error:
            raise refusal("the data cannot be made into a tensor", error) from error
    return made if dtype is None else astype(made, dtype, copy=False)


def _converted(data: Any, dtype: DType | None) -> Tensor:
    if not isinstance(data, _LITERALS):
        array = np.asarray(data)
    elif dtype is None:
        array = _inferred(_without_tensors(data))
    elif dtype.working.kind in "iu":
        array = np.array(data, dtype.working)
        if dtype.bits < 8 and array.size:
            require_in_range((int(array.min()), int(array.max())), dtype)
        return stored(array, dtype)
    else:
        array = np.array(data, np.float64)
    own = as_dtype(array.dtype)
    return stored(array.astype(own.working if own.bits < 8 else own.numpy, copy=False), own)


def _without_tensors(literal: Any) -> Any:
    """In a list, NumPy cannot read a tensor of one number if its type is not NumPy's own."""
    if type(literal) is Tensor:
        return literal.numpy()
    nests = isinstance(literal, list | tuple) and literal
    if nests and isinstance(literal[0], list | tuple | Tensor):
        return [*map(_without_tensors, literal)]
    return literal


def _inferred(literal: Any) -> Array:
    """NumPy gives a lossy float64, or objects, for integers that are not all of one signedness."""
    array = np.array(literal)
    if array.dtype.char not in "dO" or not array.size or not _is_whole(literal):
        return array
    exact = np.frompyfunc(int, 1, 1)(np.array(literal, object))
    return np.array(exact, np.int64 if np.max(exact) < 2**63 else np.uint64)


def _is_whole(literal: Any) -> bool:
    if isinstance(literal, list | tuple | range):
        return all(map(_is_whole, literal))
    return isinstance(literal, int) or np.asarray(literal).dtype.kind in "biu"


def require_in_range(numbers: Iterable[Any], dtype: DType) -> None:
    """Refuse Python integers that a 4-bit type does not hold, as NumPy does for its own types."""
    for number in numbers if dtype.bits < 8 else ():
        if type(number) is int and not dtype.min <= number <= dtype.max:
            raise OutOfRangeError(f"Python integer {number} out of bounds for {dtype.name}")


def plain_dtype(spelled: Any) -> DType:
    if (dtype := as_dtype(spelled)).is_quantized:
        raise InvalidTypeError(
            f"{dtype.name} needs a scale and a zero point; "
            "use quantize_per_tensor for real values, or from_int_repr for integers"
        )
    return dtype


def from_values(values: Array, dtype: DType) -> Tensor:
    """Convert an array of a native type. Integers wrap, and floats truncate as in Cast."""
    if dtype.is_floating_point and not dtype.is_native:
        with np.errstate(all="ignore"):
            return make(values.astype(dtype.numpy, copy=False), dtype)
    # NumPy's conversion is quicker, but depends on the processor for floats out of range.
    truncates = values.dtype.kind == "f" and dtype.working.kind in "iu" and values.size
    if truncates and not dtype.min <= float(values.min()) <= float(values.max()) < dtype.max:
        return stored(np.asarray(cast(values, dtype.working)), dtype)
    return stored(values.astype(dtype.working, copy=False), dtype)


@method("astype", "to")
def astype(x: Tensor, dtype: Any, *, copy: bool = True) -> Tensor:
    """Convert the values, which for a quantized tensor are the real ones."""
    if (dtype := as_dtype(dtype)) is x._dtype:
        return tensor(x) if copy else x
    if x._dtype.is_native and dtype.is_native and not x._dtype.is_floating_point:
        return make(x._data.astype(dtype.working), dtype)
    return from_values(values_of(x), plain_dtype(dtype))


@method()
def view(x: Tensor, dtype: Any, *sizes: int) -> Tensor:
    """Reinterpret the bits without a copy. Between widths, the last axis changes its length.

    The integers of a quantized tensor can be viewed, but not written through the view.
    """
    if sizes or isinstance(dtype, int | tuple | list):
        raise InvalidTypeError("view takes a dtype; use reshape to change the shape")
    dtype, data = plain_dtype(dtype), x._data
    if type(data) is Nibbles and dtype.bits == 4:
        packed = _read_only(data.packed, x)
        return make(Nibbles(packed, dtype.working, data.geometry, data.offset), dtype)
    try:
        data = _read_only(_bytes_of(data) if type(data) is Nibbles else data, x)
        if dtype is types.bool and data.view(np.uint8).max(initial=0) > 1:
            raise InvalidValueError("only the bytes 0 and 1 are bool; compare with zero instead")
        if dtype.bits >= 8:
            return make(data.view(dtype.numpy), dtype)
        if not data.ndim or not data.flags.c_contiguous:
            raise InvalidValueError("a 4-bit view needs a contiguous tensor with an axis")
        shape = (*data.shape[:-1], data.shape[-1] * data.itemsize * 2)
        return make(Nibbles.over(data.reshape(-1).view(np.uint8), dtype.working, shape), dtype)
    except REFUSALS as error:
        raise refusal(f"{x._dtype.name} cannot be viewed as {dtype.name}", error) from error


def _bytes_of(data: Nibbles) -> Array:
    if (rows := data.byte_rows()) is None:
        raise InvalidValueError(
            "a wider view of a 4-bit tensor needs contiguous rows of whole bytes; "
            "copy it, with a last axis of even length"
        )
    return rows


def _read_only(array: Array, owner: Tensor) -> Array:
    """Lend a quantized tensor's integers, which its prepacked weights must follow."""
    if owner._quantization is not None:
        array = storage_of(owner).lend(owner._data, array)
        array.flags.writeable = False
    return array
