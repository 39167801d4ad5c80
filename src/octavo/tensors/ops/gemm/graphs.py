"""Run a matrix product or a convolution as a compiled graph.

A quantized product is spelled as a QDQ model would spell it, so the compiler finds the same integer
kernels: dequantize both sides, multiply, add the bias, quantize.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from octavo.dtypes.dtype import DType, float32
from octavo.dtypes.elements import Array
from octavo.dtypes.quantization import Shape
from octavo.graph.nodes import Value, untyped
from octavo.tensors.core.codec import dequantizing, quantizing
from octavo.tensors.core.programs import Attributes, inverse, run
from octavo.tensors.core.tensor import Tensor, elements_of, make, stored
from octavo.tensors.ops.dispatch import Output
from octavo.tensors.ops.nn.images import CHANNELS_LAST, laid_out
from octavo.tensors.quantization.packed_weights import Weights
from octavo.tensors.quantization.quantize import dequantize

_CHANNELS_FIRST = inverse(CHANNELS_LAST)

# How an operand enters the graph: the axis and block size of its scales and zero points, unless it
# is real values, and the order of its axes in memory, unless that is the usual one.
_Form = tuple[tuple[int | None, int] | None, Shape]
# What decides a graph: the function that combines the operands and its attributes, the forms of the
# operands that are not constant, whether there is a bias, and any dtype to quantize to. Each call
# makes one, and a plain tuple is the quickest to make.
_Recipe = tuple[Callable[..., Value], Attributes, tuple[_Form, ...], bool, DType | None]


def _entering(x: Tensor, *, images: bool = False) -> tuple[_Form, list[Array]]:
    parameters = x._quantization
    first = elements_of(x) if parameters else dequantize(x)._data
    first, order = laid_out(first) if images else (first, ())
    if parameters is None:
        return (None, order), [first]
    layout = (parameters.axis, parameters.block_size)
    return (layout, order), [first, parameters.scales, parameters.zero_points]


def _real(form: _Form, inputs: Iterator[Value]) -> Value:
    layout, order = form
    first = untyped("Transpose", next(inputs), perm=inverse(order)) if order else next(inputs)
    if layout is None:
        return first
    axis, block_size = layout
    return dequantizing(first, next(inputs), next(inputs), axis=axis or 0, block_size=block_size)


def multiplied(x: Value, w: Value | Weights, bias: Value | None, depth_axis: int = 0) -> Value:
    y = w.nibble_product(x, depth_axis) if isinstance(w, Weights) else None
    if y is None:
        w = w.real() if isinstance(w, Weights) else w
        y = untyped("MatMul", x, untyped("Transpose", w, perm=(1, 0)) if depth_axis else w)
    return untyped("Add", y, bias) if bias else y


def convolved(x: Value, w: Value | Weights, bias: Value | None, **window: Any) -> Value:
    return untyped("Conv", x, w.real() if isinstance(w, Weights) else w, bias, **window)


def _graph(*inputs: Value, recipe: _Recipe, weights: Weights | None = None) -> Value:
    (combine, attributes, forms, biased, dtype), given = recipe, iter(inputs)
    w, x = weights or _real(forms[0], given), _real(forms[-1], given)
    y = combine(x, w, next(given) if biased else None, **dict(attributes))
    if dtype:
        y = quantizing(y, *given, dtype=dtype)
    # The kernel writes channels last, which is also how the next convolution reads.
    return untyped("Transpose", y, perm=CHANNELS_LAST) if combine is convolved else y


def run_product(
    combine: Callable[..., Value],
    attributes: Attributes,
    x: Tensor,
    w: Tensor | Weights,
    bias: Tensor | None,
    output: Output | None,
) -> Tensor:
    """`combine` is `multiplied` or `convolved`, and receives the `attributes`."""
    images, biased, dtype = combine is convolved, bias is not None, output and output.dtype
    form, arrays = _entering(x, images=images)
    if bias is not None:
        arrays.append(bias._data if bias._dtype is float32 else dequantize(bias)._data)
    if output:
        arrays += output.parameters.scales, output.parameters.zero_points
    if isinstance(w, Weights):
        depth_axis = 1 if images and not form[1] else arrays[0].ndim - 1
        recipe: _Recipe = (combine, attributes, (form,), biased, dtype)
        result = w.run(_graph, recipe, arrays, ((depth_axis,),))
    else:
        weights_form, weights_arrays = _entering(w)
        recipe = (combine, attributes, (weights_form, form), biased, dtype)
        fixed = ((0, 1, 2, 3),) if images else ()
        result = run(_graph, *weights_arrays, *arrays, fixed=fixed, recipe=recipe)
    made = stored(result, output.dtype, output.parameters) if output else make(result, float32)
    if images:
        made._data = made._data.transpose(_CHANNELS_FIRST)
    return made
