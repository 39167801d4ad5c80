"""Running sums and products along an axis."""

from functools import partial
from operator import index

import numpy as np

from octavo.dtypes.elements import FLOATS, Array
from octavo.graph.nodes import TensorType, Value, constant
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.operands import ARITHMETIC, single_size, widened
from octavo.ops.core.table import operator


def _same_type(x: Value, *inputs: Value, **attributes: int) -> TensorType:
    return TensorType(x.dtype, x.shape)


def _accumulate(
    combine: np.ufunc, x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0
) -> Array:
    along = normalize_axis(index(single_size(constant(axis), "axis")), x.ndim)
    direction = -1 if reverse else 1
    terms = np.moveaxis(widened(x), along, -1)[..., ::direction]
    running = combine.accumulate(terms, -1, terms.dtype)
    if exclusive:
        running = np.roll(running, 1, -1)
        running[..., :1] = combine.identity
    return np.moveaxis(running[..., ::direction], -1, along).astype(x.dtype, "C", copy=False)


operator("CumSum", ARITHMETIC, rule=_same_type)(partial(_accumulate, np.add))
operator("CumProd", ARITHMETIC, rule=_same_type)(partial(_accumulate, np.multiply))


@operator("LogCumSumExp", FLOATS, rule=_same_type)
def log_cumulative_sum_exp(x: Array, *, axis: int = 0) -> Array:
    running = np.logaddexp.accumulate(x.astype(np.float64), normalize_axis(axis, x.ndim))
    return running.astype(x.dtype)
