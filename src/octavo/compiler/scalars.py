"""Follow scalar inputs and loop counters as symbols, to the places where knowing them helps.

Everywhere else they stay data, since arithmetic on sizes does not wrap as a tensor's does.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import Dim, Size, product, substitute, symbol, symbols_in, terms_of
from octavo.graph.examples import scalar_symbol
from octavo.graph.nodes import Node, Value
from octavo.ops.core.axes import normalize_axes
from octavo.ops.core.build import as_value, build, op

Inputs = Sequence[Value | None]

_MOVES = {"Cast", "Gather", "Reshape", "Squeeze", "Unsqueeze"}
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Min", "Max"}
_LOGIC = {"And", "Or", "Xor", "Not"}


def is_known(value: Value) -> bool:
    return value.is_constant or value.symbolic is not None


class _Symbolic(dict[Value, Value]):
    """The symbolic form of each typed value that these operators compute from some symbols."""

    def __init__(self, operators: set[str]) -> None:
        self._operators = operators

    def add(self, value: Value, size: Dim) -> None:
        self[value] = as_value(np.full((1,) * value.ndim, size, object).tolist(), value.dtype)

    def follow(self, node: Node, inputs: Inputs, output: Value) -> None:
        if node.op not in self._operators or not any(x in self for x in inputs):
            return
        narrows = node.op == "Cast" and output.dtype not in (np.bool_, np.int64)
        is_index = node.op == "Gather" and inputs[1] in self
        known = [x and self.get(x, x) for x in inputs]
        if not narrows and not is_index and all(x is None or is_known(x) for x in known):
            (result,) = build(node.op, known, node.attributes, 1)
            if is_known(result):
                self[output] = result


class Scalars:
    """`inputs` are typed values by position. `used` has the positions that a plan depends on."""

    def __init__(self, inputs: Mapping[int, Value]) -> None:
        self.used: set[int] = set()
        self._positions = {repr(scalar_symbol(position)): position for position in inputs}
        self._of_inputs = _Symbolic(_MOVES | _COMPARISONS | _LOGIC)
        for position, value in inputs.items():
            self._of_inputs.add(value, scalar_symbol(position))
        self._of_counters = _Symbolic(_MOVES | {"Add", "Sub", "Mul", "Concat"})
        self._limits: dict[str, Value] = {}

    def add_counter(self, counter: Value, limit: Value) -> None:
        self._limits[name := f"counter{len(self._limits)}"] = limit
        self._of_counters.add(counter, symbol(name))

    def follow(self, node: Node, inputs: Inputs, output: Value) -> None:
        """Take note of a node that has just been given these typed inputs and this output."""
        for known in (self._of_inputs, self._of_counters):
            known.follow(node, inputs, output)

    def pass_into(self, outer: Value, inner: Value) -> None:
        for known in (self._of_inputs, self._of_counters):
            if outer in known:
                known[inner] = known[outer]

    def size_of(self, value: Value) -> Size | None:
        """Return the one element of a tensor, if constants, shapes and scalar inputs give it."""
        value = self._of_inputs.get(value, value)
        if not is_known(value) or product(value.shape) != 1:
            return None
        size = int(value.constant.item()) if value.is_constant else value.sizes()[0]
        self.used.update(self._positions[x] for x in symbols_in(size) if x in self._positions)
        return size

    def sliding_window(self, inputs: Inputs) -> Value | None:
        """Return a Slice as a Gather, if it is a window of one length that loop counters move.

        That requires the window to lie inside its axis in every iteration.
        """
        data, starts, ends, axes, steps = [*inputs, None, None][:5]
        if not (data and starts and ends and {starts, ends} <= self._of_counters.keys()):
            return None
        if any(x and x.shape != (1,) for x in inputs[1:]) or (axes and not axes.is_constant):
            return None
        if steps and not (steps.is_constant and steps.integers() == [1]):
            return None
        (axis,) = normalize_axes(axes.integers() if axes else [0], data.ndim)
        (first,), (end,) = (self._of_counters[x].sizes() for x in (starts, ends))
        length, extremes = end - first, self._extremes(first)
        if not extremes or not self._limits.keys().isdisjoint(symbols_in(length)):
            return None
        require_at_most(0, length, "the window ends before it starts")
        for start in extremes:
            require_at_most(0, start, "the window starts before its axis")
            require_at_most(start + length, data.shape[axis], "the window ends beyond its axis")
        offsets = op.Range(*map(as_value, (0, length, 1)))
        return op.Gather(data, starts if length == 1 else op.Add(starts, offsets), axis=axis)

    def _extremes(self, size: Size) -> list[Size]:
        """Return a size in the first and last iterations, if it is linear in each counter."""
        names = [name for name in dict.fromkeys(symbols_in(size)) if name in self._limits]
        for atoms in terms_of(size):
            used = [x for atom in atoms for x in symbols_in(Dim({(atom,): 1})) if x in names]
            if sorted(used) != sorted({atom.text for atom in atoms}.intersection(names)):
                return []
        limits = [self.size_of(self._limits[name]) for name in names]
        ranges = [(0, limit - 1) for limit in limits if limit is not None]
        if len(ranges) < len(names):
            return []
        corners = itertools.product(*ranges)
        return [substitute(size, dict(zip(names, corner, strict=True))) for corner in corners]
