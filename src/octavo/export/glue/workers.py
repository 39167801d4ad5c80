"""A handle's own threads, as `runtime.pool` has a session's. Only this file knows the job queue."""

from __future__ import annotations

from octavo.export.glue.language import Function, Glue
from octavo.export.glue.records import Model, Worker
from octavo.jit.values import Vec
from octavo.runtime import frame


def start_workers(b: Glue, model: Model) -> None:
    """If the system has no more threads, those that it gave do the others' shares."""
    model.queue[frame.THREADS], model.queue[frame.YIELD] = model.threads, _yield_core.address(b)
    with b.when(model.threads > 1):
        model.process = b.c_int(b.system.process_id)
    for position in b.range(1, model.threads):
        worker = model.workers.item(model.worker_count)
        worker.model, worker.position = model, position
        started = b.system.start_thread(b, worker.field("thread"), _serve.address(b), worker)
        model.worker_count += b.index(started)


@Function
def wake_workers(b: Glue, model: Model) -> None:
    b.c(b.system.acquire, model.lock)
    model.wakings += 1
    with b.when(model.sleepers > 0), b.when(~is_forked(b, model)):
        b.c(b.system.wake_all, model.alarm)
    b.c(b.system.release, model.lock)


def stop_workers(b: Glue, model: Model) -> None:
    (model.queue + frame.CLOSED).release(b.index(1))
    wake_workers(b, model)
    for _, worker in model.workers.each(model.worker_count):
        b.system.join_thread(b, worker.thread)


def is_forked(b: Glue, model: Model) -> Vec:
    """Whether the workers were left behind in a parent process. Runs then do all their own work."""
    forked = b.variable(model.worker_count > 0)
    with b.when(forked.value):
        forked.value = b.c_int(b.system.process_id).differs(model.process)
    return forked.value


@Function
def _serve(b: Glue, worker: Worker) -> None:
    model, seen = Model(worker.model), b.variable(0)
    with b.loop() as proceed_if:
        b.c(b.system.acquire, model.lock)
        model.sleepers += 1
        with b.loop() as sleep_if:
            sleep_if(model.wakings.equals(seen.value))
            b.system.wait(b, model.alarm, model.lock)
        model.sleepers -= 1
        seen.value = model.wakings
        b.c(b.system.release, model.lock)
        proceed_if((model.queue + frame.CLOSED).acquire().equals(0))
        b.call(model.program.work, model.queue.address, worker.position)


@Function
def _yield_core(b: Glue) -> None:
    b.c(b.system.yield_core)
