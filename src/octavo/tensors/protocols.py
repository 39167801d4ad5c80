"""The pickle protocol. Pickles name `restored` by this module, so neither can move."""

from __future__ import annotations

from typing import Any

from octavo.dtypes.dtype import DType
from octavo.dtypes.elements import Array
from octavo.dtypes.quantization import checked
from octavo.tensors.core.nibbles import Nibbles
from octavo.tensors.core.tensor import Tensor, make, method


@method("__reduce__")
def _reduce(x: Tensor) -> tuple[Any, ...]:
    """The elements are one NumPy array, which protocol 5 can send without a copy."""
    dtype, parameters = x._dtype, x._quantization
    bits = x._data.copy().packed if dtype.bits < 8 else x._data.view(f"u{dtype.itemsize}")
    described = parameters and (
        *(parameters.given, parameters.zero_points),
        *(parameters.axis, parameters.block_size),
    )
    return restored, (bits, dtype, x.shape, described)


def restored(bits: Array, dtype: DType, shape: tuple[int, ...], described: Any) -> Tensor:
    parameters = described and checked(described[0], described[1], dtype, shape, *described[2:])
    data = Nibbles.over(bits, dtype.working, shape) if dtype.bits < 8 else bits.view(dtype.numpy)
    return make(data, dtype, parameters)
