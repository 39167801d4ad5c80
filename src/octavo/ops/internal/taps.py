"""A way for Python to see, and to change, a value in the middle of a compiled graph."""

from collections.abc import Callable
from typing import Any

from octavo.dtypes.elements import Array
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.table import operator


def _rule(x: Value, **_: Any) -> TensorType:
    return TensorType(x.dtype, x.shape)


@operator("octavo.Tap", rule=_rule, pure=False)
def tap(x: Array, *, listener: Callable[[Array], Array | None]) -> Array:
    """The listener may return an array to take the place of `x`, which is only lent to it."""
    changed = listener(x)
    return x if changed is None else changed
