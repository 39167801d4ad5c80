"""Aids to decoding: a ban on repeated n-grams, and the alignment that gives words their times."""

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidValueError
from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import maximum
from octavo.graph.expression import Expr, apply, where
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.build import compute, evaluate, op
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    along,
    count_to,
    expand,
    require_rank,
    require_shape,
    widen,
)
from octavo.ops.core.staged import Evaluate
from octavo.ops.core.table import composite, operator
from octavo.ops.onnx.tensor.gathering import never_from_the_end
from octavo.ops.onnx.tensor.movement import reshaped, sliced


@composite("com.microsoft.NGramRepeatBlock", frozenset({"int64"}))
def block_repeated_ngrams(input_ids: Value, scores: Value, *, ngram_size: int) -> Value:
    """Give minus infinity to each token that would complete an n-gram that its row already has."""
    require_at_most(1, ngram_size, f"ngram_size is {ngram_size}, but must be positive")
    batch, length = require_rank(input_ids, 2, "input_ids")
    vocabulary = require_rank(scores, 2, "scores")[1]
    require_shape(scores, (batch, vocabulary), "scores")
    count = maximum(length - ngram_size + 1, 0)
    starts, offsets = along(count_to(count, np.int64), 0, 2), count_to(ngram_size - 1, np.int64)
    prefixes = op.Gather(input_ids, op.Add(starts, offsets), axis=1)
    latest = op.Gather(input_ids, expand(op.Add(offsets, count), (count, ngram_size - 1)), axis=1)
    tokens = op.Gather(input_ids, op.Add(starts, ngram_size - 1), axis=1)

    def banned(prefix: Expr, latest: Expr, token: Expr, vocabulary: Expr) -> Expr:
        """Return -1 for an n-gram that bans nothing."""
        differs = apply("row_max", (~apply("equal", prefix, latest)).cast(np.uint8)) > 0
        return where(differs, -1, never_from_the_end(token, vocabulary))

    places = reshaped(compute(banned, prefixes, latest, tokens, vocabulary), (batch, count))

    def update(place: Expr, last_score: Expr, vocabulary: Expr) -> Expr:
        """An index of -1 writes the last token's score, so it writes what that is to become."""
        bans_last = apply("row_max", apply("equal", place, vocabulary - 1).cast(np.uint8)) > 0
        return where((place >= 0) | bans_last, -np.inf, widen(last_score)).cast(scores.dtype)

    updates = compute(update, places, sliced(scores, 1, vocabulary - 1, vocabulary), vocabulary)
    return op.ScatterElements(scores, places, updates, axis=1)


def _dynamic_time_warping(run: Evaluate, costs: Array) -> Array:
    """Return the rows and columns of the cheapest path from the first corner to the last."""
    if costs.ndim not in (2, 3) or costs.shape[:-2] not in ((), (1,)) or not costs.size:
        raise InvalidValueError(f"the costs have shape {list(costs.shape)}, but must be one matrix")
    matrix = costs.reshape(costs.shape[-2:]).astype(np.float32, copy=False)
    moves = run("octavo.WarpingMoves", [matrix], {}, 1)[0].data
    path, row, column = [], matrix.shape[0] - 1, matrix.shape[1] - 1
    while row >= 0 and column >= 0:
        path.append((row, column))
        move = moves[row, column]
        row, column = row - (move != 2), column - (move != 1)
    return np.ascontiguousarray(np.array(path[::-1], np.int32).T)


@operator("com.microsoft.DynamicTimeWarping", WIDE_FLOATS, staged=_dynamic_time_warping)
def dynamic_time_warping(costs: Array) -> Array:
    return _dynamic_time_warping(evaluate, costs)


@operator("octavo.WarpingMoves", rule=lambda costs: TensorType(np.dtype(np.int8), costs.shape))
def warping_moves(costs: Array) -> Array:
    """Say where the cheapest path to each cell comes from: 0 for the diagonal, 1 for above and 2
    for the left."""
    height, width = costs.shape
    # The cells of an antidiagonal do not depend on each other, and are evenly spaced in memory.
    totals = np.full((height + 1, width + 1), np.inf, np.float32)
    totals[0, 0], totals[1:, 1:] = 0, costs
    flat, pitch = totals.reshape(-1), width + 1
    moves = np.zeros(flat.shape, np.int8)
    for diagonal in range(2, height + width + 1):
        first, last = max(1, diagonal - width), min(height, diagonal - 1)
        cells = np.arange(first, last + 1) * width + diagonal
        both, above, left = flat[cells - pitch - 1], flat[cells - pitch], flat[cells - 1]
        by_both, by_above = (both < above) & (both < left), (above < both) & (above < left)
        flat[cells] += np.where(by_both, both, np.where(by_above, above, left))
        moves[cells] = np.where(by_both, 0, np.where(by_above, 1, 2))
    return moves.reshape(totals.shape)[1:, 1:]
