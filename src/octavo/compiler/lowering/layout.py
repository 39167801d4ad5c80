"""The layout that each value's consumers prefer, so that its producer can write it that way.

Reshapes and transposes cost nothing when they only change strides, so a preference propagates back
through them: from a convolution, which prefers channels last, from a matrix product, from a
concatenation, which prefers its parts side by side, and from the graph's outputs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from octavo.compiler.fusion import has_trait
from octavo.compiler.rewriting import Uses, permutation_of
from octavo.graph.dims import Size
from octavo.graph.nodes import Node, Value
from octavo.ops.core.table import Trait
from octavo.runtime.buffers import View


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def parts_of(concat: Node, whole: View) -> list[View]:
    axis = concat.attributes["axis"] % len(whole.shape)
    parts = []
    start: Size = 0
    for value in concat.operands:
        # Sizes that only a guard makes equal stay as the part has them, so that it can be reshaped.
        parts.append(replace(whole.window(axis, start, value.shape[axis]), shape=value.shape))
        start = start + value.shape[axis]
    return parts


class LayoutPreferences(dict[Value, View]):
    def __init__(self, nodes: Sequence[Node], uses: Uses, outputs: Mapping[Value, View]) -> None:
        super().__init__(outputs)
        # What reaches a convolution or a pool through Maps. It matters only where a copy is made.
        self.images: set[Value] = set()
        for node in reversed(nodes):
            self._follow_images(node)
            for value, view in self._preferences_of(node):
                # A value with other consumers stays dense, since scattering it would slow them.
                if view and (uses.is_private(value) or not has_trait(node, Trait.PERMUTATION)):
                    self.setdefault(value, view)

    def _follow_images(self, node: Node) -> None:
        result = node.outputs[0]
        if has_trait(node, Trait.CONVOLUTION | Trait.POOL):
            self.images.add(node.operands[0])
        elif result in self.images and node.op == "Concat":
            order = channels_last(result.ndim)
            self.setdefault(result, View.dense(result.dtype, result.shape, order))
        elif result in self.images and node.op in ("octavo.Map", "octavo.LookUp"):
            self.images.update(x for x in node.operands if x.shape == result.shape)

    def _preferences_of(self, node: Node) -> list[tuple[Value, View | None]]:
        x, wanted = node.input(0), self.get(node.outputs[0])
        if x is None:
            return []
        if has_trait(node, Trait.MATRIX_PRODUCT | Trait.CONVOLUTION | Trait.POOL):
            order = None if has_trait(node, Trait.MATRIX_PRODUCT) else channels_last(x.ndim)
            return [(x, View.dense(x.dtype, x.shape, order))]
        if wanted and node.op == "octavo.LookUp":
            return [(x, View.dense(x.dtype, x.shape, wanted.order()))]
        if wanted and node.op == "Reshape":
            return [(x, wanted.reshape(x.shape))]
        if wanted and node.op == "Transpose":
            order = permutation_of(node)
            return [(x, wanted.transpose([order.index(axis) for axis in range(x.ndim)]))]
        if wanted and node.op == "Concat":
            return list(zip(node.operands, parts_of(node, wanted), strict=True))
        return []
