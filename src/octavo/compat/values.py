"""`OrtValue` and `OrtDevice`: arrays in ONNX Runtime's wrapping, all of them on the CPU."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from octavo.compat.absent import absent_function
from octavo.dtypes.bit_fields import BITS
from octavo.dtypes.elements import ANY, Array, Element, from_onnx, name_of, to_onnx
from octavo.dtypes.quantization import checked_integer
from octavo.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from octavo.graph.model import SPELLINGS
from octavo.ops.core.interpreter import blaming

_DLPACK_CPU = (1, 0)


@dataclass(frozen=True)
class OrtDevice:
    @staticmethod
    def make(device_name: str, device_id: int = 0, vendor_id: int = -1) -> OrtDevice:
        require_cpu(device_name)
        return OrtDevice()

    def device_id(self) -> int:
        return 0

    def device_type(self) -> int:
        return 0

    def device_vendor_id(self) -> int:
        return 0


class OrtValue:
    """A tensor, or a sequence, a map or an empty optional. A tensor's memory is never copied."""

    def __init__(self, contents: Any) -> None:
        self.contents: Any = contents.contents if isinstance(contents, OrtValue) else contents

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        require_cpu(device_type)
        if not isinstance(numpy_obj, np.ndarray) or name_of(numpy_obj.dtype) not in ANY:
            kind = getattr(numpy_obj, "dtype", type(numpy_obj).__name__)
            raise InvalidTypeError(f"an OrtValue is made of a NumPy array of numbers, not {kind}")
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> Self:
        """Take an array's bits as another type of the same width, such as bfloat16."""
        dtype = element_of(onnx_element_type)
        if data.itemsize != dtype.itemsize:
            raise InvalidTypeError(f"an array of {data.dtype} does not have the width of {dtype}")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: object = None,
    ) -> Self:
        require_cpu(device_type)
        with blaming("an OrtValue"):
            return cls(np.zeros(_checked_shape(shape), element_of(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, is_bool_tensor: bool = False) -> Self:
        array = np.from_dlpack(data if hasattr(data, "__dlpack__") else _Capsule(data))
        if not array.flags.c_contiguous:
            raise InvalidValueError("an OrtValue shares only contiguous memory; make a copy first")
        return cls(array.view(np.bool_) if is_bool_tensor else array)

    as_sparse_tensor = ort_value_from_sparse_tensor = absent_function(
        "sparse tensors", "give a dense array"
    )

    def numpy(self) -> Array:
        if not self.is_tensor():
            raise InvalidTypeError("this OrtValue is not a tensor")
        return self.contents

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def data_type(self) -> str:
        return _spelled(self.contents)

    def element_type(self) -> int:
        return to_onnx(self.numpy().dtype)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self.contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self.contents, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.contents, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: Array | OrtValue) -> None:
        own, new = self.numpy(), np.asarray(data)
        if (own.dtype, own.size) != (new.dtype, new.size):
            raise InvalidValueError(
                f"an OrtValue of {own.dtype}{list(own.shape)} cannot take "
                f"{new.dtype}{list(new.shape)}"
            )
        if not own.flags.writeable:
            raise InvalidValueError("this OrtValue is read-only; make one of a copy")
        own[...] = new.reshape(own.shape)

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    @property
    def _ortvalue(self) -> Self:
        """ONNX Runtime's native value, which programs reach for to call `to_dlpack`."""
        return self


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    if len(src) != len(dst):
        raise InvalidValueError(f"{len(src)} values cannot be copied to {len(dst)}")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)


def unwrapped(data: Any) -> Any:
    return data.contents if isinstance(data, OrtValue) else data


def require_cpu(device_type: str) -> None:
    if str(device_type).lower() != "cpu":
        raise UnsupportedError(f'octavo has memory only on "cpu", not on "{device_type}"')


def element_of(element_type: Any) -> Element:
    """Return the dtype for a NumPy type or an ONNX type's number, if it can lie in a buffer."""
    with blaming("the element type"):
        dtype = from_onnx(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    if name_of(dtype) not in ANY or dtype.hasobject or BITS[name_of(dtype)] < 8:
        raise UnsupportedError(f"a buffer of {dtype} cannot be bound; give an array to run()")
    return dtype


def array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    """Return a view of memory that the caller owns, and must keep for as long as it is bound."""
    dtype, sizes = element_of(element_type), _checked_shape(shape)
    with blaming("a bound buffer"):
        if not (length := math.prod(sizes) * dtype.itemsize):
            return np.empty(sizes, dtype)
        start = checked_integer(address, "the buffer's address", min_value=1)
        return np.ndarray(sizes, dtype, memoryview((ctypes.c_char * length).from_address(start)))


def _checked_shape(shape: Sequence[int]) -> list[int]:
    return [checked_integer(size, "a size of the shape", min_value=0) for size in shape]


def _spelled(contents: Any) -> str:
    if isinstance(contents, np.ndarray):
        return f"tensor({SPELLINGS[name_of(contents.dtype)]})"
    if isinstance(contents, list):
        return f"seq({_spelled(contents[0]) if contents else ''})"
    return "optional" if contents is None else "map"


@dataclass
class _Capsule:
    """Gives NumPy a bare DLPack capsule, as it would get one from a tensor."""

    capsule: Any

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU
