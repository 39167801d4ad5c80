"""The product of a mixture of experts, in which each row chooses its own matrix."""

from operator import index

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidIndexError
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.table import operator
from octavo.ops.microsoft.blocks import block_product


def _rule(x: Value, experts: Value, weights: Value, *_: Value | None, **__: int) -> TensorType:
    return TensorType(x.dtype, (*experts.shape, weights.shape[1]))


@operator("octavo.GroupedMatMul", frozenset({"float32", "float64"}), rule=_rule)
def grouped_matmul(
    x: Array,
    experts: Array,
    weights: Array,
    scales: Array | None = None,
    zero_points: Array | None = None,
    *,
    accuracy_level: int = 0,
    bits: int = 0,
) -> Array:
    """Multiply each row by the expert that it names. The other experts are not read.

    `experts` is `[tokens, slots]`, `x` is `[tokens, slots or 1, K]` and `weights` is `[E, N, K]`.
    With `scales`, `[E, N, blocks]`, an expert's weights and zero points are as in MatMulNBits.
    """
    if experts.size and not 0 <= experts.min() <= experts.max() < len(weights):
        raise InvalidIndexError(f"the experts must be from 0 to {len(weights) - 1}")
    rows = np.broadcast_to(x, (*experts.shape, x.shape[2]))
    y = np.empty((*experts.shape, weights.shape[1]), x.dtype)
    for expert in map(index, np.unique(experts)):
        chosen = experts == expert
        if scales is None:
            y[chosen] = rows[chosen] @ weights[expert].astype(x.dtype, copy=False).T
            continue
        zeros = None if zero_points is None else zero_points[expert]
        operands = rows[chosen], weights[expert], scales[expert], zeros, None, accuracy_level
        y[chosen] = block_product(*operands, bits=bits, block_size=x.shape[2] // scales.shape[2])
    return y
