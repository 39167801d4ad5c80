"""Rotary position embedding."""

import numpy as np

from octavo.graph.assumptions import require_equal
from octavo.graph.dims import Size
from octavo.graph.expression import Expr
from octavo.graph.nodes import Value
from octavo.ops.core.build import compute, op
from octavo.ops.core.operands import working_dtype
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    require_rank,
    require_shape,
    require_stretches,
    widen,
)
from octavo.ops.core.table import composite
from octavo.ops.internal.attention import merge_heads, split_heads
from octavo.ops.onnx.tensor.movement import reshaped, sliced


def rotate(x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Turn pairs of features of `x[B, H, S, D]` by angles `[B or 1, S, pairs]`.

    A pair is two neighbours if `interleaved`, and otherwise one feature from each half.
    Features beyond the pairs stay as they are.
    """
    batch, heads, length, size = x.shape
    pairs = require_rank(cos, 3, "the cosines")[2]
    require_stretches(cos, (batch, length, pairs), "the cosines")
    require_shape(sin, cos.shape, "the sines")
    axis = 4 if interleaved else 3

    def paired(value: Value, leading: tuple[Size, ...], members: int) -> Value:
        return reshaped(value, (*leading, *((pairs, members) if interleaved else (members, pairs))))

    def turned(x: Expr, partner: Expr, cos: Expr, sin: Expr, sign: Expr) -> Expr:
        return (widen(x) * widen(cos) + widen(partner) * (sign * widen(sin))).cast(x.dtype)

    both = paired(sliced(x, 3, 0, 2 * pairs), (batch, heads, length), 2)
    partners = op.Slice(both, [1], [-3], [axis], [-1])
    signs = np.array([-1, 1] if interleaved else [[-1], [1]], working_dtype(x.dtype))
    angles = (paired(table, (cos.shape[0], 1, cos.shape[1]), 1) for table in (cos, sin))
    y = reshaped(compute(turned, both, partners, *angles, signs), (batch, heads, length, 2 * pairs))
    return y if size == 2 * pairs else op.Concat(y, sliced(x, 3, 2 * pairs, size), axis=3)


@composite("RotaryEmbedding", WIDE_FLOATS)
def rotary_embedding(
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = x if x.ndim == 4 else split_heads(x, num_heads)
    if position_ids:
        cos_cache, sin_cache = (op.Gather(cache, position_ids) for cache in (cos_cache, sin_cache))
    turned = rotary_embedding_dim or heads.shape[3]
    require_equal(turned % 2, 0, f"{turned} features do not make pairs")
    cos, sin = (sliced(cache, -1, 0, turned // 2) for cache in (cos_cache, sin_cache))
    y = rotate(heads, cos, sin, interleaved)
    return y if x.ndim == 4 else merge_heads(y)
