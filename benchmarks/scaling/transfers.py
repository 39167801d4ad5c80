"""Measure what the real scheduler adds to a step on two threads."""

import statistics
from dataclasses import dataclass
from functools import partial

from benchmarks.scaling.recording import warm_seconds
from benchmarks.scaling.replay import step_time
from octavo.jit import targets
from octavo.jit.builder import Builder
from octavo.jit.values import I64
from octavo.runtime.assembly import Step, assemble
from octavo.runtime.buffers import View
from octavo.runtime.executor import Executor
from octavo.runtime.kernel import Job, Kernel

STEPS = 500


@dataclass(frozen=True)
class _Spin(Kernel):
    """Two tasks of a few microseconds, which touch no memory."""

    def tasks(self) -> int:
        return 2

    def cycles(self) -> int:
        return 10**5

    def emit(self, b: Builder, job: Job) -> None:
        for task in job.tasks():
            x = b.variable(task)
            for _ in b.range(2000):
                (x.value,) = b.assembly("", "=r,0", [x.value * x.value], [])


def step_overhead() -> float:
    """Return the seconds by which two threads take more than half as long as one."""
    output = View.dense(I64, (1,), kind="output")
    plan = assemble([Step(_Spin()) for _ in range(STEPS)], [], [output], [], targets.current())
    executors = [Executor(plan, [], [], threads) for threads in (1, 2)]
    one, two = (partial(executor.run, executor.bind(()), []) for executor in executors)
    turns = ((warm_seconds(one), warm_seconds(two)) for _ in range(30))
    return statistics.median(together - alone / 2 for alone, together in turns) / STEPS


def transfer_for(overhead: float) -> float:
    """Return the transfer time at which the replay gives this overhead."""
    return overhead / step_time([0, 0], 2, 1)
