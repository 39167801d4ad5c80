"""Matrix products with a quantized operand.

If both sides are integers of at most 8 bits, whose scales do not vary along K, the accumulators are
exact and one multiplier follows. Otherwise the product is in float32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from octavo.dtypes.dtype import DTYPES, float32
from octavo.dtypes.elements import Array
from octavo.dtypes.propagation import transposed
from octavo.graph.nodes import Value, constant, untyped
from octavo.tensors.core.codec import as_float32, encode, quantizing
from octavo.tensors.core.programs import run
from octavo.tensors.core.tensor import Tensor, make, storage_of
from octavo.tensors.ops.dispatch import Output
from octavo.tensors.ops.fused import Form, graph_inputs, in_usual_order, output_inputs, real_values
from octavo.tensors.quantization.packed_weights import Weights, weights_of

# An int32 accumulator holds this many products of two differences of bytes.
MAX_K = 1 << 15
# An operand that must be packed or dequantized for one call goes in pieces of about this many
# elements, which stay in cache, if it has several times as many.
_PIECE, _MIN_PIECES = 1 << 19, 4
# A left operand with this many rows is a table. Fewer columns than these do not fill a panel.
_TABLE_ROWS, _PANEL_COLUMNS = 1024, 16

# What decides a graph: the forms of the left operand and of a right one that is not constant,
# whether they are multiplied as integers, whether there is a bias, and the result's dtype.
_Recipe = tuple[Form, Form | None, bool, bool, str]
_ACCUMULATORS = "int32"


def linear_product(
    x: Tensor, w: Tensor, bias: Array | None, output: Output | None, *, at_once: bool
) -> Array:
    """Return the elements of `x @ w.mT + bias`. Both have at least two axes.

    A quantized matrix `w` is prepacked, `at_once` or when it comes a second time.
    """
    integers = _has_integer_rows(x) and _has_integer_rows(w)
    if integers and x._data.shape[-1] > MAX_K:
        return _deep_product(x, w, bias, output, at_once=at_once)
    dtype = output.dtype.name if output else float32.name
    return _product(x, w, bias, output, dtype, integers, at_once)


def is_table(x: Tensor, columns: int) -> bool:
    """Whether a left operand that comes again should be prepacked, in the right one's place."""
    shape = x._data.shape
    is_tall = len(shape) == 2 and shape[0] >= _TABLE_ROWS and columns < _PANEL_COLUMNS
    return is_tall and weights_of(x, at_once=False) is not None


def matrix_transpose(x: Tensor) -> Tensor:
    """`x.mT` for use within one product, without the cost of a public operation."""
    rank = x._data.ndim
    order = (*range(rank - 2), rank - 1, rank - 2)
    swapped = make(x._data.transpose(order), x._dtype)
    if x._quantization is not None:
        swapped._quantization = transposed(x._quantization, order)
        swapped._storage = storage_of(x)
    return swapped


def fits_integer_kernel(x: Tensor) -> bool:
    parameters = x._quantization
    if parameters is None or parameters.block_size:
        return False
    return x._dtype.bits <= 8 and parameters.zero_points.dtype.kind != "f"


def _has_integer_rows(x: Tensor) -> bool:
    parameters = x._quantization
    return bool(parameters and fits_integer_kernel(x) and parameters.axis != x._data.ndim - 1)


def _product(
    x: Tensor,
    w: Tensor,
    bias: Array | None,
    output: Output | None,
    dtype: str,
    integers: bool,
    at_once: bool,
) -> Array:
    is_matrix = w._data.ndim == 2
    weights = weights_of(w, at_once=at_once) if is_matrix else None

    def whole(x: Tensor, w: Tensor | Weights, bias: Array | None) -> Array:
        return _run(x, w, bias, output, dtype, integers)

    def by_rows(w: Tensor | Weights, bias: Array | None) -> Array:
        if not (is_matrix and _is_large(x)) or (integers and x._dtype.bits == 8):
            return whole(x, w, bias)
        return _joined(x, 0, lambda rows: whole(x[rows], w, bias))

    if weights is None:
        if not (is_matrix and _is_large(w)):
            return by_rows(w, bias)
        return _joined(w, -1, lambda rows: by_rows(w[rows], None if bias is None else bias[rows]))
    result = by_rows(weights, bias)
    if (stale := weights.stale_rows) is not None:
        if (patch := weights.patch) is None:
            patch = weights.patch = w[stale]
        stale_bias = None if bias is None else bias[stale]
        result[..., stale] = _product(x, patch, stale_bias, output, dtype, integers, at_once)
    return result


def _is_large(x: Tensor) -> bool:
    return x._quantization is not None and x._data.size >= _PIECE * _MIN_PIECES


