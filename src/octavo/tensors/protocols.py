"""The pickle protocol. Pickles name `restored` by this module, so neither can move."""

from __future__ import annotations

from typing import Any

from octavo.dtypes.dtype import DType
from octavo.dtypes.elements import Array
from octavo.dtypes.quantization import checked
from octavo.tensors.core.nibbles import Nibbles
from octavo.tensors.core.tensor import Tensor, make, method, storage_of


@method("__reduce__")
def _reduce(x: Tensor) -> tuple[Any, ...]:
    """The elements are one NumPy array, which protocol 5 can send without a copy."""
    dtype, parameters = x._dtype, x._quantization
    bits = x._data.copy().packed if dtype.bits < 8 else x._data.view(f"u{dtype.itemsize}")
    if parameters is None:
        return restored, (bits, dtype, x.shape, None)
    if dtype.bits >= 8:
        bits = storage_of(x).lend(x._data, bits)
    arrays = parameters.given.copy(), parameters.zero_points.copy()
    return restored, (bits, dtype, x.shape, (*arrays, parameters.axis, parameters.block_size))


def restored(bits: Array, dtype: DType, shape: tuple[int, ...], described: Any) -> Tensor:
    """A quantized tensor shares only a read-only buffer, such as one in Ray's object store."""
    parameters = None
    if described:
        scales, zero_points, axis, block_size = described
        parameters = checked(scales, zero_points, dtype, shape, axis, block_size, restoring=True)
    if parameters and bits.flags.writeable and not bits.flags.owndata:
        bits = bits.copy("K")
    data = Nibbles.over(bits, dtype.working, shape) if dtype.bits < 8 else bits.view(dtype.numpy)
    made = make(data, dtype, parameters)
    if parameters and not bits.flags.writeable:
        storage_of(made).lend_forever(data)
    return made
