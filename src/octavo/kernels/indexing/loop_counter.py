"""Count a loop's iterations, and work out whether there is another."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.jit.builder import Builder
from octavo.jit.values import BOOL, Index
from octavo.kernels.access import StagedPointer, emitted
from octavo.runtime.kernel import Job, Kernel


@dataclass(frozen=True)
class CountIteration(Kernel):
    """Sets `counter` to 0 if it `starts`, and otherwise adds 1. The byte `going` then says whether
    the counter is below `limit` and the byte `condition` is set. Either of those may be absent."""

    starts: bool
    limit: StagedPointer | None
    condition: StagedPointer | None
    counter: StagedPointer
    going: StagedPointer

    def tasks(self) -> Index:
        return 1

    def cycles(self) -> Index:
        return 1

    def emit(self, b: Builder, job: Job) -> None:
        for _ in job.tasks():
            counter = b.index(0) if self.starts else emitted(self.counter)[0] + 1
            going = b.constant(1, BOOL)
            if self.limit is not None:
                going &= counter < emitted(self.limit)[0]
            if self.condition is not None:
                going &= emitted(self.condition)[0].differs(0)
            emitted(self.counter)[0] = counter
            emitted(self.going)[0] = going.cast(self.going.dtype)
