"""Declare a layer by the small graph that computes it.

A quantized input is dequantized, and a result with `scale=` quantized, inside that graph. On an
image of 64 thousand elements a kernel takes less time than checking its arguments does, so a call
that repeats an earlier one's shapes and options goes straight to its plan.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from octavo.dtypes import dtype as types
from octavo.dtypes.dtype import DType
from octavo.dtypes.elements import Array
from octavo.dtypes.promotion import promoted
from octavo.dtypes.quantization import Shape
from octavo.graph.nodes import Value, constant, untyped
from octavo.tensors.core.codec import dequantizing, quantizing
from octavo.tensors.core.conversion import from_values
from octavo.tensors.core.numpy_errors import REFUSALS
from octavo.tensors.core.programs import (
    Attributes,
    inverse,
    on_new_threads,
    plan,
    types_of,
)
from octavo.tensors.core.tensor import Tensor, elements_of, make, stored, values_of, wrap
from octavo.tensors.ops.dispatch import (
    OUTPUT_OPTIONS,
    Function,
    Output,
    declare,
    dispatch,
    published,
)
from octavo.tensors.ops.fused import (
    Form,
    in_memory_order,
    in_usual_order,
    output_inputs,
    real_values,
)
from octavo.tensors.ops.movement import moved

_CALLS_KEPT = 1024
_IMMUTABLE = frozenset({int, float, bool, str, type(None), DType})


class Kind(Enum):
    """What a layer's graph may do with a quantized input other than dequantize it first."""

    GENERAL = auto()
    # From one byte to another, it is a table of 256 entries.
    ELEMENTWISE = auto()
    # It takes bytes with their zero point as its last input, and the scale is applied afterwards.
    LINEAR = auto()
    # It only moves or selects elements, so the integers move and keep their parameters.
    MOVEMENT = auto()


class Layer(NamedTuple):
    """`build(x, *parameters, **attributes)` gives a result of the same rank as `x`.

    Float `parameters` are converted to the input's type. The sizes of the input's `fixed` axes, and
    with `fixed_taps` the first of each parameter, are compiled in.
    """

    build: Callable[..., Value]
    attributes: Attributes = ()
    parameters: tuple[Array, ...] = ()
    fixed: tuple[int, ...] = ()
    kind: Kind = Kind.GENERAL
    fixed_taps: bool = False


def _graph(
    *inputs: Value,
    build: Callable[..., Value],
    own: Attributes,
    kind: Kind,
    form: Form,
    dtype: str | None,
) -> Value:
    given, (order, scheme) = iter(inputs[:-2] if dtype else inputs), form

    def finished(y: Value) -> Value:
        return quantizing(y, *inputs[-2:], dtype=dtype) if dtype else y

    is_bytes = scheme == (None, 0, False) and inputs[0].dtype.itemsize == 1
    if is_bytes and kind is Kind.ELEMENTWISE and dtype and types.DTYPES[dtype].bits <= 8:
        x, scale, zero_point = _first_three(given)
        every = constant(np.arange(256, dtype=np.uint8).view(x.dtype))
        table = finished(build(dequantizing(every, scale, zero_point), **dict(own)))
        return untyped("octavo.LookUp", x, table)
    if is_bytes and kind is Kind.LINEAR:
        x, scale, zero_point = _first_three(given)
        y = untyped("Mul", build(in_usual_order(x, order), *given, zero_point, **dict(own)), scale)
    else:
        y = build(real_values(form, given), *given, **dict(own))
    return untyped("Transpose", finished(y), perm=order) if order else finished(y)


def _first_three(given: Iterator[Value]) -> tuple[Value, Value, Value]:
    return next(given), next(given), next(given)


class _Prepared:
    """A layer's plan for inputs of one shape, layout and scheme.

    The result lies in memory as the input does, so that a chain of layers never transposes.
    """

    def __init__(self, layer: Layer, x: Tensor, output: Output | None) -> None:
        source, order = in_memory_order(elements_of(x))
        parameters = x._quantization if output or layer.kind is not Kind.MOVEMENT else None
        real = np.dtype(np.float32) if parameters or source.dtype.kind != "f" else source.dtype
        self.arrays = [
            p.astype(real, copy=False) if p.dtype.kind == "f" else p for p in layer.parameters
        ]
        self.arrays += output_inputs(output)
        # The positions in `arrays` that each call fills, and those of the arguments that fill them.
        self.from_arguments: list[tuple[int, int]] = []
        self._order: Shape = order
        self._restore, self._dequantizes = inverse(order), bool(parameters)
        self._requested = output and output.parameters
        self._dtype = output.dtype if output else types.float32 if parameters else x._dtype
        packs = self._dtype.bits < 8
        self._element = self._dtype.working if packs else self._dtype.numpy
        self._wrap: Function = stored if packs else make
        scheme, own = None, []
        if parameters:
            scheme = (parameters.axis, parameters.block_size, parameters.has_float_zero_points)
            own = [parameters.scales, parameters.zero_points]
        is_flat = layer.kind is Kind.ELEMENTWISE and (not parameters or parameters.axis is None)
        first = (source.dtype, (source.size,) if is_flat else source.shape)
        fixed = (
            tuple(map(order.index, layer.fixed)) if order else layer.fixed,
            *[()] * len(own),
            *[(0,) * layer.fixed_taps] * len(layer.parameters),
        )
        attributes = {
            "build": layer.build,
            "own": layer.attributes,
            "kind": layer.kind,
            "form": (() if is_flat else order, scheme),
            "dtype": output and output.dtype.name,
        }
        kinds = (first, *types_of([*own, *self.arrays]))
        compiled = plan(_graph, tuple(attributes.items()), kinds, fixed)
        self._launch, self._shape = compiled.launch, source.shape if is_flat else compiled.shape

    def __call__(self, x: Tensor, arguments: Sequence[Any] = ()) -> Tensor:
        source = x._data if x._dtype.bits >= 8 else x._data.unpack()
        parameters, arrays, y = x._quantization, self.arrays, np.empty(self._shape, self._element)
        if self.from_arguments:
            arrays = arrays.copy()
            for position, argument in self.from_arguments:
                arrays[position] = _array_of(arguments[argument])
        result = y
        if self._order:
            source, result = source.transpose(self._order), y.transpose(self._restore)
        if parameters and self._dequantizes:
            self._launch([source, parameters.scales, parameters.zero_points, *arrays, y])
            parameters = self._requested
        else:
            self._launch([source, *arrays, y])
        return self._wrap(result, self._dtype, parameters)


