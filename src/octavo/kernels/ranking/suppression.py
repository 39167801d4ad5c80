"""Greedy non-maximum suppression."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from octavo.graph.dims import Index
from octavo.jit.builder import Builder
from octavo.jit.values import BOOL, I32, I64, LANES, Vec
from octavo.kernels.access import Access
from octavo.kernels.elementwise.expressions import maximum, minimum
from octavo.kernels.lines import LineKernel
from octavo.kernels.ranking.heap import Heap, positions_where, rank, words_per_entry
from octavo.runtime.kernel import Job, Regions

# A box is kept as its low corner, its high corner and its area, each number in an array of its own.
_PARTS = ("low 0", "low 1", "high 0", "high 1", "area")


@dataclass(frozen=True)
class SuppressBoxes(LineKernel):
    """For each image and class, keeps up to `max_boxes` of `count` boxes.

    Candidates leave a heap best first, so only those that are looked at are ever sorted. Each is
    compared with a vector of kept boxes at a time.
    """

    images: Index
    classes: Index
    count: Index
    max_boxes: Index
    centered: bool
    boxes: Access
    scores: Access
    iou_threshold: Access
    score_threshold: Access | None
    kept: Access
    kept_counts: Access

    def lines(self) -> tuple[Index, ...]:
        return self.images, self.classes

    def line_cycles(self) -> Index:
        return 4 * self.count

    def regions(self) -> Regions:
        heap = (I64, self.count * words_per_entry(self.scores.dtype))
        return {"heap": heap} | dict.fromkeys(_PARTS, (self.boxes.dtype, self.max_boxes))

    def emit_line(self, b: Builder, job: Job, *line: Index) -> None:
        heap = Heap(job.scratch["heap"], self.scores.dtype)
        waiting, kept = b.variable(self._gather_candidates(b, heap, *line)), b.variable(0)
        with b.loop() as proceed_if:
            proceed_if((waiting.value > 0) & (kept.value < self.max_boxes))
            position = heap.top()[1]
            heap.drop_top(waiting.value)
            waiting.value -= 1
            box = self._box(line[0], position)
            with b.when(~self._overlaps_any(b, job, box, kept.value)):
                for name, part in zip(_PARTS, box, strict=True):
                    job.scratch[name][kept.value] = part
                self.kept.at(*line, kept.value)[0] = position.cast(I32)
                kept.value += 1
        self.kept_counts.at(*line)[0] = kept.value
        self.kept.at(*line, kept.value).fill(b.constant(0, I32), self.max_boxes - kept.value)

    def _gather_candidates(self, b: Builder, heap: Heap, *line: Index) -> Vec:
        row, stride, size = self.scores.at(*line), self.scores.strides[-1], b.variable(0)

        def passes(scores: Vec) -> Vec:
            floor = self.score_threshold
            return scores > floor.at()[0] if floor else b.constant(True, BOOL, LANES)

        for i in positions_where(row, stride, self.count, passes):
            score = row[i * stride]
            key = ~rank(score)
            key = score.differs(score).select(np.iinfo(key.dtype).max, key)
            heap[size.value] = heap.entry(key, i)
            size.value += 1
        heap.arrange(size.value)
        return size.value

    def _box(self, image: Index, position: Vec) -> list[Vec]:
        numbers = [self.boxes.at(image, position, i)[0] for i in range(4)]
        pairs = list(zip(numbers[:2], numbers[2:], strict=True))
        low = [x - y / 2 if self.centered else minimum(x, y) for x, y in pairs]
        high = [x + y / 2 if self.centered else maximum(x, y) for x, y in pairs]
        return [*low, *high, (high[0] - low[0]) * (high[1] - low[1])]

    def _overlaps_any(self, b: Builder, job: Job, box: list[Vec], kept: Vec) -> Vec:
        start, threshold = b.variable(0), self.iou_threshold.at()[0]
        with b.loop() as proceed_if:
            first = start.value
            proceed_if(first < kept)
            used = (kept - first).at_most(LANES)
            others = [(job.scratch[name] + first).load(LANES, used) for name in _PARTS]
            sides = [
                (others[2 + i].at_most(box[2 + i]) - others[i].at_least(box[i])).at_least(0)
                for i in range(2)
            ]
            shared = sides[0] * sides[1]
            overlaps = shared / (others[4] + box[4] - shared) > threshold
            proceed_if((overlaps & b.first_lanes(used)).bits().equals(0))
            start.value = first + LANES
        return start.value < kept
