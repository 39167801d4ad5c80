"""Weights of 2, 4 or 8 bits, packed into bytes and scaled in blocks."""

from functools import partial
from operator import index, mul
from typing import Any

import numpy as np

from octavo.dtypes.bit_fields import pack_bits, unpack_bits
from octavo.dtypes.elements import Array, is_integer
from octavo.errors import InvalidIndexError, InvalidValueError
from octavo.graph.assumptions import require_at_most, require_equal
from octavo.graph.dims import Size, ceil_div, product
from octavo.graph.expression import Expr, apply, clip, where
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.build import as_value, compute, op
from octavo.ops.core.operands import check_choice, widened
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    constants,
    expand,
    refuse,
    require_dtype,
    require_rank,
    require_stretches,
)
from octavo.ops.core.table import Trait, composite, operator
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.math.matmul import exact_product, oriented
from octavo.ops.onnx.quantization.linear import STORAGE, dequantized, with_parameters
from octavo.ops.onnx.tensor.movement import reshaped, sliced

# Columns are unpacked about this many weights at a time.
UNPACKED_ELEMENTS = 1 << 21


def unpack_weights(
    b: Array, zero_points: Array | None, *, K: int, N: int, bits: int, block_size: int, **_: Any
) -> tuple[Array, Array]:
    """Return MatMulNBits' weights as uint8 `[N, blocks, block_size]` and zero points `[N, blocks]`.

    The last block is padded beyond `K`. Zero points are uint8, unless the model's are floats.
    """
    blocks = -(-K // block_size)
    weights = unpack_bits(b.reshape(N, blocks, block_size * bits // 8), bits)
    if zero_points is None:
        return weights, np.full((N, blocks), 2 ** (bits - 1), np.uint8)
    rows = zero_points.reshape(N, -1)
    return weights, unpack_bits(rows, bits)[:, :blocks] if rows.dtype == np.uint8 else rows


def quantizes_activations(
    zero_points: Value | Array | None, g_idx: object, *, bits: int, accuracy_level: int, **_: Any
) -> bool:
    """Whether a MatMulNBits multiplies in integers."""
    whole = zero_points is None or is_integer(zero_points.dtype)
    return accuracy_level == 4 and bits >= 4 and g_idx is None and whole


def _matmul_nbits_rule(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    bits: int,
    block_size: int,
    weight_prepacked: int = 0,
    **_: int,
) -> TensorType:
    def require_size(value: Value, size: Size, name: str) -> None:
        problem = f"{name} has shape {list(value.shape)}, but K={K} and N={N} need {size} elements"
        require_equal(product(value.shape), size, problem)

    refuse(weight_prepacked=weight_prepacked)
    check_choice("bits", bits, (2, 4, 8))
    if block_size < 16 or block_size.bit_count() != 1:
        raise InvalidValueError(f"block_size is {block_size}, not a power of two from 16 up")
    require_at_most(0, min(K, N), f"K={K} and N={N} cannot be negative")
    require_equal(a.shape[-1] if a.ndim else 0, K, f"A has shape {list(a.shape)}, but K is {K}")
    blocks = ceil_div(K, block_size)
    require_dtype(b, np.uint8, "B")
    require_dtype(scales, a.dtype, "scales")
    # As in ONNX Runtime, weights that are left empty count as zeros.
    stored = N if any(value and product(value.shape) for value in (b, scales, zero_points)) else 0
    require_size(b, stored * blocks * block_size * bits // 8, "B")
    require_size(scales, stored * blocks, "scales")
    if zero_points and zero_points.dtype == np.uint8:
        require_size(zero_points, stored * ceil_div(blocks * bits, 8), "zero_points")
    elif zero_points:
        require_dtype(zero_points, a.dtype, "zero_points")
        require_size(zero_points, stored * blocks, "zero_points")
    if g_idx:
        require_at_most(K, require_rank(g_idx, 1, "g_idx")[0], f"g_idx is shorter than K={K}")
    if bias:
        require_dtype(bias, a.dtype, "bias")
        require_size(bias, N, "bias")
    return TensorType(a.dtype, (*a.shape[:-1], N))


def _quantize_blocks(rows: Array, block_size: int) -> tuple[Array, Array]:
    """Return int8 `[M, blocks, block_size]` and scales `[M, blocks]`."""
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % block_size)])
    blocks = padded.reshape(len(rows), padded.shape[1] // block_size, block_size)
    scales = np.abs(blocks).max(axis=-1, keepdims=True) / 127
    steps = np.where(scales > 0, np.rint(blocks / scales), 0)
    return np.nan_to_num(steps).clip(-127, 127).astype(np.int8), scales[..., 0]


def _integer_product(
    steps: Array, step_scales: Array, weights: Array, zeros: Array, scales: Array
) -> Array:
    centered = np.subtract(weights, zeros[..., None], dtype=np.int16)
    y = np.zeros((len(steps), len(weights)), scales.dtype)
    for block in range(weights.shape[1]):
        dots = exact_product(steps[:, block], centered[:, block].T)
        # The term is float64, so that the sum is rounded once, as by a kernel's fused multiply-add.
        y += dots * np.outer(step_scales[:, block], scales[:, block])
    return y


def _float_product(
    rows: Array, groups: Array, weights: Array, zeros: Array, scales: Array
) -> Array:
    columns = weights.reshape(len(weights), -1)[:, : len(groups)].astype(scales.dtype)
    columns -= zeros.astype(scales.dtype)[:, groups]
    columns *= scales[:, groups]
    return rows @ columns.T


def block_product(
    rows: Array,
    b: Array,
    scales: Array,
    zero_points: Array | None,
    g_idx: Array | None,
    accuracy_level: int,
    *,
    bits: int,
    block_size: int,
) -> Array:
    """Multiply `[M, K]` by packed weights. They and their scales have a row for each of `N`."""
    (_, K), N, scales = rows.shape, len(b), widened(scales)
    if quantizes_activations(zero_points, g_idx, bits=bits, accuracy_level=accuracy_level):
        multiply = partial(_integer_product, *_quantize_blocks(rows, block_size))
    else:
        groups = np.arange(K) // block_size if g_idx is None else g_idx[:K]
        if not 0 <= groups.min() <= groups.max() < scales.shape[1]:
            raise InvalidIndexError(f"g_idx must name blocks from 0 to {scales.shape[1] - 1}")
        multiply = partial(_float_product, rows, groups)
    y = np.empty((len(rows), N), rows.dtype)
    step = max(1, UNPACKED_ELEMENTS // K)
    for first in range(0, N, step):
        part = slice(first, first + step)
        zeros = None if zero_points is None else zero_points.reshape(N, -1)[part]
        sizes = {"K": K, "N": len(b[part]), "bits": bits, "block_size": block_size}
        y[:, part] = multiply(*unpack_weights(b[part], zeros, **sizes), scales[part])
    return y


@operator(
    "com.microsoft.MatMulNBits", WIDE_FLOATS, rule=_matmul_nbits_rule, traits=Trait.MATRIX_PRODUCT
)
def matmul_nbits(
    a: Array,
    b: Array,
    scales: Array,
    zero_points: Array | None = None,
    g_idx: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Array:
    """With `accuracy_level=4` and 4 or 8 bits, each block of each row of `a` becomes int8."""
    layout: dict[str, Any] = {"bits": bits, "block_size": block_size}
    inputs = constants(a, b, scales, zero_points, g_idx, bias)
    shape = _matmul_nbits_rule(*inputs, K=K, N=N, weight_prepacked=weight_prepacked, **layout).shape
    rows = widened(a).reshape(product(a.shape[:-1]), K)
    if b.size:
        b, scales = b.reshape(N, -1), scales.reshape(N, -1)
        y = block_product(rows, b, scales, zero_points, g_idx, accuracy_level, **layout)
    else:
        y = np.zeros((len(rows), N), rows.dtype)
    if bias is not None:
        y += widened(bias).reshape(N)
    return y.astype(a.dtype, copy=False).reshape(shape)


def _permutation_rule(rows: Value, order: Value, *, bits: int) -> TensorType:
    return TensorType(rows.dtype, rows.shape)


@operator("octavo.PermuteFields", rule=_permutation_rule)
def permute_fields(rows: Array, order: Array, *, bits: int) -> Array:
    """Reorder the first fields of packed rows. The padding after those stays where it is."""
    fields = np.array(unpack_bits(rows, bits))
    fields[:, : len(order)] = fields[:, order]
    return pack_bits(fields, bits)


def unpacked_fields(packed: Value, bits: int) -> Value:
    """Build `unpack_bits`, with int32 results."""
    count = 8 // bits
    if count == 1:
        return cast_to(packed, np.int32)

    def field(byte: Expr, position: Expr) -> Expr:
        shifted = whole = byte.cast(np.int32)
        for i in range(1, count):
            shifted = where(apply("equal", position, i), whole / 2 ** (i * bits), shifted)
        return shifted & (2**bits - 1)

    spread = compute(field, reshaped(packed, (*packed.shape, 1)), np.arange(count, dtype=np.int32))
    return reshaped(spread, (*packed.shape[:-1], packed.shape[-1] * count))


@composite("com.microsoft.GatherBlockQuantized", STORAGE, traits=Trait.LOOKUP)
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only the gathered rows are dequantized. An index that is out of range gives zeros."""
    gather_axis = normalize_axis(gather_axis, data.ndim)
    quantize_axis = normalize_axis(quantize_axis, data.ndim)
    require_rank(scales, data.ndim, "scales")
    packed = data.dtype == np.uint8
    if packed:
        check_choice("bits", bits, (2, 4, 8))
        check_choice("gather_axis", gather_axis, (0,))
        if bits < 8:
            refuse(**{"quantizing along the gathered axis": quantize_axis == gather_axis})
    count = data.shape[gather_axis]
    last = as_value(count - 1, indices.dtype)
    wrapped = compute(lambda i, last: where(i < 0, i + last + 1, i), indices, last)
    rows = compute(lambda i, last: clip(i, 0, last), wrapped, last)
    block_size = block_size or index(data.shape[quantize_axis])

    def gathered(parameter: Value) -> Value:
        if gather_axis == quantize_axis:
            return op.Gather(parameter, op.Div(rows, rows.dtype.type(block_size)), axis=gather_axis)
        shape = list(parameter.shape)
        shape[gather_axis] = count
        return op.Gather(expand(parameter, shape), rows, axis=gather_axis)

    x, scale = op.Gather(data, rows, axis=gather_axis), gathered(scales)
    zero = zero_points and gathered(zero_points)
    if packed:
        x = unpacked_fields(x, bits)
        middle = as_value(2 ** (bits - 1), np.int32)
        zero = sliced(unpacked_fields(zero, bits), -1, 0, scale.shape[-1]) if zero else middle

    trailing = data.ndim - 1 - gather_axis
    inside = compute(lambda i, row: apply("equal", i, row), wrapped, rows)
    inside = reshaped(inside, (*indices.shape, *[1] * trailing))
    scale = compute(lambda inside, scale: where(inside, scale, 0), inside, scale)
    parameters = [scale, zero] if zero else [scale]

    def restored(*operands: Expr) -> Expr:
        x, scale, *zero = operands
        exact = np.int32 if is_integer(x.dtype) else np.float32
        difference = x.cast(exact) - zero[0].cast(exact) if zero else x
        return dequantized(difference, scale).cast(scale.dtype)

    if gather_axis == quantize_axis:
        return compute(restored, x, *parameters)
    axis = quantize_axis + (indices.ndim - 1 if quantize_axis > gather_axis else 0)
    blocks = (*x.shape[:axis], ceil_div(x.shape[axis], block_size), *x.shape[axis + 1 :])
    require_stretches(scale, blocks, "scales")
    return with_parameters(restored, x, expand(scale, blocks), zero, axis, block_size)


# bitsandbytes' codebooks: a float of four bits divided by its largest value, and normal quantiles.
_FLOAT4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_NORMAL4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


@composite("com.microsoft.MatMulBnb4", WIDE_FLOATS)
def matmul_bnb4(
    a: Value,
    b: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    """Blocks run over the flattened weights `[N, K]`, and a byte's high half comes first.
    `training_mode` only says whether a gradient will be wanted."""
    check_choice("quant_type", quant_type, (0, 1))
    check_choice("training_mode", training_mode, (0, 1))
    codebook = np.array(_NORMAL4 if quant_type else [*_FLOAT4, *-_FLOAT4], a.dtype)
    pairs = codebook[np.stack(np.divmod(np.arange(256), 16), axis=1)]
    units = reshaped(op.Gather(pairs, b), (2 * product(b.shape),))
    weights = with_parameters(mul, sliced(units, 0, 0, N * K), absmax, None, 0, block_size)
    return op.MatMul(a, oriented(reshaped(weights, (N, K)), transB))
