"""Aids to decoding: a ban on repeated n-grams, and the alignment that gives words their times."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from octavo.dtypes.elements import Array
from octavo.errors import InvalidIndexError, InvalidValueError
from octavo.graph.assumptions import require_at_most
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.shorthand import WIDE_FLOATS, constants, require_rank, require_shape
from octavo.ops.core.table import operator


def _block_rule(input_ids: Value, scores: Value, *, ngram_size: int) -> TensorType:
    require_at_most(1, ngram_size, f"ngram_size is {ngram_size}, but must be positive")
    batch, _ = require_rank(input_ids, 2, "input_ids")
    require_shape(scores, (batch, require_rank(scores, 2, "scores")[1]), "scores")
    return TensorType(scores.dtype, scores.shape)


@operator("com.microsoft.NGramRepeatBlock", frozenset({"int64"}), rule=_block_rule)
def block_repeated_ngrams(input_ids: Array, scores: Array, *, ngram_size: int) -> Array:
    """Give minus infinity to each token that would complete an n-gram that its row already has."""
    _block_rule(*constants(input_ids, scores), ngram_size=ngram_size)
    blocked = scores.copy()
    if input_ids.shape[1] < ngram_size:
        return blocked
    grams = sliding_window_view(input_ids, ngram_size, axis=1)
    rows, starts = np.nonzero((grams[:, :, :-1] == grams[:, -1:, 1:]).all(axis=2))
    tokens = grams[rows, starts, -1]
    if ((tokens < 0) | (tokens >= scores.shape[1])).any():
        raise InvalidIndexError(f"input_ids must be from 0 to {scores.shape[1] - 1}")
    blocked[rows, tokens] = -np.inf
    return blocked


@operator("com.microsoft.DynamicTimeWarping", WIDE_FLOATS)
def dynamic_time_warping(costs: Array) -> Array:
    """Return the rows and columns of the cheapest path from the first corner to the last."""
    if costs.ndim not in (2, 3) or costs.shape[:-2] not in ((), (1,)) or not costs.size:
        raise InvalidValueError(f"the costs have shape {list(costs.shape)}, but must be one matrix")
    height, width = costs.shape[-2:]
    # The cells of an antidiagonal do not depend on each other, and are evenly spaced in memory.
    totals = np.full((height + 1, width + 1), np.inf, np.float32)
    totals[0, 0], totals[1:, 1:] = 0, costs.reshape(height, width)
    flat, pitch = totals.reshape(-1), width + 1
    moves = np.zeros(flat.shape, np.int8)
    for diagonal in range(2, height + width + 1):
        first, last = max(1, diagonal - width), min(height, diagonal - 1)
        cells = np.arange(first, last + 1) * width + diagonal
        both, above, left = flat[cells - pitch - 1], flat[cells - pitch], flat[cells - 1]
        by_both, by_above = (both < above) & (both < left), (above < both) & (above < left)
        flat[cells] += np.where(by_both, both, np.where(by_above, above, left))
        moves[cells] = np.where(by_both, 0, np.where(by_above, 1, 2))
    path, row, column = [], height, width
    while row and column:
        path.append((row - 1, column - 1))
        move = int(moves[row * pitch + column])
        row, column = row - (move != 2), column - (move != 1)
    return np.ascontiguousarray(np.array(path[::-1], np.int32).T)
