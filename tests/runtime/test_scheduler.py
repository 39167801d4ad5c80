"""Every task runs exactly once, and a step starts only when the one before it is whole."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

from octavo.graph.dims import symbol
from octavo.jit import targets
from octavo.jit.values import I64
from octavo.runtime.assembly import Step, assemble
from octavo.runtime.buffers import View
from octavo.runtime.executor import Executor
from octavo.runtime.kernel import Kernel
from octavo.runtime.pool import Pool

STEPS = 40


@dataclass(frozen=True)
class AddMirrored(Kernel):
    """Each task reads what the task furthest from it wrote, and adds to its own result."""

    length: object
    source: object
    output: object

    def tasks(self):
        return self.length

    def cycles(self):
        return 10**6

    def emit(self, b, job):
        for task in job.tasks():
            (self.output + task).atomic("add", self.source[self.length - 1 - task] + 1)


def chain(threads):
    n = symbol("n")
    views = [View.dense(I64, (n,), kind="output" if i else "input") for i in range(STEPS + 1)]
    kernels = (AddMirrored(n, views[i].address, views[i + 1].address) for i in range(STEPS))
    plan = assemble(list(map(Step, kernels)), views[:1], views[1:], [], targets.current())
    executor = Executor(plan, [], [], threads)

    def run(length):
        x, outputs = np.arange(length), list(np.zeros((STEPS, length), I64))
        executor.run(executor.bind((x.shape,)), [x], outputs)
        np.testing.assert_array_equal(outputs[-1], x + STEPS)

    return run


@pytest.mark.parametrize("threads", [1, 2, 3, 8, 19])
def test_any_number_of_tasks(threads):
    run = chain(threads)
    for length in [*range(20), 1000, 5001] * 5:
        run(length)


@pytest.mark.parametrize(("threads", "count"), [(2, 4), (11, 3), (40, 20)])
def test_callers_share_one_pool(threads, count):
    with ThreadPoolExecutor(count) as callers:
        list(callers.map(chain(threads), range(1, 600, 3)))


def test_a_run_needs_none_of_its_workers(monkeypatch):
    monkeypatch.setattr(Pool, "wake", lambda self: None)
    chain(37)(1000)


@dataclass(frozen=True)
class Meet(Kernel):
    """Each of two tasks waits, for at most some seconds, until four have arrived."""

    arrivals: object
    output: object

    def tasks(self):
        return 2

    def cycles(self):
        return 10**6

    def emit(self, b, job):
        for task in job.tasks():
            self.arrivals.atomic("add", b.index(1))
            polls = b.variable(0)
            with b.loop() as proceed_if:
                self.output[task] = self.arrivals.acquire()
                polls.value += 1
                proceed_if((self.output[task] < 4) & (polls.value < 10**10))


def test_concurrent_runs_each_get_a_worker():
    arrivals, output = View.dense(I64, (1,), kind="input"), View.dense(I64, (2,), kind="output")
    step = Step(Meet(arrivals.address, output.address))
    executor = Executor(assemble([step], [arrivals], [output], [], targets.current()), [], [], 4)
    shared = [np.zeros(1, I64)]
    with ThreadPoolExecutor(2) as callers:
        runs = [callers.submit(executor.run, executor.bind(((1,),)), shared) for _ in range(2)]
    assert [run.result()[0].tolist() for run in runs] == [[4, 4], [4, 4]]
