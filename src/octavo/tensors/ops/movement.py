"""Declare an operation that only moves elements, by a function of NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from octavo.dtypes import dtype as types
from octavo.dtypes.propagation import Move, carried, for_each_element, moved_coordinates
from octavo.dtypes.quantization import Quantization
from octavo.tensors.core.codec import decode
from octavo.tensors.core.nibbles import Nibbles
from octavo.tensors.core.numpy_errors import REFUSALS
from octavo.tensors.core.tensor import Tensor, elements_of, make, quantized_view, values_of
from octavo.tensors.ops.dispatch import OUTPUT_OPTIONS, Function, declare, dispatch, published

# Finding one element's own parameters costs about as much as dequantizing this many in a row.
_GATHERING_COST = 64


def moved(x: Tensor, move: Move, *, selects: bool = True) -> Tensor:
    """Move the elements, and any quantization parameters with them. A move that `selects` is a
    view or an index, and may touch few elements."""
    if x._dtype.bits >= 8:
        data: Any = np.asarray(move(x._data))
    else:
        data = x._data.select(move) if selects else Nibbles.pack(move(x._data.unpack()))
    return following(x, data, move)


def following(x: Tensor, data: Any, move: Move) -> Tensor:
    """Wrap storage that was moved from `x`. If the parameters cannot follow, give float32."""
    if (source := x._quantization) is None:
        return make(data, x._dtype)
    if source.axis is None:
        return with_parameters(x, data, source)
    coordinates = moved_coordinates(source, x.shape, move)
    if parameters := carried(source, coordinates):
        return with_parameters(x, data, parameters)
    if data.size * _GATHERING_COST > x.size:
        return make(np.asarray(move(values_of(x))), types.float32)
    integers = elements_of(make(data, x._dtype)).reshape(-1)
    values = decode(integers, for_each_element(source, coordinates), x._dtype)
    return make(values.reshape(data.shape), types.float32)


def with_parameters(x: Tensor, data: Any, parameters: Quantization) -> Tensor:
    """Return storage that was moved from `x` as a quantized tensor, which may be a view of it."""
    shares = (
        data.packed is x._data.packed
        if type(data) is Nibbles
        else np.may_share_memory(data, x._data)
    )
    return quantized_view(x, data, parameters) if shares else make(data, x._dtype, parameters)


def movement(operator: str = "", *, selects: bool = True) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        def move(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
            return moved(x, lambda array: function(array, *arguments, **options), selects=selects)

        declared = declare(function, operator, move, move)

        def call(x: Any, *arguments: Any, **options: Any) -> Tensor:
            if (
                type(x) is not Tensor
                or not x._dtype.is_native
                or not OUTPUT_OPTIONS.isdisjoint(options)
            ):
                return dispatch(declared, (x, *arguments), options)
            try:
                return make(np.asarray(function(x._data, *arguments, **options)), x._dtype)
            except REFUSALS as error:
                raise declared.refusal(error, options) from error

        return published(function, call)

    return register
