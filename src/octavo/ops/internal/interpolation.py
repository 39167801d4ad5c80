"""`octavo.WeightedGather`, the sum of taps behind Resize, GridSample and DeformConv."""

import numpy as np

from octavo.dtypes.elements import Array
from octavo.graph.assumptions import broadcast
from octavo.graph.expression import Expr, clip
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.table import operator

# Places are int32.
LONGEST_AXIS = 2**31 - 1


def nearest_place(position: Expr, size: Expr) -> Expr:
    """Return a place on an axis that is not empty. Floats could round past its end."""
    return clip(position.cast(np.int32), 0, size.cast(np.int32) - 1)


def _rule(x: Value, places: Value, weights: Value, *, axis: int) -> TensorType:
    kept = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return TensorType(weights.dtype, broadcast(kept, places.shape[1:], weights.shape[1:]))


@operator("octavo.WeightedGather", rule=_rule)
def weighted_gather(x: Array, places: Array, weights: Array, *, axis: int) -> Array:
    """Sum, tap by tap, `weights[tap]` times the elements at `places[tap]` along an axis.

    Each tap's tables have the rank of `x`, and broadcast. An element of no weight counts as 0, so
    that it spreads no infinity or NaN. Kernels trust the places: make them with `nearest_place`.
    """
    kept = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    total = np.zeros(np.broadcast_shapes(kept, places.shape[1:], weights.shape[1:]), weights.dtype)
    for at, weight in zip(places, weights, strict=True):
        is_vector = at.size == at.shape[axis]
        taken = x.take(at.ravel(), axis) if is_vector else np.take_along_axis(x, at, axis)
        total += np.where(weight == 0, 0, taken.astype(total.dtype, copy=False) * weight)
    return total
