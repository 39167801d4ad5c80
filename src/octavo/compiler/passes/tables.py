"""Replace costly arithmetic from one byte to another, such as a quantized GELU, by a table."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from octavo.compiler.passes.merging import expression_of, reduces
from octavo.compiler.rewriting import Uses
from octavo.dtypes.elements import Array, name_of
from octavo.errors import DivisionByZeroError
from octavo.graph.dims import product
from octavo.graph.expression import evaluate
from octavo.graph.nodes import Node, Value
from octavo.kernels.elementwise.expressions import cost
from octavo.ops.core.build import call
from octavo.ops.core.shorthand import BYTES

# What changing a scale and clipping costs. That much is cheaper inside a neighbouring kernel.
_MAX_COMPUTED = 12


@dataclass(frozen=True)
class _Function:
    """A value's result for each bit pattern of `source`, and the Maps that compute it."""

    source: Value
    results: Array
    nodes: frozenset[Node] = frozenset()


class Tables:
    """Follows which values are functions of one 8-bit value."""

    def __init__(self) -> None:
        self._functions: dict[Value, _Function] = {}

    def rule(self, node: Node, _: Uses) -> Value | None:
        if node.op != "octavo.Map" or not (function := self._function_of(node)):
            return None
        (result,) = node.outputs
        self._functions[result] = function
        if name_of(result.dtype) not in BYTES:
            return None
        if sum(cost(expression_of(part)) for part in function.nodes) <= _MAX_COMPUTED:
            return None
        result = call("octavo.LookUp", function.source, function.results)
        self._functions[result] = function
        return result

    def _function_of(self, node: Node) -> _Function | None:
        varying = [v for v in node.operands if not (v.is_constant and product(v.shape) == 1)]
        if not varying or any(v.shape != node.outputs[0].shape for v in varying):
            return None
        parts = {v: part for v in varying if (part := self._functions.get(v) or _identity(v))}
        sources = {part.source for part in parts.values()}
        if len(parts) < len(set(varying)) or len(sources) > 1 or reduces(expression_of(node)):
            return None
        arrays = [parts[v].results if v in parts else v.constant.ravel() for v in node.operands]
        try:
            (results,) = evaluate([expression_of(node)], arrays)
        except DivisionByZeroError:  # By a byte that may never come.
            return None
        nodes = frozenset([node]).union(*(part.nodes for part in parts.values()))
        return _Function(sources.pop(), np.broadcast_to(results, 256).copy(), nodes)


def _identity(x: Value) -> _Function | None:
    if name_of(x.dtype) not in BYTES:
        return None
    return _Function(x, np.arange(256, dtype=np.uint8).view(x.dtype))
