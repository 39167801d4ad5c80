"""What every part of the quantizer knows about the model at hand."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from octavo.graph.model import Model
from octavo.quantizer.layers import find_layers
from octavo.quantizer.links import Links
from octavo.quantizer.progress import Progress


@dataclass
class Context:
    """A prepared float model, and how to work on it."""

    model: Model
    progress: Progress
    threads: int | None = None
    reduce_range: bool = False
    contrib_operators: bool = False

    def __post_init__(self) -> None:
        # How many steps from zero the largest weight of a product is.
        self.reach = 63 if self.reduce_range else 127
        self.links = Links(self.model.graph)
        self.layers = find_layers(self.links)
        self.matrices = {layer.tie for layer in self.layers if layer.kind == "matmul"}
        self.tables = {layer.tie for layer in self.layers if layer.kind == "table"}
        # Adapting these weights to one of their layers would store them again for the others.
        uses = Counter(layer.tie for layer in self.layers)
        self.shared = {tie for tie, count in uses.items() if count > 1}
