"""Walking an ensemble of decision trees."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import add, and_
from typing import NamedTuple

from octavo.graph.dims import Index, ceil_div
from octavo.jit.builder import Builder
from octavo.jit.indices import min_size
from octavo.jit.memory import Pointer
from octavo.jit.values import I64, Vec
from octavo.kernels.access import Access
from octavo.kernels.elementwise.expressions import maximum, minimum
from octavo.kernels.lines import LineKernel
from octavo.runtime.kernel import Job

# A step waits for three loads in turn. This many walks at once keep the processor busy.
_WALKS = 10
# This many samples pass through a group of trees while it is in the cache.
_SAMPLES_PER_LINE = 64
_COMBINE = {"SUM": add, "MIN": minimum, "MAX": maximum}


class NodeColumns(NamedTuple):
    """Where a node's fields lie in its row. The child for inside follows the one for outside."""

    feature: int
    low: int
    high: int
    outside: int


@dataclass(frozen=True)
class Forest(LineKernel):
    """A step takes no branch: it goes to one child or the other by whether a feature lies in the
    node's interval. Leaves have negative numbers, and lead to themselves.

    Leaf `n` has `width` weights in row `~n`, for the targets from its first. Every number in the
    tables has been checked.
    """

    samples: Index
    trees: Index
    targets: Index
    width: Index
    aggregate: str
    no_vote: float
    columns: NodeColumns
    x: Access
    nodes: Access
    roots: Access
    first_targets: Access
    weights: Access
    output: Access

    def lines(self) -> tuple[Index, ...]:
        return (ceil_div(self.samples, _SAMPLES_PER_LINE),)

    def line_cycles(self) -> Index:
        return min_size(self.samples, _SAMPLES_PER_LINE) * self.trees * 40

    def emit_line(self, b: Builder, job: Job, *line: Index) -> None:
        first = line[0] * _SAMPLES_PER_LINE
        stop = min_size(first + _SAMPLES_PER_LINE, self.samples)
        for sample in b.range(first, stop):
            self.output.at(sample).fill(b.constant(self.no_vote, self.x.dtype), self.targets)
        leaves = b.stack(I64, _WALKS)
        for tree in b.range(0, self.trees, _WALKS):
            for sample in b.range(first, stop):
                self._walk(b, self.x.within([sample]), tree, leaves)
                for i in b.range(min_size(_WALKS, self.trees - tree)):
                    self._vote(b, ~leaves[i], self.output.at(sample))

    def _walk(self, b: Builder, features: Access, tree: Index, leaves: Pointer) -> None:
        roots = (self.roots.at(min_size(tree + i, self.trees - 1))[0] for i in range(_WALKS))
        walks = [b.variable(root.cast(I64)) for root in roots]
        with b.loop() as proceed_if:
            for walk in walks:
                walk.value = self._child(walk.value, features)
            proceed_if(reduce(and_, (walk.value for walk in walks)) >= 0)
        for i, walk in enumerate(walks):
            leaves[i] = walk.value

    def _child(self, number: Vec, features: Access) -> Vec:
        node, at = self.nodes.at(number), self.columns
        x, ends = features.at(node[at.feature].cast(I64))[0], node.view(features.dtype)
        inside = (ends[at.low] <= x) & (x <= ends[at.high])
        return (node + at.outside)[inside.cast(I64)].cast(I64)

    def _vote(self, b: Builder, leaf: Vec, totals: Pointer) -> None:
        totals += self.first_targets.at(leaf)[0]
        for span in b.spans(self.width):
            total, weight = (
                (row + span.start).load(span.lanes, span.count)
                for row in (totals, self.weights.at(leaf))
            )
            (totals + span.start).store(_COMBINE[self.aggregate](total, weight), span.count)