def on_array(layer: Layer, x: Array) -> Array:
    """Compute in the array's own type, which is one of NumPy's."""
    return _Prepared(layer, tensor := wrap(x), None)(tensor)._data


def _runs_as_it_is(layer: Layer, x: Tensor, output: Output | None) -> bool:
    """Whether the layer's graph takes the tensor's own elements."""
    parameters = x._quantization
    if layer.kind is Kind.MOVEMENT and not output:
        return parameters is None or parameters.axis is None
    return parameters is not None or (x._dtype.is_floating_point and x._dtype.bits >= 32)


def _computed(layer: Layer, x: Tensor, output: Output | None) -> Tensor:
    if _runs_as_it_is(layer, x, output):
        return _Prepared(layer, x, output)(x)
    if layer.kind is Kind.MOVEMENT:
        return moved(x, lambda array: on_array(layer, array), selects=False)
    # As in NumPy, a function of integers has the narrowest float type that holds them, and a mean
    # is float64. Narrow floats compute in float32 and round once.
    dtype = x._dtype
    if not dtype.is_floating_point:
        dtype = promoted(dtype, types.float16 if layer.kind is Kind.ELEMENTWISE else types.float64)
    values = values_of(x).astype(np.float64 if dtype is types.float64 else np.float32)
    return from_values(on_array(layer, values), dtype)


def _array_of(argument: Any) -> Array:
    return argument._data if type(argument) is Tensor else argument


def _key_of(argument: Any) -> Any:
    kind = type(argument)
    if kind is int or kind is float:
        return argument
    if kind is Tensor:
        return Tensor, argument._dtype.name, argument._data.shape
    if kind is ndarray:
        return ndarray, argument.dtype, argument.shape
    return argument.name if kind is DType else argument


def _is_immutable(argument: Any) -> bool:
    kind = type(argument)
    return kind in _IMMUTABLE or (
        kind is tuple and all(type(part) in _IMMUTABLE for part in argument)
    )


def _repeatable(
    layer: Layer, x: Tensor, output: Output | None, arguments: Sequence[Any]
) -> _Prepared | None:
    """Prepare a call, if each argument is either in its key or an input of its plan as it is."""
    if not _runs_as_it_is(layer, x, output):
        return None
    prepared, used = _Prepared(layer, x, output), set()
    for number, argument in enumerate(arguments):
        if not _is_immutable(argument):
            same = (i for i, array in enumerate(prepared.arrays) if array is _array_of(argument))
            if (position := next(same, None)) is None or position in used:
                return None
            used.add(position)
            prepared.from_arguments.append((position, number))
    for position in used:
        prepared.arrays[position] = np.empty(0)  # The cache must not keep the caller's arrays.
    return prepared


def layer(operator: str = "") -> Callable[[Callable[..., Layer]], Function]:
    """The declared function checks the arguments and describes the `Layer`."""

    def register(describe: Callable[..., Layer]) -> Function:
        def compute(
            x: Tensor, *arguments: Any, output: Output | None = None, **options: Any
        ) -> Tensor:
            return _computed(describe(x, *arguments, **options), x, output)

        declared = declare(describe, operator, compute, compute, fuses_output=True)
        general = published(describe, lambda *given, **options: dispatch(declared, given, options))
        return repeated(describe)(general)

    return register


def repeated(describe: Callable[..., Layer | None]) -> Callable[[Function], Function]:
    """Let a call that is like an earlier one run the described layer, which must give what the
    operation does. Calls that are described as None always take the general way."""

    def extend(general: Function) -> Function:
        calls: dict[Hashable, _Prepared] = {}
        on_new_threads.append(calls.clear)

        def call(x: Any, *arguments: Any, **options: Any) -> Tensor:
            if type(x) is not Tensor or x._dtype.bits < 8:
                return general(x, *arguments, **options)
            data, parameters, values = x._data, x._quantization, (*arguments, *options.values())
            scheme = parameters and (
                parameters.axis,
                parameters.block_size,
                parameters.zero_points.dtype,
            )
            key = (
                data.shape,
                data.strides,
                x._dtype.name,
                scheme,
                tuple(options),
                *map(_key_of, values),
            )
            try:
                if prepared := calls.get(key):
                    return prepared(x, values)
            except REFUSALS:  # An argument has no hash, or the general way explains what is wrong.
                return general(x, *arguments, **options)
            result = general(x, *arguments, **options)
            requested = {name: options.pop(name, None) for name in OUTPUT_OPTIONS}
            output = None
            if parameters and result._quantization and requested["scale"] is not None:
                output = Output(result._quantization, result._dtype)
            elif any(value is not None for value in requested.values()):
                return result
            if len(calls) >= _CALLS_KEPT:
                calls.clear()
            described = describe(x, *arguments, **options)
            if described and (prepared := _repeatable(described, x, output, values)):
                calls[key] = prepared
            return result

        return published(general, call)

    return extend
