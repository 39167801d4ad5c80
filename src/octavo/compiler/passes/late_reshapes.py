"""Reshape after the arithmetic that follows a product, so that it can be the product's epilogue.

Exporters flatten the input of a Gemm and restore the axes at once, before the activation.
"""

from __future__ import annotations

from octavo.compiler.fusion import has_trait
from octavo.compiler.passes.merging import expression_of, reduces, widens
from octavo.compiler.rewriting import Uses, made_by
from octavo.graph.dims import product
from octavo.graph.nodes import Node, Value
from octavo.ops.core.build import call
from octavo.ops.core.table import Trait
from octavo.ops.onnx.tensor.movement import reshaped


class LateReshapes:
    """Remembers the results of products, and what is computed from those element by element."""

    def __init__(self) -> None:
        self._results: set[Value] = set()

    def rule(self, node: Node, _: Uses) -> Value | None:
        result = node.outputs[0]
        if has_trait(node, Trait.MATRIX_PRODUCT):
            self._results.add(result)
        if node.op != "octavo.Map" or reduces(expression_of(node)) or widens(node):
            return None
        large = [x for x in node.operands if product(x.shape) != 1]
        if any(x in self._results and x.shape == result.shape for x in large):
            self._results.add(result)
        sources = {x: move.operands[0] for x in large if (move := made_by(x, "Reshape"))}
        if not all(x.shape == result.shape and sources.get(x) in self._results for x in large):
            return None
        if len({source.shape for source in sources.values()}) != 1:
            return None
        operands = (sources.get(x) or reshaped(x, ()) for x in node.operands)
        early = call("octavo.Map", *operands, **node.attributes)
        self._results.add(early)
        return reshaped(early, result.shape)
