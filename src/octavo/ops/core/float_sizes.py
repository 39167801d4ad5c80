"""Recognize sizes that an exporter has sent through floats, as in `int(floor(height * 0.5))`.

Float arithmetic on whole numbers and halves is exact while they are small, and so is the floor of
one quotient. Such values are followed as fractions, on the requirement that they stay small.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array, is_float
from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import Size, Undecided, ceil_div, product, typical
from octavo.graph.nodes import Node, Value, topological_order
from octavo.ops.core.build import SYMBOLIC_ELEMENTS
from octavo.ops.core.size_arithmetic import truncated_quotient
from octavo.ops.core.table import lookup

# float32 holds every whole number up to this.
EXACT_LIMIT = 2**24 - 1
_MOVEMENTS = ("Concat", "Gather", "Reshape", "Slice")


@dataclass(frozen=True)
class Ratio:
    """A fraction. It is `rounded` if the float is only the nearest to it."""

    numerator: Size
    denominator: Size = 1
    rounded: bool = False


def _sum(a: Ratio, b: Ratio) -> Ratio:
    common = max(a.denominator, b.denominator)  # Both are powers of two.
    return Ratio(sum(x.numerator * (common // x.denominator) for x in (a, b)), common)


def _quotient(a: Ratio, b: Ratio) -> Ratio:
    if typical(b.numerator) <= 0:
        raise Undecided("a quotient by a size that is not positive")
    below = a.denominator * b.numerator
    exact = isinstance(below, int) and below.bit_count() == 1
    return Ratio(a.numerator * b.denominator, below, rounded=not exact)


_ARITHMETIC: dict[str, Callable[..., Ratio]] = {
    "Add": _sum,
    "Sub": lambda a, b: _sum(a, Ratio(-b.numerator, b.denominator)),
    "Mul": lambda a, b: Ratio(a.numerator * b.numerator, a.denominator * b.denominator),
    "Div": _quotient,
    "Neg": lambda a: Ratio(-a.numerator, a.denominator),
    "Floor": lambda a: Ratio(a.numerator // a.denominator),
    "Ceil": lambda a: Ratio(ceil_div(a.numerator, a.denominator)),
}


class _Leaves:
    """The values at which the search stops: all but the small floats computed in known ways."""

    def __contains__(self, value: Any) -> bool:
        node = value.producer
        return not (
            _is_small_float(value)
            and node
            and (node.op in _ARITHMETIC or node.op in _MOVEMENTS or is_cast(node))
        )


def _is_small_float(value: Value) -> bool:
    if value.type is None or not is_float(value.dtype) or value.dtype.itemsize < 4:
        return False
    return typical(product(value.shape)) <= SYMBOLIC_ELEMENTS


def is_cast(node: Node) -> bool:
    expressions = node.attributes["expressions"] if node.op == "octavo.Map" else []
    if len(expressions) != 1 or len(node.inputs) != 1:
        return False
    return expressions[0].op == "cast" and expressions[0].arguments[0].op == "operand"


def ratios(value: Value) -> Array:
    """Return an object array of the fractions that a small float tensor holds.

    Raise `Undecided`, having required nothing, if it is not made from sizes and plain constants.
    """
    known: dict[Value, Array] = {}

    def fetch(source: Value) -> Array:
        if source not in known:
            known[source] = _leaf(source)
        return known[source]

    for node in topological_order([value], _Leaves()):
        known[node.outputs[0]] = np.asarray(_follow(node, fetch), object)
    result = fetch(value)
    parts = [ratio for array in known.values() for ratio in array.flat]
    if any(abs(typical(n)) > EXACT_LIMIT for r in parts for n in (r.numerator, r.denominator)):
        raise Undecided(f"whether {value!r} is computed exactly")
    problem = "a size is too large for float32"
    for ratio in dict.fromkeys(parts):
        require_at_most(1, ratio.denominator, "a size is divided by zero")
        require_at_most(ratio.denominator, EXACT_LIMIT, problem)
        require_at_most(ratio.numerator, EXACT_LIMIT, problem)
        require_at_most(-EXACT_LIMIT, ratio.numerator, problem)
    return result


def _leaf(value: Value) -> Array:
    if value.symbolic is not None:
        leaves = [Ratio(size) for size in value.sizes()]
    elif _is_small_float(value) and np.isfinite(numbers := value.constant).all():
        leaves = [Ratio(*float(number).as_integer_ratio()) for number in numbers.flat]
    else:
        raise Undecided(f"the contents of {value!r}")
    return np.array(leaves, object).reshape(value.shape)


def _follow(node: Node, fetch: Callable[[Value], Array]) -> Any:
    if node.op in _MOVEMENTS:
        data = [fetch(value) for value in node.operands[: None if node.op == "Concat" else 1]]
        places = [value and value.constant for value in node.inputs[len(data) :]]
        return lookup(node.op).function(*data, *places, **node.attributes)
    operands = [fetch(value) for value in node.operands]
    if node.op not in ("Floor", "Ceil") and any(r.rounded for x in operands for r in x.flat):
        raise Undecided(f"the rounding errors of {node!r}")
    if is_cast(node):
        return operands[0]
    return np.frompyfunc(_ARITHMETIC[node.op], len(operands), 1)(*operands)


def truncated(ratio: Ratio) -> Size:
    """Round toward zero, as a Cast does."""
    if ratio.denominator == 1:
        return ratio.numerator
    return truncated_quotient(ratio.numerator, ratio.denominator)
