"""Softmax and its relatives, as expressions over rows."""

from collections.abc import Callable

import numpy as np

from octavo.graph.expression import Expr, apply, where
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.build import compute, op
from octavo.ops.core.shorthand import WIDE_FLOATS, along, count_to, move_axis, widen
from octavo.ops.core.table import composite
from octavo.ops.onnx.nn.activations import log_one_plus


def along_axis(function: Callable[[Expr], Expr], x: Value, axis: int) -> Value:
    """Apply an expression over rows to the vectors along any axis."""
    axis = normalize_axis(axis, x.ndim)
    rows = compute(lambda x: function(widen(x)).cast(x.dtype), move_axis(x, axis, -1))
    return move_axis(rows, -1, axis)


def _softmax(x: Expr) -> Expr:
    powers = apply("exp", x - apply("row_max", x))
    return powers / apply("row_sum", powers)


def _log_softmax(x: Expr) -> Expr:
    """Keep the maximum's 1 out of the sum, so that a log-probability near 0 keeps its digits."""
    shifted = x - apply("row_max", x)
    top = apply("equal", shifted, 0)
    others = apply("row_sum", where(top, 0, apply("exp", shifted)))
    return shifted - log_one_plus(others + (apply("row_sum", top.cast(x.dtype)) - 1))


def _softmax_rule(x: Value, *, axis: int) -> TensorType:
    normalize_axis(axis, x.ndim)
    return TensorType(x.dtype, x.shape)


@composite("Softmax", WIDE_FLOATS, rule=_softmax_rule)
def softmax(x: Value, *, axis: int = -1) -> Value:
    return along_axis(_softmax, x, axis)


@composite("LogSoftmax", WIDE_FLOATS)
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    return along_axis(_log_softmax, x, axis)


@composite("Hardmax", WIDE_FLOATS)
def hardmax(x: Value, *, axis: int = -1) -> Value:
    axis = normalize_axis(axis, x.ndim)
    if x.shape[axis] == 0:
        return x
    positions = along(count_to(x.shape[axis], np.int64), axis, x.ndim)
    first = op.ArgMax(x, axis=axis, keepdims=1)
    return compute(lambda a, b: apply("equal", a, b).cast(x.dtype), positions, first)
