"""Appending to a cache of rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from octavo.jit.builder import Builder
from octavo.jit.indices import min_size, unravel
from octavo.jit.values import I32, Index
from octavo.kernels.access import Access
from octavo.runtime.kernel import Job, Kernel
from octavo.runtime.plan import RECORD_ROWS

# Models often have only a few heads of keys, so each is copied in parts, each with its own record.
_PARTS = RECORD_ROWS


@dataclass(frozen=True)
class AppendRows(Kernel):
    """For each sequence and head: the first `start` past rows, the new rows, and zeros up to
    `length`. Operands have strides for sequences, heads and rows.

    If the output is where the past already lies, only the new rows are written, and they may
    replace padding but no token. So an output with `spare_rows` records in the last of those how
    many of its rows hold tokens. The others are zeros.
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
    spare_rows: Index = 0

    def tasks(self) -> Index:
        return self.batch * self.heads * _PARTS

    def cycles(self) -> Index:
        rows = self.length - self.in_place * self.past_rows
        return self.batch * self.heads * rows * self.width // 2

    def emit(self, b: Builder, job: Job) -> None:
        row_bytes = b.index(self.width * self.output.dtype.itemsize)
        has_records = (b.index(self.spare_rows) >= RECORD_ROWS) & (row_bytes >= I32.itemsize)
        for task in job.tasks():
            image, head, part = unravel(task, (self.batch, self.heads, _PARTS))
            past, new, output = (
                Access(x.at(image, head), x.strides[2:]) for x in (self.past, self.new, self.output)
            )
            start = b.index(self.start.at(image)[0] if self.start else self.past_rows)
            stop = start + self.new_rows
            is_moved = past.at().address.differs(output.at().address)
            record = output.at(self.length + self.spare_rows - 1 - part).view(I32)
            lowest = b.variable(is_moved.select(0, b.index(self.past_rows)))
            with b.when(has_records & (start < lowest.value)):
                lowest.value = b.index(record[0])
            limit = min_size(b.index(self.past_rows), self.length - self.new_rows) + 1

            def share(first: Index, last: Index) -> Iterator[Index]:
                ends = (first + (last - first) * p // _PARTS for p in (part, part + 1))
                return b.range(next(ends), next(ends))

            with b.branch((start >= lowest.value) & (start < limit)) as (inside, outside):
                with inside:
                    for row in share(0, is_moved.select(start, 0)):
                        output.at(row).copy_from(past.at(row), self.width)
                    for row in share(0, self.new_rows):
                        output.at(start + row).copy_from(new.at(row), self.width)
                    unwritten = is_moved.select(stop, stop.at_least(self.past_rows))
                    for row in share(unwritten, self.length):
                        output.at(row).fill(b.constant(0, self.output.dtype), self.width)
                    with b.when(has_records):
                        record[0] = stop.cast(I32)
                with outside:
                    job.fail(start, limit)
