"""The integers and parameters inside torchao's tensor subclasses. torchao is never imported."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np

from octavo.dtypes import dtype as types
from octavo.dtypes.dtype import DType
from octavo.dtypes.elements import Array
from octavo.dtypes.quantization import checked
from octavo.errors import UnsupportedError
from octavo.tensors.core.nibbles import Nibbles
from octavo.tensors.core.tensor import Tensor, stored

_FIT_FOUR_BITS = {f"torch.int{bits}" for bits in range(1, 5)}


def is_torchao_tensor(source: Any) -> bool:
    return type(source).__module__.startswith("torchao.")


def from_torchao(source: Any) -> Tensor:
    kind = type(source).__name__
    if getattr(source, "act_pre_scale", None) is not None:
        raise UnsupportedError(
            f"this {kind} scales its inputs by act_pre_scale, which a tensor cannot hold; "
            "fold that into the layer before it"
        )
    if kind in ("Int8Tensor", "IntxUnpackedToInt8Tensor"):
        narrow = str(getattr(source, "target_dtype", "")) in _FIT_FOUR_BITS
        points = source.zero_point
        if points is not None:
            points = _floats(points) if points.is_floating_point() else points.numpy()
        integers = source.qdata.numpy().copy()
        dtype = types.qint4 if narrow else types.qint8
        return _in_blocks(integers, dtype, source.block_size, _floats(source.scale), points)
    if kind == "Int4Tensor":
        packed = source.qdata.contiguous().numpy().view(np.uint8).reshape(-1)
        integers = Nibbles.over(packed, np.dtype(np.int8), tuple(source.shape)).unpack()
        scales, offsets = (_floats(p).swapaxes(-1, -2) for p in (source.scale, source.zero_point))
    elif kind == "Int4OpaqueTensor" and source.qzeros is None:
        integers = _tinygemm_integers(source.qdata, *source.shape)
        scales, offsets = _floats(source.scale_and_zero).transpose(2, 1, 0)
    else:
        raise UnsupportedError(
            f"torchao's {kind} has a layout that Octavo does not read; dequantize it first"
        )
    # These stand for `integer * scale + offset`.
    with np.errstate(all="ignore"):
        points = -offsets / scales if offsets.any() else None
    return _in_blocks(integers, types.qint4, source.block_size, scales, points)


def _floats(source: Any) -> Array:
    return source.detach().float().numpy()


def _in_blocks(
    integers: Array, dtype: DType, block: list[int], scales: Array, zero_points: Array | None
) -> Tensor:
    """torchao gives a block's size on every axis, where Octavo's schemes have one axis."""
    shape = integers.shape
    counts = [-(-n // size) for n, size in zip(shape, block, strict=True)]
    zero_points = np.zeros(counts, np.int8) if zero_points is None else zero_points
    arrays = [parameter.reshape(counts) for parameter in (scales, zero_points)]
    varying = [axis for axis, count in enumerate(counts) if count > 1]
    if not varying:
        parameters = checked(arrays[0], arrays[1], dtype, restoring=True)
    elif len(varying) == 1 and block[varying[0]] == 1:
        parameters = checked(arrays[0].ravel(), arrays[1].ravel(), dtype, shape, varying[0])
    else:
        axis = max((a for a, size in enumerate(block) if size > 1), default=len(shape) - 1)
        for other in set(range(len(shape))) - {axis}:
            arrays = [p.take(np.arange(shape[other]) // block[other], other) for p in arrays]
        parameters = checked(arrays[0], arrays[1], dtype, shape, axis, block[axis])
    return stored(integers, dtype, parameters)


def _tinygemm_integers(packed: Any, rows: int, columns: int) -> Array:
    """PyTorch's order of the nibbles depends on the processor, so pack the digits of each
    element's position to find where it went."""
    torch = import_module("torch")

    def nibbles(data: Any) -> Array:
        return Nibbles.over(data.numpy().reshape(-1), np.dtype(np.uint8), (size,)).unpack()

    size = rows * columns
    positions, sources = torch.arange(size, dtype=torch.int32), np.zeros(size, np.int32)
    for shift in range(0, (size - 1).bit_length(), 4):
        digits = (positions >> shift & 15).reshape(rows, columns)
        moved = torch.ops.aten._convert_weight_to_int4pack_for_cpu(digits, 1)
        sources |= nibbles(moved).astype(np.int32) << shift
    integers = np.empty(size, np.int8)
    integers[sources] = nibbles(packed.contiguous()).view(np.int8) - 8
    return integers.reshape(rows, columns)
