"""Layer normalization fused with a residual or with embeddings."""

from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np

from octavo.errors import InvalidValueError
from octavo.graph.expression import apply
from octavo.graph.nodes import Value
from octavo.ops.core.build import as_value, compute, op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    count_to,
    expand,
    require_rank,
    require_shape,
    require_stretches,
    widen,
)
from octavo.ops.core.table import composite
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.nn.normalization import normalize, statistics

INDICES = frozenset({"int32", "int64"})


def _wide_sum(first: Value, *terms: Value | None) -> Value:
    present = [term for term in terms if term]
    for term in present:
        require_stretches(term, first.shape, "a term of the sum")
    return compute(lambda *operands: reduce(add, map(widen, operands)), first, *present)


def _skip_normalization(
    x: Value,
    terms: Sequence[Value | None],
    gamma: Value,
    beta: Value | None,
    epsilon: float,
    outputs: int,
    *,
    center: bool,
) -> tuple[Value, ...]:
    total = _wide_sum(x, *terms)
    y = normalize(total, gamma, beta, epsilon, center=center, dtype=x.dtype)
    if outputs == 1:
        return (y,)
    mean, inverse = statistics(total, epsilon, np.float32, center=center)
    mean = mean if center else expand(as_value(np.float32(0)), mean.shape)
    return y, mean, inverse, cast_to(total, x.dtype)


@composite("com.microsoft.SkipLayerNormalization", WIDE_FLOATS)
def skip_layer_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int = 1,
) -> tuple[Value, ...]:
    return _skip_normalization(x, (skip, bias), gamma, beta, epsilon, outputs, center=True)


@composite("com.microsoft.SkipSimplifiedLayerNormalization", WIDE_FLOATS)
def skip_simplified_layer_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int = 1,
) -> tuple[Value, ...]:
    return _skip_normalization(x, (skip, bias), gamma, None, epsilon, outputs, center=False)


def _embedding_rows(
    input_ids: Value,
    segment_ids: Value | None,
    position_ids: Value | None,
    tables: Sequence[Value | None],
) -> list[Value]:
    """Look up the words, the positions and, if the model has them, the segments."""
    words, positions, segments = tables
    length = require_rank(input_ids, 2, "input_ids")[1]
    if bool(segment_ids) != bool(segments):
        raise InvalidValueError("segment_ids and the segment embedding must be given together")
    rows = [op.Gather(words, input_ids)]
    rows.append(op.Gather(positions, position_ids or count_to(length, np.int64)))
    return [*rows, op.Gather(segments, segment_ids)] if segments else rows


def _token_counts(input_ids: Value, mask: Value | None) -> Value:
    if mask is None:
        return expand(as_value(0, np.int32), input_ids.shape[:1])
    require_shape(mask, input_ids.shape, "mask")
    tokens = compute(lambda mask: apply("equal", mask, 1).cast(np.int32), mask)
    return op.ReduceSum(tokens, [1], keepdims=0)


@composite("com.microsoft.EmbedLayerNormalization", INDICES)
def embed_layer_normalization(
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    """`mask_index_type` only says whether the model uses the second output."""
    check_choice("mask_index_type", mask_index_type, (0, 1))
    tables = word_embedding, position_embedding, segment_embedding
    total = _wide_sum(*_embedding_rows(input_ids, segment_ids, position_ids, tables))
    y = normalize(total, gamma, beta, epsilon, dtype=gamma.dtype)
    return y, _token_counts(input_ids, mask), cast_to(total, gamma.dtype)


@composite("com.microsoft.QEmbedLayerNormalization", INDICES)
def quantized_embed_layer_normalization(
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    word_scale: Value,
    position_scale: Value,
    segment_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    word_zero_point: Value,
    position_zero_point: Value,
    segment_zero_point: Value | None,
    gamma_zero_point: Value,
    beta_zero_point: Value,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, Value]:
    tables = word_embedding, position_embedding, segment_embedding
    rows = _embedding_rows(input_ids, segment_ids, None, tables)
    scales = word_scale, position_scale, segment_scale
    zero_points = word_zero_point, position_zero_point, segment_zero_point
    total = _wide_sum(*map(op.DequantizeLinear, rows, scales, zero_points))
    gamma = op.DequantizeLinear(gamma, gamma_scale, gamma_zero_point)
    beta = op.DequantizeLinear(beta, beta_scale, beta_zero_point)
    return normalize(total, gamma, beta, epsilon), _token_counts(input_ids, mask)
