"""Four-bit weights, with a scale and a zero point for each block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from octavo.dtypes.elements import Array
from octavo.graph.nodes import Value
from octavo.quantizer.calibration.observers import gather_moments
from octavo.quantizer.context import Context
from octavo.quantizer.editing import Editor
from octavo.quantizer.layers import Layer, Tie, layers_by_input
from octavo.quantizer.modes.block_operators import ContribOperators, StandardOperators
from octavo.quantizer.modes.blocks import Blocks, quantize_blocks
from octavo.quantizer.modes.dynamic import DynamicScheme
from octavo.quantizer.modes.scheme import Precision
from octavo.quantizer.progress import tracked
from octavo.quantizer.running import Feeds

# Moments are gathered for as many layers at a time as fit in this.
_MOMENT_BYTES = 1 << 30
_FACTOR_LIMITS = (0.25, 8)


class Int4Scheme:
    """Weights that are neither matrices nor tables are stored in eight bits, as in `dynamic`."""

    def __init__(self, context: Context, layers: Sequence[Layer], samples: Sequence[Feeds]) -> None:
        self.refinements: dict[str, bool] = {}
        self._context, self._others = context, DynamicScheme(context)
        self._blocks: dict[Tie, Blocks] = {}
        self._factors: dict[Value, Array] = {}
        for batch in _batches(list(layers_by_input(layers if samples else ()).values())):
            moments = gather_moments(context, [readers[0].input for readers in batch], samples)
            for readers in tracked(batch, len(batch), "Compensating errors", context.progress):
                if readers[0].input in moments:
                    self._fit(readers, moments.pop(readers[0].input))

    def precision_of(self, layer: Layer) -> Precision:
        return "int4" if _has_blocks(layer) else self._others.precision_of(layer)

    def apply(self, editor: Editor, layers: Sequence[Layer]) -> None:
        self._others.apply(editor, [layer for layer in layers if not _has_blocks(layer)])
        layers, context = list(filter(_has_blocks, layers)), self._context
        operators = (
            ContribOperators(editor)
            if context.contrib_operators
            else StandardOperators(editor, context.links, layers)
        )
        scaled = {x: editor.add("Mul", x, 1 / factors) for x, factors in self._factors.items()}
        for layer in tracked(layers, len(layers), "Quantizing weights", context.progress):
            if layer.tie not in self._blocks:
                self._blocks[layer.tie] = quantize_blocks(layer.array())
            if layer.kind == "table":
                operators.look_up(layer, self._blocks[layer.tie])
            else:
                x = scaled.get(layer.input, layer.input)
                operators.multiply(layer, x, self._blocks[layer.tie])

    def _fit(self, readers: Sequence[Layer], moments: Array) -> None:
        """Quantize the layers that share an input. Its strong channels get larger weights, and
        so finer steps than their neighbours in a block (AWQ, by Lin and others)."""
        energies, factors = moments.diagonal(), np.ones(len(moments), np.float32)
        typical = np.median(energies)
        if 0 < typical < np.inf and self._context.shared.isdisjoint(x.tie for x in readers):
            factors = np.clip((energies / typical) ** 0.2, *_FACTOR_LIMITS)
            self._factors[readers[0].input] = factors
            moments = moments / np.outer(factors, factors)
        for layer in (layer for layer in readers if layer.tie not in self._blocks):
            # Weights that are also looked up must be right one by one, not only in their products.
            noise = np.diag(np.full_like(factors, typical * (layer.tie in self._context.tables)))
            self._blocks[layer.tie] = quantize_blocks(layer.array() * factors, moments + noise)


def _has_blocks(layer: Layer) -> bool:
    return layer.kind in ("matmul", "table")


def _batches(groups: list[list[Layer]]) -> Iterator[list[list[Layer]]]:
    batch, size = list[list[Layer]](), 0
    for readers in groups:
        needed = 4 * readers[0].shape[1] ** 2
        if batch and size + needed > _MOMENT_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(readers)
        size += needed
    if batch:
        yield batch
