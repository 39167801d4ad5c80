"""`octavo bench`"""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

import octavo
from octavo.cli import options
from octavo.cli.feeds import describe_feeds, load_feeds
from octavo.cli.terminal import print_json, print_table, say, shape_text, styled, working
from octavo.units import counted, duration

if TYPE_CHECKING:
    from octavo.engine.diagnostics.reports import StepReport

_GROUPS_SHOWN = 12
_MAX_PROFILED_RUNS = 50


def bench(
    model: options.Model,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    threads: options.Threads = None,
    seconds: Annotated[
        float, typer.Option(min=0, max=86_400, metavar="S", help="How long to time the model for.")
    ] = 2,
    every_step: options.EveryStep = False,
    as_json: options.Json = False,
) -> None:
    """Time a model, and show where the time goes.

    GMAC/s is billions of multiply-adds a second.

    \b
    octavo bench model.onnx --dim batch_size=8 --dim sequence_length=256
    """
    from octavo.jit import targets
    from octavo.runtime.limits import default_threads
    from octavo.session.timing import time_calls

    threads = threads or default_threads()
    open_session = octavo.InferenceSession  # This imports it, which is not part of opening.
    with working("Timing"):
        start = time.perf_counter()
        session = open_session(model, threads=threads)
        opening = time.perf_counter() - start
        with session:
            feeds = load_feeds(session, inputs, dims)
            (first,) = time_calls(lambda: session.run(None, feeds), 0, at_least=1)
            times = sorted(time_calls(lambda: session.run(None, feeds), seconds))
            steps = session.profile(feeds, min(1 + len(times) // 3, _MAX_PROFILED_RUNS))
    median, slow = statistics.median(times), times[int(0.9 * len(times))]
    work, target = sum(step.multiply_adds for step in steps), targets.current().name
    if as_json:
        print_json(
            {
                "target": target,
                "threads": threads,
                "invented": not inputs,
                "inputs": {name: array.shape for name, array in feeds.items()},
                "runs": len(times),
                "seconds": {"median": median, "min": times[0], "p90": slow}
                | {"open": opening, "first_run": first},
                "multiply_adds": work,
                "steps": [asdict(step) for step in steps],
            }
        )
        return
    say(describe_feeds(feeds, inputs))
    say(f"Opened in {duration(opening)}; the first run took {duration(first)}")
    say()
    rate = f", {_rate(work, median)} GMAC/s" if work else ""
    say(
        styled(f"{duration(median)} a run", "bold"),
        f"{rate} on {counted(threads, 'thread')} ({target})",
    )
    say(f"Median of {len(times):,} runs; fastest {duration(times[0])}, 90% within {duration(slow)}")
    if steps:
        say()
        _print_profile(steps, every_step)


def _print_profile(steps: Sequence[StepReport], every_step: bool) -> None:
    total = sum(step.seconds for step in steps) or 1

    def cost(group: Sequence[StepReport]) -> list[str]:
        taken = sum(step.seconds for step in group)
        return [f"{taken / total:.1%}", duration(taken)]

    def work(group: Sequence[StepReport]) -> list[str]:
        step = group[0]
        rate = _rate(step.multiply_adds * len(group), sum(step.seconds for step in group))
        kind = step.kind if step.is_native else f"{step.kind} {step.operator}"
        return [kind, step.arithmetic, "" if step.shape is None else shape_text(step.shape), rate]

    headings = ["Kernel", "Types", "Shape", ">GMAC/s"]
    if every_step:
        rows = [[*cost([step]), *work([step]), step.name] for step in steps]
        print_table([">Share", ">Time", *headings, "Node"], rows)
        return
    alike: dict[object, list[StepReport]] = {}
    for step in steps:
        alike.setdefault((*work([step])[:3], step.multiply_adds), []).append(step)
    groups = sorted(alike.values(), key=lambda group: -sum(step.seconds for step in group))
    rows = [[*cost(group), str(len(group)), *work(group)] for group in groups[:_GROUPS_SHOWN]]
    if others := [step for group in groups[_GROUPS_SHOWN:] for step in group]:
        rows.append([*cost(others), str(len(others)), "others"])
    print_table([">Share", ">Time", ">Steps", *headings], rows)


def _rate(multiply_adds: int, seconds: float) -> str:
    return f"{multiply_adds / seconds / 1e9:.1f}" if multiply_adds and seconds else ""
