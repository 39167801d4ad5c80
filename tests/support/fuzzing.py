"""Open and run damaged models. Each must give results or an OctavoError, and quickly.

    PYTHONPATH=tests python -m support.fuzzing onnx --minutes 20
    PYTHONPATH=tests python -m support.fuzzing octavo --first 1234 --cases 1

A case is decided by its number. Cases run in a child with little memory, and with guard pages
around all that kernels touch, so a crash, a hang or a stray read is reported with that number.
"""

import argparse
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

import octavo
from octavo.engine.plan_cache import PlanCache
from octavo.jit import targets
from octavo.ops.core import build
from octavo.runtime import binding
from support import mutations
from support.fences import fenced
from support.small_models import MODELS

_SECONDS_PER_CASE = 20
_ADDRESS_SPACE = 3 << 30


def corpus(with_node_suite):
    """Return groups of models with feeds. Each group is drawn from equally often."""
    groups = [[make() for make in MODELS.values()]]
    if with_node_suite:
        from onnx.backend.test.loader import load_model_tests

        by_operator = {}
        for case in load_model_tests(kind="node"):
            names = [info.name for info in case.model.graph.input]
            inputs = [
                onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
                for x in case.data_sets[0][0]
            ]
            inputs = [np.asarray(x) if isinstance(x, np.generic) else x for x in inputs]
            if "_expanded" not in case.name and sum(getattr(x, "size", 0) for x in inputs) < 5000:
                models = by_operator.setdefault(case.model.graph.node[-1].op_type, [])
                models.append((case.model, dict(zip(names, inputs, strict=True))))
        groups += [groups[0]] * (len(by_operator) // 2) + list(by_operator.values())
    return groups


def onnx_case(rng, original, feeds):
    model, feeds = onnx.ModelProto.FromString(original.SerializeToString()), dict(feeds)
    if model.graph.name != "g":
        mutations.freeze_inputs(rng, model, feeds)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        with suppress(ValueError, TypeError, KeyError):  # An earlier change may be in the way.
            mutations.mutate_onnx(rng, model, feeds)
    contents = model.SerializeToString()
    return mutations.mutate_bytes(rng, contents) if rng.random() < 0.1 else contents, feeds


def octavo_case(rng, original, feeds):
    contents, feeds = _packed(original.SerializeToString()), dict(feeds)
    if rng.random() < 0.1:
        mutations.mutate_feeds(rng, feeds)
    elif rng.random() < 0.1:
        contents = mutations.mutate_bytes(rng, contents)
    else:
        contents = mutations.mutate_octavo(rng, contents)
    return contents, feeds


@cache
def _packed(model):
    with tempfile.TemporaryDirectory() as folder:
        octavo.pack(model, path := Path(folder, "model.octavo"))
        return path.read_bytes()


def try_case(make, groups, number):
    """Return whether the case ran or was refused, and raise for anything else."""
    rng = random.Random(number)
    try:
        contents, feeds = make(rng, *rng.choice(rng.choice(groups)))
        if b"Loop" in contents:  # It may rightly run for ever, so the time limit is no fault.
            signal.signal(signal.SIGPROF, lambda *_: sys.exit())
            signal.setitimer(signal.ITIMER_PROF, 2)
        guarded, fuse = rng.random() < 0.7, rng.random() < 0.9
        with (
            fenced(targets.current(), after=rng.random() < 0.7) if guarded else nullcontext(),
            mock.patch.object(PlanCache, "plan", PlanCache._compile) if guarded else nullcontext(),
        ):
            for _ in range(1 if guarded else 2):  # The second time, the plan is from the cache.
                with octavo.InferenceSession(contents, threads=1, fuse=fuse) as session:
                    session.run(None, feeds)
    except (octavo.OctavoError, SystemExit):
        return "refused"
    return "ran"


def _too_slow(*_):
    # Not an OSError or any other that octavo might take for the model's fault.
    raise KeyboardInterrupt(f"the case took more than {_SECONDS_PER_CASE} s")


def _work(make, groups, numbers, parent):
    resource.setrlimit(resource.RLIMIT_AS, (_ADDRESS_SPACE, _ADDRESS_SPACE))
    binding.physical_memory = build.physical_memory = lambda: _ADDRESS_SPACE // 16
    for number in numbers:
        signal.signal(signal.SIGPROF, _too_slow)
        signal.setitimer(signal.ITIMER_PROF, _SECONDS_PER_CASE)
        signal.setitimer(signal.ITIMER_VIRTUAL, 2 * _SECONDS_PER_CASE)  # This ends native code too.
        try:
            outcome = try_case(make, groups, number)
        except (Exception, KeyboardInterrupt):
            outcome = traceback.format_exc(-6)
        parent.send(outcome)


def fuzz(kind, numbers, *, with_node_suite=False, minutes=float("inf")):
    """Return how many cases ran, were refused and showed a fault. Each fault is printed."""
    counts, deadline = Counter(), time.monotonic() + 60 * minutes
    make, context = (
        {"onnx": onnx_case, "octavo": octavo_case}[kind],
        multiprocessing.get_context("fork"),
    )
    groups = corpus(with_node_suite)
    while (batch := numbers[counts.total() :][:1000]) and time.monotonic() < deadline:
        results, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(make, groups, batch, sender))
        child.start()
        sender.close()
        for number in batch:
            try:
                outcome = results.recv()
            except EOFError:
                child.join()
                outcome = f"the process died with status {child.exitcode}"
            if outcome not in ("ran", "refused"):
                print(f"== {kind} case {number}\n{outcome}", flush=True)
            counts[outcome if outcome in ("ran", "refused") else "faults"] += 1
            if outcome.startswith("the process died") or time.monotonic() > deadline:
                break
        child.kill()
        child.join()
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=["onnx", "octavo"])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cases", type=int, default=10**9)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--no-node-suite", action="store_true", help="use only the small models")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    found = fuzz(
        options.kind,
        range(options.first, options.first + options.cases),
        with_node_suite=not options.no_node_suite,
        minutes=options.minutes,
    )
    print(dict(found), f"in {os.times().children_user + os.times().children_system:.0f} s of CPU")
    sys.exit(found["faults"] > 0)