def _joined(x: Tensor, axis: int, compute: Callable[[slice], Array]) -> Array:
    """Compute from pieces of an operand's first axis, which is `axis` of the result."""
    length = len(x)
    step = max(1, _PIECE * length // x.size)
    step -= step % _PANEL_COLUMNS if step > _PANEL_COLUMNS else 0
    result = None
    for start in range(0, length, step):
        piece = compute(rows := slice(start, start + step))
        if result is None:
            shape = list(piece.shape)
            shape[axis] = length
            result = np.empty(shape, piece.dtype)
        result[(..., rows) if axis else rows] = piece
    assert result is not None
    return result


def _run(
    x: Tensor,
    w: Tensor | Weights,
    bias: Array | None,
    output: Output | None,
    dtype: str,
    integers: bool,
) -> Array:
    x_form, arrays = _operand_inputs(x, integers)
    if not isinstance(w, Weights):
        w_form, w_arrays = _operand_inputs(w, integers)
        arrays += w_arrays
    if bias is not None:
        arrays.append(bias)
    arrays += output_inputs(output)
    if not isinstance(w, Weights):
        return run(_graph, *arrays, recipe=(x_form, w_form, integers, bias is not None, dtype))
    order, last = x_form[0], arrays[0].ndim - 1
    recipe: _Recipe = (x_form, None, integers, bias is not None, dtype)
    return w.run(_graph, recipe, arrays, ((order.index(last) if order else last,),))


def _operand_inputs(x: Tensor, integers: bool) -> tuple[Form, list[Array]]:
    form, arrays = graph_inputs(x)
    if integers and arrays[1].ndim:
        arrays[1:] = (_broadcastable(x, parameter) for parameter in arrays[1:])
    return form, arrays


def _broadcastable(x: Tensor, parameter: Array) -> Array:
    assert x._quantization
    if (axis := x._quantization.axis) is None:
        return parameter
    return parameter.reshape(len(parameter), *[1] * (x.ndim - 1 - axis))


def _graph(*inputs: Value, recipe: _Recipe, weights: Weights | None = None) -> Value:
    (x_form, w_form, integers, has_bias, dtype), given = recipe, iter(inputs)
    if integers:
        accumulators, multiplier = _integer_product(x_form, w_form, weights, given)
        if dtype == _ACCUMULATORS:
            return accumulators
        if DTYPES[dtype].bits <= 8 and not has_bias:
            scale, zero_point = given
            y = untyped("Mul", as_float32(accumulators), untyped("Div", multiplier, scale))
            return quantizing(y, constant(np.float32(1)), zero_point, dtype=dtype)
        y = untyped("Mul", as_float32(accumulators), multiplier)
    elif weights:
        y = weights.weight_only_product(real_values(x_form, given))
    else:
        assert w_form
        x, rank = real_values(x_form, given), inputs[3 if x_form[1] else 1].ndim
        y = untyped("MatMul", x, _swapped(real_values(w_form, given), rank))
    y = untyped("Add", y, next(given)) if has_bias else y
    return quantizing(y, *given, dtype=dtype) if DTYPES[dtype].is_quantized else y


def _integer_product(
    x_form: Form, w_form: Form | None, weights: Weights | None, given: Iterator[Value]
) -> tuple[Value, Value]:
    """Build the accumulators, and the multiplier that makes real values of them."""
    x, x_scale, x_zero_point = next(given), next(given), next(given)
    parts = weights.parts() if weights else (next(given), next(given), next(given))
    w, w_scale, w_zero_point = parts
    w = _swapped(in_usual_order(w, w_form[0] if w_form else ()), w.ndim)
    if w_scale.ndim > 1:
        w_scale, w_zero_point = (_swapped(p, p.ndim) for p in (w_scale, w_zero_point))
    x = in_usual_order(x, x_form[0])
    accumulators = untyped("MatMulInteger", x, w, x_zero_point, w_zero_point)
    return accumulators, untyped("Mul", x_scale, w_scale)


def _swapped(matrices: Value, rank: int) -> Value:
    return untyped("Transpose", matrices, perm=(*range(rank - 2), rank - 1, rank - 2))


def _deep_product(
    x: Tensor, w: Tensor, bias: Array | None, output: Output | None, *, at_once: bool
) -> Array:
    """Split K so that no int32 accumulator overflows, and add the parts in int64."""
    assert x._quantization and w._quantization
    total = np.zeros((), np.int64)
    for start in range(0, x.shape[-1], MAX_K):
        part = (..., slice(start, start + MAX_K))
        total = total + _product(x[part], w[part], None, None, _ACCUMULATORS, True, at_once)
    w_scales = np.atleast_2d(_broadcastable(w, w._quantization.scales)).swapaxes(-1, -2)
    multiplier = _broadcastable(x, x._quantization.scales) * w_scales
    return scaled_accumulators(total, multiplier, bias, output)


def scaled_accumulators(
    total: Array, multiplier: Array, bias: Array | None, output: Output | None
) -> Array:
    """The epilogue of accumulators that are too wide for a kernel."""
    y = total.astype(np.float32) * multiplier
    y = y if bias is None else y + bias
    return encode(y, *output) if output else y
