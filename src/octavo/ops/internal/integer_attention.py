"""Attention whose two products are of bytes."""

import numpy as np

from octavo.dtypes.elements import Array
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.table import operator

# The zero point of queries, keys and values, and the weight of the key with the highest score.
ZERO_POINT, HEAVIEST = 128, 255


def _rule(q: Value, k: Value, v: Value, *others: Value | None) -> TensorType:
    return TensorType(np.dtype(np.float32), (*q.shape[:3], v.shape[3]))


@operator("octavo.IntegerAttention", frozenset({"uint8"}), rule=_rule)
def integer_attention(
    q: Array, k: Array, v: Array, q_scale: Array, k_scale: Array, bias: Array | None = None
) -> Array:
    """Weigh `v` by `round(255 exp(score - highest score))`, and divide by the weights' sum.

    `q`, `k` and `v` are `[batch, head, position, feature]`, and the scales have one feature. A
    query whose scores have a NaN, or are all -inf, gives zeros.
    """
    y = np.zeros((*q.shape[:3], v.shape[3]), np.float32)
    biases = np.broadcast_to(np.float32(0) if bias is None else bias, (*q.shape[:3], k.shape[2]))
    for head in np.ndindex(q.shape[:2]):
        queries, keys, values = (x[head].astype(np.float64) - ZERO_POINT for x in (q, k, v))
        products = (queries @ keys.T).astype(np.float32)
        scores = products * k_scale[head].T * q_scale[head] + biases[head]
        peaks = scores.max(axis=1, keepdims=True, initial=-np.inf)
        weights = np.nan_to_num(np.rint(np.exp(scores - peaks) * HEAVIEST))
        weights[~np.isfinite(peaks[:, 0])] = 0
        y[head] = weights @ values / np.maximum(weights.sum(axis=1, keepdims=True), 1)
    return y
