"""Declare an operation by a function of NumPy arrays.

Tensors of NumPy's own types go straight to it. Narrower types compute in their working type and
round or wrap once at the end.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from octavo.dtypes.dtype import NATIVE, DType
from octavo.dtypes.promotion import promoted
from octavo.errors import InvalidTypeError
from octavo.tensors.core.conversion import as_tensor, from_values, require_in_range
from octavo.tensors.core.numpy_errors import REFUSALS
from octavo.tensors.core.tensor import Tensor, elements_of, stored, values_of, wrap
from octavo.tensors.ops.dispatch import (
    OUTPUT_OPTIONS,
    WEAK,
    Function,
    Operation,
    declare,
    dispatch,
    on_real_values,
    published,
)

_NUMPY = frozenset({ndarray, *(element.type for element in NATIVE)})


def computed(
    operator: str = "",
    quantized: Function | None = None,
    *,
    operands: int = 1,
    promotes: bool = True,
    engine: Function | None = None,
    fuses_output: bool = False,
) -> Callable[[Function], Function]:
    """`quantized` receives the plain function and then the arguments. An `engine` does what the
    declared function does, directly.
    """

    def register(described: Function) -> Function:
        function = engine or described
        plain = partial(in_common_dtype if promotes else _as_they_are, function, operands)
        declared = declare(
            described,
            operator,
            plain,
            quantized and partial(quantized, plain),
            operands=operands,
            fuses_output=fuses_output,
            promotes=promotes,
        )
        if operands == 1:
            return published(described, _unary(declared, function))
        return published(described, _binary(declared, function))

    return register


def in_common_dtype(function: Function, count: int, *arguments: Any, **options: Any) -> Any:
    """Apply a function of arrays to arguments of which the first `count` are operands."""
    dtype: Any = None
    arrays, native = list(arguments), True
    for i, x in enumerate(arguments):
        if type(x) is Tensor:
            arrays[i], native = x._data, native and x._dtype.is_native
            if i < count and x._dtype is not dtype:
                dtype = promoted(dtype, x._dtype) if dtype else x._dtype
    if native:
        return wrap(function(*arrays, **options))
    arrays = [
        values_of(x).astype(dtype.working, copy=False) if type(x) is Tensor else x
        for x in arguments
    ]
    result = np.asarray(function(*arrays, **options))
    if dtype.is_native or result.dtype != dtype.working:
        return wrap(result)
    require_in_range(arguments[:count], dtype)
    return from_values(result, dtype)


def _as_they_are(function: Function, count: int, *arguments: Any, **options: Any) -> Tensor:
    arrays = [values_of(x) if type(x) is Tensor else x for x in arguments]
    if count == 2:
        a, b = arguments
        arrays = [_beside(arrays[0], b), _beside(arrays[1], a)]
    return wrap(function(*arrays, **options))


def _beside(operand: Any, other: Any) -> Any:
    """Round a Python number to a narrow float type, so that it equals a tensor made from it."""
    if type(operand) not in WEAK or type(other) is not Tensor:
        return operand
    dtype = other._dtype
    if dtype.is_native or not dtype.is_floating_point or not dtype.min <= operand <= dtype.max:
        return operand
    return values_of(as_tensor(operand, dtype))


def keeping_order(plain: Function, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """With one scale, the integers are in the order of the values, so pick among the integers."""
    assert x._quantization
    if x._quantization.axis is not None:
        return on_real_values(plain, x, *arguments, **options)
    picked = plain(wrap(elements_of(x)), *arguments, **options)
    return stored(picked._data, x._dtype, x._quantization)


def by_order(plain: Function, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """Like `keeping_order`, for a result that is positions."""
    assert x._quantization
    if x._quantization.axis is not None:
        return on_real_values(plain, x, *arguments, **options)
    return plain(wrap(elements_of(x)), *arguments, **options)


def refusing_quantized(*_: Any, **__: Any) -> Tensor:
    raise InvalidTypeError("a quantized tensor's values are real and have no bits; use .int_repr()")


# The functions below skip `dispatch` for native tensors, which it would only hand to NumPy.


def _unary(declared: Operation, function: Function) -> Function:
    def call(x: Any, *arguments: Any, **options: Any) -> Any:
        if type(x) is Tensor and x._dtype.is_native and OUTPUT_OPTIONS.isdisjoint(options):
            try:
                return wrap(function(x._data, *arguments, **options))
            except REFUSALS as error:
                raise declared.refusal(error, options) from error
        return dispatch(declared, (x, *arguments), options)

    return call


def _binary(declared: Operation, function: Function) -> Function:
    def call(a: Any, b: Any, **options: Any) -> Any:
        first, x = (a._dtype, a._data) if type(a) is Tensor else (_native_dtype(a), a)
        second, y = (b._dtype, b._data) if type(b) is Tensor else (_native_dtype(b), b)
        first = second if type(a) in WEAK else first
        second = first if type(b) in WEAK else second
        if options or not (first and second and first.is_native and second.is_native):
            return dispatch(declared, (a, b), options)
        try:
            if first is not second and declared.promotes:
                promoted(first, second)  # This refuses uint64 with a signed integer.
            return wrap(function(x, y))
        except REFUSALS as error:
            raise declared.refusal(error) from error

    return call


def _native_dtype(data: Any) -> DType | None:
    return NATIVE.get(data.dtype) if type(data) in _NUMPY else None
