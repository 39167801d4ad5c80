"""The native code that shares a step's tasks among threads.

Each thread has a share of a step: one word holding its next task and, above that, its end. It works
through its own share and then takes what is left of the others', so a step never waits for a worker
that has not started. A claim is one atomic addition, and is valid for whichever step is posted at
that moment, because a step cannot end while a claimed task is unreported.
"""

from octavo.jit.builder import Builder
from octavo.jit.memory import Pointer, Variable
from octavo.jit.values import I32, I64, Index, Vec
from octavo.runtime import frame as f
from octavo.runtime import table as t

# A worker's own words.
_QUEUE, _NUMBER, _VICTIM, _CLAIMED = range(4)
# A waiting thread spins for some tens of microseconds, and then lets others use its core between
# polls. Once no run is active it goes to sleep after about a millisecond.
_SPINS, _POLLS_BEFORE_SLEEP = 2000, 3000


def emit_claim(b: Builder) -> None:
    """claim(worker) gives a task, or -1 if none is left."""
    worker = Pointer.at(b.arguments[0], I64)
    queue = Pointer.at(worker[_QUEUE], I64)
    threads = queue[f.THREADS]
    for _ in b.range(threads):
        share, following = _share(queue, worker[_VICTIM]), worker[_VICTIM] + 1
        following = (following < threads).select(following, 0)
        seen = share.acquire()
        with b.when((seen & 0xFFFFFFFF) < (seen >> 32)):
            taken = share.atomic("add", b.index(1))
            with b.when((taken & 0xFFFFFFFF) < (taken >> 32)):
                worker[_CLAIMED] += 1
                with b.when((taken + 1 & 0xFFFFFFFF).equals(taken >> 32)):
                    _share(queue, following).prefetch()  # The next claim will look there.
                b.ret(taken & 0xFFFFFFFF)
        worker[_VICTIM] = following
    b.ret(-1)


class Team:
    """Runs steps on the calling thread, with the workers if the run is shared and they are free.

    The workers help one run at a time. Any other run meanwhile does all its own work.
    """

    def __init__(self, b: Builder, claim: Builder, words: Pointer) -> None:
        self._b, self._claim, self._words = b, claim, words
        self._queue = queue = Pointer.at(words[f.QUEUE], I64)
        self._worker, self._helped = _worker(b, queue, 0), b.variable(0)
        with b.when(words[f.SHARED].differs(0) & queue[f.CLOSED].equals(0)):
            self._helped.value = 1 - (queue + f.ACTIVE).atomic("xchg", b.index(1))

    def run(self, step: Pointer, tasks: Vec, cycles: Vec) -> None:
        b, claim, queue = self._b, self._claim, self._queue
        short = (tasks < 2) | (cycles < f.SHARED_CYCLES)
        with b.when(tasks > 0), b.branch(short | self._helped.value.equals(0)) as (alone, shared):
            with alone:
                _run_alone(b, claim, self._words, step, tasks)
            with shared:
                _post(b, queue, self._words, step, tasks)
                # The workers' count of finished tasks only grows, so it needs no clearing.
                queue[f.EXPECTED] += tasks - _take_part(b, claim, queue, self._worker)
                polls = b.variable(0)
                with b.loop() as proceed_if:
                    proceed_if((queue + f.FINISHED).acquire() < queue[f.EXPECTED])
                    _wait(b, queue, polls)

    def dismiss(self) -> None:
        with self._b.when(self._helped.value.differs(0)):
            (self._queue + f.ACTIVE).release(self._b.index(0))


def emit_work(b: Builder, claim: Builder) -> None:
    """work(queue, number) helps with posted steps, and returns to sleep or to end."""
    queue = Pointer.at(b.arguments[0], I64)
    number = b.arguments[1].cast(I32).cast(I64)  # It is a C int.
    worker = _worker(b, queue, number)
    seen, polls = b.variable(-1), b.variable(0)
    with b.loop() as proceed_if:
        posted = (_share(queue, number) + f.POSTED).acquire()
        with b.when(posted.differs(seen.value)):
            seen.value, polls.value = posted, 0
            with b.when((finished := _take_part(b, claim, queue, worker)) > 0):
                (queue + f.FINISHED).atomic("add", finished)
        _wait(b, queue, polls)
        proceed_if((queue + f.CLOSED).acquire().equals(0))
        with b.when(polls.value >= _POLLS_BEFORE_SLEEP):
            proceed_if((queue + f.ACTIVE).acquire().differs(0))
    b.ret(0)


def _worker(b: Builder, queue: Pointer, number: Index) -> Pointer:
    worker = b.stack(I64, 4)
    worker[_QUEUE], worker[_NUMBER] = queue.address, number
    return worker


def _share(queue: Pointer, thread: Index) -> Pointer:
    return queue + (f.SHARES + thread * f.LINE)


def _post(b: Builder, queue: Pointer, words: Pointer, step: Pointer, tasks: Vec) -> None:
    threads, posted = queue[f.THREADS], _share(queue, 0)[f.POSTED] + 1
    for thread in b.range(threads):
        start, end = ((tasks * i + threads - 1) // threads for i in (thread, thread + 1))
        share = _share(queue, thread)
        share[f.STEP], share[f.FRAME] = step.address, words.address
        (share + f.TASKS).release(end << 32 | start)
        (share + f.POSTED).release(posted)


def _take_part(b: Builder, claim: Builder, queue: Pointer, worker: Pointer) -> Vec:
    """Work until no task is left, and return how many this thread did."""
    worker[_VICTIM], worker[_CLAIMED] = worker[_NUMBER], 0
    task = b.call(claim, worker.address)
    with b.when(task >= 0):
        share = _share(queue, worker[_VICTIM])
        words, step = Pointer.at(share[f.FRAME], I64), Pointer.at(share[f.STEP], I32)
        _call_kernel(b, claim, words, step, worker, task)
    return worker[_CLAIMED]


def _run_alone(b: Builder, claim: Builder, words: Pointer, step: Pointer, tasks: Vec) -> None:
    queue = b.stack(I64, f.SHARES + f.LINE)
    queue[f.THREADS], queue[f.SHARES] = 1, tasks << 32 | 1
    worker = _worker(b, queue, 0)
    worker[_VICTIM], worker[_CLAIMED] = 0, 0
    _call_kernel(b, claim, words, step, worker, 0)


def _call_kernel(
    b: Builder, claim: Builder, words: Pointer, step: Pointer, worker: Pointer, task: Index
) -> None:
    scratch = words[f.SCRATCH] + worker[_NUMBER] * words[f.SCRATCH_STRIDE]
    table = Pointer.at(words[f.TABLE], I32)
    slots = table + table[t.SLOTS] + step[t.STEP_SLOTS]
    code = Pointer.at(words[f.CODE], I64)[step[t.STEP_CODE]]
    b.call(code, slots.address, words.address, scratch, task, b.address_of(claim), worker.address)


def _wait(b: Builder, queue: Pointer, polls: Variable) -> None:
    polls.value += 1
    b.target.pause(b)
    with b.when(polls.value > _SPINS):
        b.call(queue[f.YIELD])
