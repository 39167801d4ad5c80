"""Short ways for composites to move and convert values. None builds a node that does nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array, Element
from octavo.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from octavo.graph.assumptions import require_at_most, require_equal
from octavo.graph.dims import Shape, Size, product
from octavo.graph.expression import Expr
from octavo.graph.nodes import Value, constant
from octavo.ops.core.build import as_value, op
from octavo.ops.core.operands import working_dtype
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import reshaped

WIDE_FLOATS = frozenset({"float16", "bfloat16", "float32", "float64"})
BYTES = frozenset({"int8", "uint8"})


def widen(x: Expr) -> Expr:
    return x.cast(working_dtype(x.dtype))


def widen_value(x: Value) -> Value:
    return cast_to(x, working_dtype(x.dtype))


def expand(x: Value, shape: Sequence[Size]) -> Value:
    return x if x.shape == tuple(shape) else op.Expand(x, list(shape))


def transpose(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == list(range(x.ndim)) else op.Transpose(x, perm=list(order))


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.ndim))
    order.insert(destination % x.ndim, order.pop(source))
    return transpose(x, order)


def flatten_from(x: Value, axis: int) -> Value:
    """Join the axes from `axis` on into one."""
    return reshaped(x, (*x.shape[:axis], product(x.shape[axis:])))


def along(x: Value, axis: int, rank: int) -> Value:
    """Shape a vector to broadcast along one axis of a tensor of this rank."""
    return reshaped(x, (product(x.shape), *[1] * (rank - 1 - axis % rank)))


def scalar(x: Value, name: str) -> Value:
    require_equal(product(x.shape), 1, f"{name} has shape {list(x.shape)}, but must be one number")
    return reshaped(x, ())


def zero_of(dtype: Element) -> Value:
    """Return the scalar that fills gaps: 0, false or the empty string."""
    return constant(np.array("", object) if dtype.kind == "O" else np.zeros((), dtype))


def count_to(stop: Size, dtype: Any = np.int32) -> Value:
    return op.Range(*(as_value(size, dtype) for size in (0, stop, 1)))


def constants(*arrays: Array | None) -> list[Any]:
    """Wrap a definition's inputs for its rule, which then checks them."""
    return [None if x is None else constant(x) for x in arrays]


def require_rank(x: Value, rank: int, name: str) -> Shape:
    if x.ndim != rank:
        raise InvalidValueError(f"{name} has shape {list(x.shape)}, but must have {rank} axes")
    return x.shape


def require_square(x: Value) -> None:
    problem = f"the input has shape {list(x.shape)}, but must hold square matrices"
    require_at_most(2, x.ndim, problem)
    require_equal(x.shape[-2], x.shape[-1], problem)


def require_shape(x: Value, shape: Sequence[Size], name: str) -> None:
    require_rank(x, len(shape), name)
    for actual, wanted in zip(x.shape, shape, strict=True):
        require_equal(actual, wanted, f"{name} has shape {list(x.shape)}, not {list(shape)}")


def require_stretches(x: Value, shape: Sequence[Size], name: str) -> None:
    """Require that `x` broadcasts to `shape`."""
    problem = f"{name} has shape {list(x.shape)}, which does not broadcast to {list(shape)}"
    require_at_most(x.ndim, len(shape), problem)
    for actual, wanted in zip(reversed(x.shape), reversed(shape), strict=False):
        if actual != 1:
            require_equal(actual, wanted, problem)


def require_dtype(x: Value, dtype: Any, name: str) -> None:
    if x.dtype != dtype:
        raise InvalidTypeError(f"{name} is {x.dtype}, but must be {np.dtype(dtype)}")


def refuse(**features: Any) -> None:
    """Refuse each input that is present and each attribute that is set."""
    for name, feature in features.items():
        if feature:
            raise UnsupportedError(f"{name} is not supported; export the model without it")
