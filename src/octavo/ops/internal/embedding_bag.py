"""Reduce bags of a table's rows, without gathering them first."""

import numpy as np

from octavo.dtypes.bit_fields import unpack_bits
from octavo.dtypes.elements import Array
from octavo.errors import InvalidIndexError, InvalidValueError
from octavo.graph.assumptions import require_at_most
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.operands import check_choice
from octavo.ops.core.shorthand import (
    BYTES,
    constants,
    require_dtype,
    require_rank,
    require_shape,
    require_stretches,
)
from octavo.ops.core.table import operator


def _rule(
    table: Value,
    indices: Value,
    offsets: Value,
    weights: Value | None = None,
    scales: Value | None = None,
    zero_points: Value | None = None,
    *,
    mode: str,
    include_last_offset: int,
    packed: int,
) -> TensorType:
    check_choice("mode", mode, ("sum", "mean", "max"))
    rows, width = require_rank(table, 2, "the table")
    for name, positions in (("indices", indices), ("offsets", offsets)):
        require_rank(positions, 1, name)
        require_dtype(positions, np.int64, name)
    dtype = table.dtype if table.dtype.kind == "f" else np.dtype(np.float32)
    if weights:
        require_shape(weights, indices.shape, "per_sample_weights")
        require_dtype(weights, dtype, "per_sample_weights")
    if (table.dtype.kind == "f") == bool(scales and zero_points) or (packed and not scales):
        raise InvalidValueError("a table of integers, and no other, has scales and zero points")
    if scales and zero_points:
        require_dtype(scales, np.float32, "the scales")
        for parameter in (scales, zero_points):
            require_stretches(parameter, (rows,), "a scale or zero point")
    last = int(bool(include_last_offset))
    require_at_most(last, offsets.shape[0], "include_last_offset needs an offset")
    return TensorType(dtype, (offsets.shape[0] - last, width * (2 if packed else 1)))


@operator("octavo.EmbeddingBag", BYTES | {"float32", "float64"}, rule=_rule)
def embedding_bag(
    table: Array,
    indices: Array,
    offsets: Array,
    weights: Array | None = None,
    scales: Array | None = None,
    zero_points: Array | None = None,
    *,
    mode: str = "sum",
    include_last_offset: int = 0,
    packed: int = 0,
) -> Array:
    """Bag `i` is the rows `indices[offsets[i]:offsets[i + 1]]`, and an empty one gives zeros.

    Integer rows have a scale and a zero point each. A `packed` byte holds two 4-bit integers.
    """
    inputs = constants(table, indices, offsets, weights, scales, zero_points)
    dtype, shape = _rule(*inputs, mode=mode, include_last_offset=include_last_offset, packed=packed)
    edges = offsets if include_last_offset else np.append(offsets, len(indices))
    if (np.diff(edges, prepend=0, append=len(indices)) < 0).any():
        raise InvalidIndexError(f"the offsets must ascend, from 0 to at most {len(indices)}")
    used = slice(edges[0], edges[-1])
    if (outside := ((indices := indices[used]) < 0) | (indices >= len(table))).any():
        bad = indices[outside][0]
        raise InvalidIndexError(f"index {bad} is out of range for a table of {len(table)} rows")
    rows = table[indices]
    if packed:
        rows = (unpack_bits(rows.view(np.uint8), 4) << 4).view(table.dtype) >> 4
    if scales is not None and zero_points is not None:
        scale, shift = (
            np.broadcast_to(p, len(table))[indices, None] for p in (scales, zero_points)
        )
        rows = (rows.astype(dtype) - shift.astype(dtype)) * scale
    rows = rows if weights is None else rows * weights[used, None]
    counts, bags = np.diff(edges), np.zeros(shape, dtype)
    reduction = np.maximum if mode == "max" else np.add
    bags[counts > 0] = reduction.reduceat(rows, (edges[:-1] - edges[0])[counts > 0])
    return bags / np.maximum(counts, 1)[:, None].astype(dtype) if mode == "mean" else bags
