"""Rotary position embedding, along one axis or along time, rows and columns."""

from collections.abc import Sequence
from operator import index

import numpy as np

from octavo.graph.assumptions import require_at_most, require_equal
from octavo.graph.dims import product
from octavo.graph.nodes import Value
from octavo.ops.core.build import compute, op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    count_to,
    move_axis,
    refuse,
    require_rank,
    require_shape,
    scalar,
    widen,
)
from octavo.ops.core.table import composite
from octavo.ops.core.windows import per_axis
from octavo.ops.onnx.tensor.movement import reshaped, sliced


@composite("com.microsoft.RotaryEmbedding", WIDE_FLOATS)
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A single position is that of the first token. `is_packed_batching` only allows more tokens
    than the caches have rows, which is always allowed here."""
    refuse(scale=scale != 1)
    check_choice("is_packed_batching", is_packed_batching, (0, 1))
    if position_ids.ndim < 2:
        steps = count_to(x.shape[-2], position_ids.dtype)
        position_ids = op.Add(
            reshaped(steps, (1, x.shape[-2])), scalar(position_ids, "position_ids")
        )
    rows, pairs = require_rank(cos_cache, 2, "cos_cache")
    require_shape(sin_cache, cos_cache.shape, "sin_cache")
    turned = rotary_embedding_dim // 2 or pairs
    require_at_most(turned, pairs, f"the caches have {pairs} columns, but {turned} pairs turn")

    def packed(cache: Value) -> Value:
        """ONNX Runtime reads rows of `turned` angles end to end, however wide the cache is."""
        angles = sliced(reshaped(cache, (rows * pairs,)), 0, 0, rows * turned)
        return reshaped(angles, (rows, turned))

    caches = (cache if turned == pairs else packed(cache) for cache in (cos_cache, sin_cache))
    return op.RotaryEmbedding(
        *(x, *caches, position_ids),
        interleaved=interleaved,
        num_heads=num_heads or index(x.shape[-1] // (2 * pairs)),
        rotary_embedding_dim=rotary_embedding_dim,
    )


@composite("com.microsoft.MRotaryEmbedding", WIDE_FLOATS)
def multimodal_rotary_embedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A token has a time, a row and a column, and each pair of features turns by one of them."""
    check_choice("is_packed_batching", is_packed_batching, (0, 1))
    check_choice("mrope_layout", mrope_layout, (0, 1))
    width = require_rank(cos_cache, 2, "cos_cache")[1]
    counts = np.array(per_axis(mrope_section, 3, 0, "mrope_section"))
    require_equal(
        sum(mrope_section),
        rotary_embedding_dim // 2 or width,
        "mrope_section must add up to the number of pairs",
    )
    pairs = np.arange(counts.sum())
    streams = np.repeat(range(3), counts)
    if mrope_layout:
        streams = np.where(pairs // 3 < counts[pairs % 3], pairs % 3, 0)
    rows = move_axis(op.Gather(position_ids, streams), 0, -1)
    places = compute(lambda row, pair: row * index(width) + pair, rows, pairs)
    tables = (reshaped(cache, (product(cache.shape),)) for cache in (cos_cache, sin_cache))
    angles = [op.Gather(table, places) for table in tables]
    if scale != 1:
        angles = [compute(lambda x: (widen(x) * scale).cast(x.dtype), table) for table in angles]
    return op.RotaryEmbedding(
        x,
        *angles,
        interleaved=interleaved,
        num_heads=num_heads or index(x.shape[-1] // (2 * width)),
        rotary_embedding_dim=rotary_embedding_dim,
    )
