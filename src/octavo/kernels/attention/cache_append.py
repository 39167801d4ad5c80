"""Appending to a cache of rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from octavo.jit.builder import Builder
from octavo.jit.indices import min_size, unravel
from octavo.jit.values import Index
from octavo.kernels.access import Access
from octavo.runtime.kernel import Job, Kernel

# Models often have only a few heads of keys, so each is copied in parts.
_PARTS = 2


@dataclass(frozen=True)
class AppendRows(Kernel):
    """For each image and head: the first `start` past rows, the new rows, and zeros up to `length`.

    Operands have strides for images, heads and rows. If the output is where the past already lies,
    only the new rows are written, and they must come after it.
    """

    batch: Index
    heads: Index
    past_rows: Index
    new_rows: Index
    length: Index
    width: Index
    past: Access
    new: Access
    start: Access | None
    output: Access
    # 1 if the output is expected to be where the past lies.
    in_place: Index = 0

    def tasks(self) -> Index:
        return self.batch * self.heads * _PARTS

    def cycles(self) -> Index:
        rows = self.length - self.in_place * self.past_rows
        return self.batch * self.heads * rows * self.width // 2

    def emit(self, b: Builder, job: Job) -> None:
        for task in job.tasks():
            image, head, part = unravel(task, (self.batch, self.heads, _PARTS))
            start = b.index(self.start.at(image)[0] if self.start else self.past_rows)
            limit = min_size(b.index(self.past_rows), self.length - self.new_rows) + 1
            moved = self.past.at(image, head).address.differs(self.output.at(image, head).address)
            with b.branch((start >= moved.select(0, self.past_rows)) & (start < limit)) as (
                inside,
                outside,
            ):
                with inside:

                    def share(first: Index, stop: Index) -> Iterator[Index]:
                        ends = (first + (stop - first) * p // _PARTS for p in (part, part + 1))
                        return b.range(next(ends), next(ends))

                    for row in share(0, moved.select(start, 0)):
                        self.output.at(image, head, row).copy_from(
                            self.past.at(image, head, row), self.width
                        )
                    for row in share(0, self.new_rows):
                        self.output.at(image, head, start + row).copy_from(
                            self.new.at(image, head, row), self.width
                        )
                    for row in share(start + self.new_rows, self.length):
                        self.output.at(image, head, row).fill(
                            b.constant(0, self.output.dtype), self.width
                        )
                with outside:
                    job.fail(start, limit)
