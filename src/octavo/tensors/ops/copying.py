"""`copy_`, which can give a quantized tensor and its views new parameters."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.dtypes.propagation import through_any_move
from octavo.tensors.core.conversion import as_tensor
from octavo.tensors.core.nibbles import element_addresses
from octavo.tensors.core.numpy_errors import REFUSALS, refusal
from octavo.tensors.core.storage import Data, start_address
from octavo.tensors.core.tensor import Tensor, elements_of, method, storage_of


@method()
def copy_(x: Tensor, source: Any) -> Tensor:
    """Assign to every element.

    As in PyTorch, a quantized tensor takes the parameters of a source of its own dtype, and its
    views follow. A view of only part of a tensor keeps its parameters, which the rest still needs.
    """
    if x._quantization is None or (source := as_tensor(source))._dtype is not x._dtype:
        return x.fill(source)
    storage, steps = storage_of(x), zip(x.shape, x._data.strides, strict=True)
    if x.size != storage.size or any(n > 1 and not stride for n, stride in steps):
        return x.fill(source)
    if source.shape != x.shape:
        source = source.broadcast_to(x.shape)
    if (parameters := source._quantization) is None:
        return x.fill(source)
    try:
        x._data[...] = elements_of(source)
    except REFUSALS as error:
        raise refusal("copy_", error) from error
    storage.prepacked = {}
    for view in storage.tensors():
        move = partial(_as_seen_by, view._data, x._data)
        view._quantization = (
            parameters if view is x else through_any_move(parameters, x.shape, move)
        )
    return x


def _as_seen_by(view: Data, whole: Data, array: Array) -> Array:
    """Given a number for each element of `whole`, return those of a view of the same memory."""
    everywhere, seen = (
        element_addresses(start_address(data), data.shape, data.strides, lambda x: x)
        for data in (whole, view)
    )
    first = everywhere.min()
    by_address = np.empty(everywhere.max() - first + 1, array.dtype)
    by_address[everywhere - first] = array
    return by_address[seen - first]
