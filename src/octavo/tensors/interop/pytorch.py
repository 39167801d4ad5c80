"""Tensors to and from PyTorch, which is imported only here and only when asked for."""

from __future__ import annotations

import math
import sys
from importlib import import_module
from typing import Any

import numpy as np

from octavo.dtypes import dtype as types
from octavo.dtypes.dtype import as_dtype, torch_name
from octavo.dtypes.elements import Array
from octavo.dtypes.quantization import checked
from octavo.errors import InvalidTypeError, UnsupportedError
from octavo.tensors.core.nibbles import Nibbles
from octavo.tensors.core.tensor import Tensor, elements_of, make, stored
from octavo.tensors.interop.torchao import from_torchao, is_torchao_tensor

__all__ = ["from_torch"]


def loaded_torch() -> Any:
    """Return PyTorch if it has been imported. Until then, none of its objects can exist."""
    return sys.modules.get("torch")


def is_torch_tensor(data: Any) -> bool:
    return (torch := loaded_torch()) is not None and isinstance(data, torch.Tensor)


def from_torch(source: Any) -> Tensor:
    """Share a plain tensor's memory, or copy a quantized one bit for bit."""
    if not is_torch_tensor(source):
        raise InvalidTypeError(f"from_torch takes a torch.Tensor, not {type(source).__name__}")
    torch = import_module("torch")
    if source.device.type != "cpu" or source.layout != torch.strided:
        raise InvalidTypeError("only dense CPU tensors convert; call .cpu() or .to_dense() first")
    if is_torchao_tensor(source):
        return from_torchao(source)
    dtype = as_dtype(source.dtype)
    if not dtype.is_quantized:
        if dtype.bits < 8:
            raise UnsupportedError(f"PyTorch defines no layout for {source.dtype}; use torch.uint8")
        source = source.detach().resolve_neg()
        bits = source if dtype.is_native else source.view(getattr(torch, f"uint{dtype.bits}"))
        return make(bits.numpy().view(dtype.numpy), dtype)

    shape = tuple(source.shape)
    if source.qscheme() == torch.per_tensor_affine:
        parameters = checked(source.q_scale(), source.q_zero_point(), dtype)
    else:
        vectors = source.q_per_channel_scales(), source.q_per_channel_zero_points()
        parameters = checked(*vectors, dtype, shape, source.q_per_channel_axis())
    integers = source.int_repr().numpy()
    if dtype.bits < 8:
        packed = integers.reshape(-1)[: (math.prod(shape) + 1) // 2]
        return make(Nibbles.over(packed, dtype.working, shape), dtype, parameters)
    return stored(integers, dtype, parameters)


def exported(x: Tensor) -> Any:
    torch, dtype, parameters = import_module("torch"), x._dtype, x._quantization
    if dtype.code is None or dtype in (types.int4, types.uint4):
        cure = "dequantize it" if parameters else "convert it with .astype(octavo.int8)"
        raise UnsupportedError(f"PyTorch has no tensors of {dtype.name}; {cure} first")
    theirs = getattr(torch, torch_name(dtype))
    if parameters is None:
        bits = x._data if dtype.is_native else x._data.view(f"u{dtype.itemsize}")
        return torch.from_numpy(_shareable(bits)).view(theirs)
    if (
        parameters.has_float_zero_points
        and parameters.axis is not None
        and not parameters.block_size
    ):
        return _with_float_zero_points(x, theirs)
    unusual = parameters.block_size or parameters.has_float_zero_points
    if unusual or (dtype.bits < 8 and parameters.axis is not None):
        raise UnsupportedError(
            f"PyTorch has no {parameters.scheme} tensors of {dtype.name} with these zero points; "
            "dequantize it first"
        )
    integers = torch.from_numpy(_shareable(elements_of(x)))
    if parameters.axis is not None:
        scales = torch.from_numpy(parameters.given.astype(np.float64))
        zero_points = torch.from_numpy(parameters.zero_points.astype(np.int64))
        arguments = (integers.contiguous(), scales, zero_points, parameters.axis)
        return torch._make_per_channel_quantized_tensor(*arguments)
    scale, zero_point = parameters.given.item(), parameters.zero_points.item()
    if dtype.bits >= 8:
        return torch._make_per_tensor_quantized_tensor(integers.contiguous(), scale, zero_point)
    made = torch._empty_affine_quantized(x.shape, scale=scale, zero_point=zero_point, dtype=theirs)
    return _filled(made, x)


def _with_float_zero_points(x: Tensor, dtype: Any) -> Any:
    torch, parameters = import_module("torch"), x._quantization
    assert parameters
    scales, zero_points = map(torch.tensor, (parameters.scales, parameters.zero_points))
    made = torch._empty_per_channel_affine_quantized(
        x.shape, scales=scales, zero_points=zero_points, axis=parameters.axis, dtype=dtype
    )
    return _filled(made, x)


def _filled(made: Any, x: Tensor) -> Any:
    """Copy the integers into an empty quantized tensor of PyTorch's."""
    torch, data = import_module("torch"), x._data.copy()
    raw = torch.from_numpy(data.packed if x._dtype.bits < 8 else data.reshape(-1).view(np.uint8))
    torch.empty(0, dtype=torch.uint8).set_(made.untyped_storage())[: len(raw)] = raw
    return made


def _shareable(array: Array) -> Array:
    """PyTorch has neither read-only tensors nor negative strides."""
    fine = array.flags.writeable and array.flags.aligned and min(array.strides, default=0) >= 0
    return array if fine else array.copy()
