"""Reductions over any axes. Integers keep their type and wrap; narrow floats round once."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from octavo.dtypes.elements import BOOL, Array, is_integer
from octavo.errors import DivisionByZeroError
from octavo.graph.expression import Expr, apply, where
from octavo.graph.nodes import TensorType, Value, constant
from octavo.graph.primitives import extremes
from octavo.ops.core import size_arithmetic as sizes
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.build import call, compute, op
from octavo.ops.core.operands import ARITHMETIC, BYTE_INTEGERS, widened, working_dtype
from octavo.ops.core.table import composite, operator
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import reshaped

Axes = tuple[int, ...]


def reduced_axes(data: Value, axes: Value | None, noop_with_empty_axes: int = 0) -> Axes:
    """Return the axes that a reduction removes, in ascending order."""
    listed = axes.integers() if axes else []
    if not listed and not noop_with_empty_axes:
        return tuple(range(data.ndim))
    return tuple(sorted({normalize_axis(axis, data.ndim) for axis in listed}))


def _rule(
    data: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> TensorType:
    gone = reduced_axes(data, axes, noop_with_empty_axes)
    shape = [1 if a in gone else n for a, n in enumerate(data.shape) if keepdims or a not in gone]
    return TensorType(data.dtype, tuple(shape))


def _on_arrays(reduce: Callable[[Array, Axes], Any]) -> Callable[..., Array]:
    """Give a function of an array and its axes the signature of ONNX's reductions."""

    def definition(
        data: Array, axes: Array | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        listed = None if axes is None else constant(axes)
        gone = reduced_axes(constant(data), listed, noop_with_empty_axes)
        result = np.asarray(reduce(widened(data), gone)).astype(data.dtype, copy=False)
        return np.expand_dims(result, gone) if keepdims else result

    return definition


def _sum(x: Array, axes: Axes) -> Any:
    # NumPy adds in pairs only along a contiguous axis; elsewhere float32 would drift.
    return np.add.reduce(x, axes, dtype=np.float64 if x.dtype == np.float32 else x.dtype)


def _product(x: Array, axes: Axes) -> Any:
    return np.multiply.reduce(x, axes, dtype=x.dtype)


def _extreme(x: Array, axes: Axes, *, largest: bool) -> Any:
    if x.dtype.kind == "O":
        return (sizes.maximum if largest else sizes.minimum)(
            *np.moveaxis(x, axes, range(len(axes))).reshape(-1, *np.delete(x.shape, axes))
        )
    low, high = extremes(x.dtype)
    return np.max(x, axes, initial=low) if largest else np.min(x, axes, initial=high)


def _mean(x: Array, axes: Axes) -> Any:
    """An integer mean is exact even where the sum would overflow, and rounds toward zero."""
    count = math.prod(x.shape[axis] for axis in axes)
    if not is_integer(x.dtype):
        return _sum(x, axes) / count
    if count == 0 and 0 not in np.delete(x.shape, axes):
        raise DivisionByZeroError("the mean of no integers is undefined")
    quotients, remainders = np.divmod(x.astype(f"{x.dtype.kind}8"), max(count, 1))
    carried, rest = np.divmod(_sum(remainders, axes), max(count, 1))
    floored = _sum(quotients, axes) + carried
    return floored + ((floored < 0) & (rest != 0))


def _integer_norm(x: Array, axes: Axes) -> Any:
    squares = _sum(np.square(x.astype(np.float64)), axes)
    if np.all(squares < 2**52):
        return np.sqrt(squares).astype(np.uint64)
    exact = _sum(np.asarray(x.astype(object) ** 2, object), axes)
    return np.array(np.frompyfunc(lambda n: math.isqrt(n) % 2**64, 1, 1)(exact), np.uint64)


for _name, _accepts, _reduce in (
    ("ReduceSum", ARITHMETIC, _sum),
    ("ReduceProd", ARITHMETIC, _product),
    ("ReduceMax", ARITHMETIC | BOOL, partial(_extreme, largest=True)),
    ("ReduceMin", ARITHMETIC | BOOL, partial(_extreme, largest=False)),
):
    operator(_name, _accepts, rule=_rule, symbolic=True)(_on_arrays(_reduce))
operator("ReduceMean", ARITHMETIC, rule=_rule)(_on_arrays(_mean))
operator("octavo.IntegerNorm", BYTE_INTEGERS, rule=_rule)(_on_arrays(_integer_norm))


def _derived(name: str, *, real: bool = False) -> Callable[[Callable[..., Value]], Any]:
    """Declare a reduction as a function of `x` and `reduce(operator, value)`, which keeps axes.

    A `real` one computes integers in float64.
    """

    def declare(function: Callable[..., Value]) -> Any:
        def definition(
            data: Value,
            axes: Value | None = None,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Value:
            def reduce(operator_name: str, x: Value) -> Value:
                return call(operator_name, x, axes, noop_with_empty_axes=noop_with_empty_axes)

            known = _rule(data, axes, keepdims=keepdims, noop_with_empty_axes=noop_with_empty_axes)
            working = np.float64 if real and is_integer(data.dtype) else working_dtype(data.dtype)
            result = function(cast_to(data, working), reduce)
            return reshaped(cast_to(result, data.dtype), known.shape)

        return composite(name, ARITHMETIC)(definition)

    return declare


Reduce = Callable[[str, Value], Value]


@_derived("ReduceL1")
def sum_of_magnitudes(x: Value, reduce: Reduce) -> Value:
    return reduce("ReduceSum", op.Abs(x))


@_derived("ReduceSumSquare")
def sum_of_squares(x: Value, reduce: Reduce) -> Value:
    return reduce("ReduceSum", op.Mul(x, x))


@_derived("ReduceL2")
def norm(x: Value, reduce: Reduce) -> Value:
    if is_integer(x.dtype):
        return reduce("octavo.IntegerNorm", x)
    return op.Sqrt(reduce("ReduceSum", op.Mul(x, x)))


@_derived("ReduceLogSum", real=True)
def log_sum(x: Value, reduce: Reduce) -> Value:
    return op.Log(reduce("ReduceSum", x))


@_derived("ReduceLogSumExp", real=True)
def log_sum_exp(x: Value, reduce: Reduce) -> Value:
    def finite(peak: Expr) -> Expr:
        return where(apply("abs", peak) < np.inf, peak, 0)

    shift = compute(finite, reduce("ReduceMax", x))
    return op.Add(op.Log(reduce("ReduceSum", op.Exp(op.Sub(x, shift)))), shift)
