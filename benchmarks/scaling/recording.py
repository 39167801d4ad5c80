"""Time every task of a model's run, divided for any number of threads, on one core.

The threads' shares of a step run one after another, each in a call of its own, so each repeats the
set-up that a real thread would. Before each, the second-level cache is emptied, since another core
would not have what this one has just read or written. Only the thread's own scratch memory and the
kernels' code are put back.
"""

import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks.engines import Arrays, octavo
from benchmarks.scaling.replay import shares, team_size
from benchmarks.scaling.stopwatch import Script, native
from octavo.jit import cache as code_cache
from octavo.runtime import frame, table
from octavo.runtime.executor import Executor
from octavo.runtime.pool import pool_of

_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 6)


class TimedStep(NamedTuple):
    name: str
    team: int
    seconds: Sequence[float]


class Recording(NamedTuple):
    """One run. `serial` is its time outside the kernels, in Python and in the entry point. `alone`
    is the time of a real run on one thread, taken just before so that drift reaches both."""

    steps: list[TimedStep]
    serial: float
    alone: float


def record(model: Path, feeds: Arrays, threads: int, turns: int) -> list[Recording]:
    run_alone = partial(octavo(model, 1), feeds)
    pool_of(threads).close()  # Without workers, each step is one call of its kernel.
    with _executors() as executors:
        run = partial(octavo(model, threads), feeds)
        run()
    rehearsal = _Rehearsal(threads)
    with _replacing_kernels(executors, rehearsal.kernel):
        run()
    with _replacing_kernels(executors, lambda *_: native()["timed"]):
        runs, alone = [], []
        for _ in range(turns):
            alone.append(warm_seconds(run_alone))
            rehearsal.script.follow(run)
            runs.append(rehearsal.script.follow(run))
    with _replacing_kernels(executors, lambda *_: native()["nothing"]):
        serial = min(warm_seconds(run) for _ in range(20))
    pool_of(threads).reset()
    return [
        Recording(list(map(TimedStep, rehearsal.names, rehearsal.teams, times)), serial, one)
        for times, one in zip(runs, alone, strict=True)
    ]


def steady(recordings: list[Recording]) -> Recording:
    """Return a run in which each time is its median, and so no task is interrupted."""
    steps = [
        same[0]._replace(seconds=np.median([step.seconds for step in same], 0).tolist())
        for same in zip(*(x.steps for x in recordings), strict=True)
    ]
    return Recording(steps, recordings[0].serial, float(np.median([x.alone for x in recordings])))


def warm_seconds(action: Callable[[], object]) -> float:
    """Time the second of two calls."""
    action()
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


@contextmanager
def _executors() -> Iterator[list[Executor]]:
    made: list[Executor] = []

    def make(self: Executor, *arguments: Any, original: Any = Executor.__init__) -> None:
        original(self, *arguments)
        made.append(self)

    with mock.patch.object(Executor, "__init__", make):
        yield made


@contextmanager
def _replacing_kernels(
    executors: list[Executor], address_for: Callable[[Executor, str], int]
) -> Iterator[None]:
    originals = [executor._code[:] for executor in executors]
    for executor in executors:
        for number, key in enumerate(executor.plan.kernels()):
            executor._code[number] = address_for(executor, key)
    try:
        yield
    finally:
        for executor, original in zip(executors, originals, strict=True):
            for number, address in enumerate(original):
                executor._code[number] = address


class _Rehearsal:
    """Notes the steps of a run as it goes."""

    def __init__(self, threads: int) -> None:
        self._threads, self._callbacks = threads, []
        self.script, self.names, self.teams = Script(), [], []

    def kernel(self, executor: Executor, key: str) -> int:
        self._callbacks.append(_KERNEL(partial(self._note, executor, key)))
        return ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value

    def _note(self, executor: Executor, key: str, *arguments: int) -> int:
        words, thread = arguments[1], arguments[-1]
        first_row = _word(words, frame.TABLE) + 4 * executor.bindings.table[table.STEPS]
        number = (_word(thread, frame.STEP) - first_row) // (4 * table.STEP_WORDS)
        step, size = executor.plan.steps[number], partial(_word, _word(words, frame.SIZES))
        team = team_size(size(step.tasks), size(step.cycles), self._threads)
        self.script.add(code_cache.address(key), _code_of(key), shares(size(step.tasks), team))
        self.names.append(f"{step.summary.kind} {[*map(size, step.summary.shape)]}")
        self.teams.append(team)
        return _KERNEL(code_cache.address(key))(*arguments)


def _word(address: int, number: int) -> int:
    return ctypes.c_int64.from_address(address + 8 * number).value


@cache
def _code_of(key: str) -> list[tuple[int, int]]:
    """Return where a kernel and its subroutines lie, or a little more."""
    code, start = code_cache.stored_code(key), code_cache.address(key)
    return [(start, start + len(code.image)), *(x for key in code.imports for x in _code_of(key))]
