"""Follow scalar inputs as symbols, as far as the conditions and trip counts that they decide.

Everywhere else they stay data, since arithmetic on sizes does not wrap as a tensor's does.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from octavo.graph.dims import Size, product, symbols_in
from octavo.graph.examples import scalar_symbol
from octavo.graph.nodes import Node, Value
from octavo.ops.core.build import as_value, build

_EXACT_OPERATORS = frozenset(
    {"Cast", "Gather", "Reshape", "Squeeze", "Unsqueeze", "Min", "Max", "And", "Or", "Xor", "Not"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
)


def is_known(value: Value) -> bool:
    return value.is_constant or value.symbolic is not None


class Scalars:
    """`inputs` are typed values by position. `used` has the positions that a plan depends on."""

    def __init__(self, inputs: Mapping[int, Value]) -> None:
        self.used: set[int] = set()
        self._positions = {repr(scalar_symbol(position)): position for position in inputs}
        self._symbolic = {
            x: as_value(np.full((1,) * x.ndim, scalar_symbol(i), object).tolist(), x.dtype)
            for i, x in inputs.items()
        }

    def follow(self, node: Node, inputs: Sequence[Value | None], output: Value) -> None:
        """Take note of a node that has just been given these typed inputs and this output."""
        if node.op not in _EXACT_OPERATORS or not any(x in self._symbolic for x in inputs):
            return
        is_wide = node.op != "Cast" or output.dtype in (np.bool_, np.int64)
        is_index = node.op == "Gather" and inputs[1] in self._symbolic
        known = [x and self._symbolic.get(x, x) for x in inputs]
        if is_wide and not is_index and all(x is None or is_known(x) for x in known):
            (result,) = build(node.op, known, node.attributes, 1)
            if is_known(result):
                self._symbolic[output] = result

    def pass_into(self, outer: Value, inner: Value) -> None:
        if outer in self._symbolic:
            self._symbolic[inner] = self._symbolic[outer]

    def size_of(self, value: Value) -> Size | None:
        """Return the one element of a tensor, if constants, shapes and scalar inputs give it."""
        value = self._symbolic.get(value, value)
        if not is_known(value) or product(value.shape) != 1:
            return None
        size = int(value.constant.item()) if value.is_constant else value.sizes()[0]
        self.used.update(self._positions[x] for x in symbols_in(size) if x in self._positions)
        return size
