"""The tensor: its storage and what can be read off it. Operations add their own methods."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy import ndarray

from octavo.dtypes.dtype import NATIVE, DType, as_dtype
from octavo.dtypes.elements import Array
from octavo.dtypes.quantization import Quantization, Shape
from octavo.errors import InvalidTypeError, InvalidValueError
from octavo.tensors.core.codec import decode
from octavo.tensors.core.nibbles import Nibbles
from octavo.tensors.core.storage import Storage

if TYPE_CHECKING:
    from octavo.tensors.core.methods import Methods
else:
    Methods = object

F = TypeVar("F", bound=Callable[..., Any])
_new = object.__new__


class Tensor(Methods):
    """An array of any of Octavo's dtypes. Make one with `octavo.tensor`.

    `_data` is a NumPy array, or `Nibbles` for 4-bit types. A quantized tensor and its views share
    a `_storage`, which is made when first needed. Nothing here keeps the tensor alive, so its
    memory goes with its last reference.
    """

    __slots__ = ("__weakref__", "_data", "_dtype", "_quantization", "_storage")

    _data: Any
    _dtype: DType
    _quantization: Quantization | None
    _storage: Storage | None

    def __init__(self, *_: object) -> None:
        raise InvalidTypeError("make a tensor with octavo.tensor(data, dtype)")

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def shape(self) -> Shape:
        return self._data.shape

    @property
    def ndim(self) -> int:
        return self._data.ndim

    @property
    def size(self) -> int:
        return self._data.size

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take when packed, without scales and zero points."""
        return -(-self._data.size * self._dtype.bits // 8)

    @property
    def is_quantized(self) -> bool:
        return self._quantization is not None

    @property
    def backend(self) -> str:
        return "CPU" if self._quantization is None else "QuantizedCPU"

    def numel(self) -> int:
        return self._data.size

    def element_size(self) -> int:
        return self._dtype.itemsize

    def is_contiguous(self) -> bool:
        data = self._data
        return data.is_contiguous() if type(data) is Nibbles else data.flags.c_contiguous

    def numpy(self) -> Array:
        """Return the values, sharing memory unless they are packed or quantized."""
        if self._dtype.is_quantized:
            return values_of(self)
        if type(self._data) is Nibbles:
            return self._data.unpack().astype(self._dtype.numpy)
        return self._data.view()

    def tolist(self) -> Any:
        return values_of(self).tolist()

    def item(self) -> Any:
        """Return the only element as a Python number: for a quantized tensor, its real value."""
        if self.size != 1:
            raise InvalidValueError(
                f"a tensor of shape {list(self.shape)} is not one number; index or reduce it first"
            )
        return values_of(self).item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    # Without these, Python's `math` would pass a 64-bit integer through a float.
    def __trunc__(self) -> int:
        return int(self.item())

    def __floor__(self) -> int:
        return math.floor(self.item())

    def __ceil__(self) -> int:
        return math.ceil(self.item())

    def __index__(self) -> int:
        if self.ndim or self._dtype.is_quantized or self._dtype.working.kind not in "iu":
            raise InvalidTypeError("only an integer tensor with no axes can be used as an integer")
        return self.item()

    def __len__(self) -> int:
        if not self.ndim:
            raise InvalidTypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification or not self.ndim else repr(self)

    __hash__ = object.__hash__


def make(data: Any, dtype: DType, quantization: Quantization | None = None) -> Tensor:
    """Wrap an array or `Nibbles` as it is. Quantized data must belong to nothing else."""
    made = _new(Tensor)
    made._data, made._dtype, made._quantization = data, dtype, quantization
    if quantization is not None:
        made._storage = None
    return made


def storage_of(x: Tensor) -> Storage:
    if x._storage is None:
        x._storage = Storage(x)
    return x._storage


def quantized_view(x: Tensor, data: Any, quantization: Quantization) -> Tensor:
    """Wrap data that lies in a quantized tensor's memory."""
    made = make(data, x._dtype, quantization)
    made._storage = storage_of(x)
    made._storage.add_view(made)
    return made


def wrap(result: Any) -> Tensor:
    """Wrap what NumPy computed: an array or a scalar of one of its own types."""
    made = _new(Tensor)
    made._data = result = result if type(result) is ndarray else np.asarray(result)
    made._dtype = NATIVE.get(result.dtype) or as_dtype(result.dtype)
    made._quantization = None
    return made


def stored(elements: Array, dtype: DType, quantization: Quantization | None = None) -> Tensor:
    """Wrap elements as `elements_of` gives them, packing 4-bit ones."""
    return make(Nibbles.pack(elements) if dtype.bits < 8 else elements, dtype, quantization)


def elements_of(x: Tensor) -> Array:
    """Return the stored elements in whole bytes."""
    return x._data.unpack() if x._dtype.bits < 8 else x._data


def copied(x: Tensor) -> Any:
    """Return a copy of the storage, with its axes in the same order in memory unless packed."""
    return x._data.copy() if x._dtype.bits < 8 else x._data.copy("K")


def values_of(x: Tensor) -> Array:
    """Return the real values in one of NumPy's own types."""
    if x._quantization is not None:
        return decode(elements_of(x), x._quantization, x._dtype)
    return elements_of(x).astype(x._dtype.working, copy=False)


def method(*names: str) -> Callable[[F], F]:
    """Make a function a method of tensors, under its own name unless others are given."""

    def attach(function: F) -> F:
        for name in names or [function.__name__]:
            setattr(Tensor, name, function)
        return function

    return attach
