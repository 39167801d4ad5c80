"""What lets other libraries take a tensor: NumPy's protocols and DLPack."""

from __future__ import annotations

from typing import Any

import numpy as np

from octavo.dtypes.dtype import NATIVE
from octavo.dtypes.elements import Array
from octavo.errors import InvalidTypeError, InvalidValueError, NotExportableError
from octavo.tensors.core.conversion import as_tensor
from octavo.tensors.core.tensor import Tensor, method, wrap
from octavo.tensors.interop.pytorch import exported, is_torch_tensor
from octavo.tensors.ops.arithmetic import UFUNCS

__all__ = ["from_dlpack", "to_torch"]

_DLPACK_CPU = (1, 0)


def _shares(x: Tensor) -> bool:
    """Whether `numpy()` gives the tensor's own memory."""
    return x._quantization is None and x._dtype.bits >= 8


@method("__array__")
def _array(x: Tensor, dtype: Any = None, copy: bool | None = None) -> Array:
    if copy is False and not _shares(x):
        raise InvalidValueError(
            f"the values of a {x._dtype.name} tensor cannot be had without a copy"
        )
    return np.array(x.numpy(), dtype, copy=copy if _shares(x) else None)


def _unwrapped(item: Any) -> Any:
    """Replace tensors by arrays. A write to a copy would be lost, so those are read-only."""
    if type(item) in (list, tuple):
        return type(item)(map(_unwrapped, item))
    if type(item) is dict:
        return {key: _unwrapped(value) for key, value in item.items()}
    if type(item) is not Tensor:
        return item
    array = item.numpy()
    if not _shares(item):
        array.flags.writeable = False
    return array


@method("__array_ufunc__")
def _array_ufunc(_: Tensor, ufunc: np.ufunc, use: str, *inputs: Any, **options: Any) -> Any:
    """A ufunc that Octavo has follows Octavo's rules. Any other use runs on the values."""
    if use == "__call__" and not options and ufunc in UFUNCS:
        return UFUNCS[ufunc](*inputs)
    if use == "at" and type(inputs[0]) is Tensor and not _shares(inputs[0]):
        raise InvalidTypeError(f"{ufunc.__name__}.at cannot write to {inputs[0].dtype.name}")
    if use == "at" and type(inputs[0]) is Tensor and not inputs[0]._data.flags.writeable:
        raise InvalidValueError("this view is read-only; copy it first")
    results = getattr(ufunc, use)(*_unwrapped(inputs), **_unwrapped(options))
    several = type(results) is tuple
    results = results if several else (results,)
    outputs = [
        given if given is not None else wrap(result) if _is_wrappable(result) else result
        for result, given in zip(results, options.get("out", [None] * len(results)), strict=True)
    ]
    return tuple(outputs) if several else outputs[0]


def _is_wrappable(result: Any) -> bool:
    return getattr(result, "dtype", None) in NATIVE


@method("__array_function__")
def _array_function(_: Tensor, function: Any, types: Any, arguments: Any, options: Any) -> Any:
    """NumPy's other functions see the values, and return arrays."""
    # A function that came here through `like=` has no dispatcher around it.
    implementation = getattr(function, "_implementation", function)
    return implementation(*_unwrapped(arguments), **_unwrapped(options))


@method("__dlpack__")
def _dlpack(x: Tensor, **options: Any) -> Any:
    if not x._dtype.is_native:
        cure = ".dequantize() or .int_repr()" if x.is_quantized else ".to_torch() or .astype()"
        raise NotExportableError(f"{x._dtype.name} does not go through DLPack; use {cure}")
    data = x._data
    if min(data.strides, default=0) < 0:  # PyTorch aborts the process on a negative stride.
        if options.get("copy") is False:
            raise NotExportableError("a flipped tensor cannot be shared; call .contiguous() first")
        data = data.copy()
    return data.__dlpack__(**options)


method("__dlpack_device__")(lambda x: _DLPACK_CPU)


def from_dlpack(source: Any) -> Tensor:
    """Share the memory of any CPU array that has `__dlpack__`."""
    if type(source) is Tensor or is_torch_tensor(source):
        return as_tensor(source)
    if not hasattr(source, "__dlpack__"):
        raise InvalidTypeError(f"{type(source).__name__} has no __dlpack__; use octavo.tensor")
    try:
        return as_tensor(np.from_dlpack(source))
    except (BufferError, RuntimeError) as error:
        raise NotExportableError(f"the array cannot be shared: {error}") from error


@method()
def to_torch(x: Any) -> Any:
    """Share a plain tensor's memory if PyTorch can, or copy a quantized one bit for bit."""
    return exported(as_tensor(x))
