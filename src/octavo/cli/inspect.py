"""`octavo inspect`"""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

import octavo
from octavo.cli import options
from octavo.cli.feeds import describe_feeds, load_feeds
from octavo.cli.terminal import abridged, print_json, print_table, say, shape_text, styled, working
from octavo.errors import OctavoError
from octavo.units import counted, file_size

if TYPE_CHECKING:
    from octavo.compat.inference import InferenceSession
    from octavo.engine.diagnostics.checking import Agreement
    from octavo.engine.diagnostics.reports import StepReport
    from octavo.graph.model import Port

_MEASURED = ("shape", "multiply_adds", "seconds")
_FEW_PORTS = 6


def inspect(
    model: options.Model,
    check: Annotated[
        bool,
        typer.Option(
            "--check",
            help="Run the model, and hold each fused step to the nodes that it replaces. "
            "Exits with 1 if any disagrees.",
        ),
    ] = False,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    every_step: options.EveryStep = False,
    as_json: options.Json = False,
) -> None:
    """Show a model's inputs and outputs, and how it will run.

    Lists what was fused into each kernel, and what runs in float or in NumPy, with the reason.

    \b
    octavo inspect model.onnx --check --inputs batch.npz
    """
    from octavo.jit import targets

    with working("Compiling"), octavo.InferenceSession(model) as session:
        feeds = load_feeds(session, inputs, dims) if check or inputs or dims else None
        steps = _steps_without_feeds(session) if feeds is None else session.profile(feeds, runs=1)
        agreements = session.check_steps(feeds) if check and feeds is not None else None
    ports = {"input": session.get_inputs(), "output": session.get_outputs()}
    producer, size = session.get_modelmeta().producer_name, model.stat().st_size
    if as_json:
        print_json(
            {
                "file_bytes": size,
                "producer": producer,
                "target": targets.current().name,
                **{f"{end}s": list(map(asdict, listed)) for end, listed in ports.items()},
                "steps": [
                    {key: value for key, value in asdict(step).items() if key not in _MEASURED}
                    for step in steps
                ],
                "check": None if agreements is None else list(map(asdict, agreements)),
            }
        )
    else:
        say(styled(str(model), "bold"), f": {file_size(size)}", producer and f", from {producer}")
        for end, listed in ports.items():
            say()
            print_table([end.capitalize(), "Type", "Shape"], _port_rows(listed))
        say()
        say(styled(f"{counted(len(steps), 'step')} for {targets.current().name}", "bold"))
        _print_steps(steps, every_step)
        _print_reasons(steps)
        if agreements is not None and feeds is not None:
            say()
            say(describe_feeds(feeds, inputs))
            _print_agreements(agreements)
    if any(agreement.faults for agreement in agreements or ()):
        raise typer.Exit(1)


def _steps_without_feeds(session: InferenceSession) -> list[StepReport]:
    """What follows a shape that depends on data is compiled only once it has been reached."""
    steps = session.steps()
    if steps and all(step.kind != "dynamic" for step in steps):
        return steps
    try:
        return session.profile(session.invent_feeds(), runs=1)
    except OctavoError as error:
        warnings.warn(
            f"give --inputs to see every step; invented ones failed: {error}", stacklevel=1
        )
        return session.steps()


def _port_rows(ports: Sequence[Port]) -> list[list[str]]:
    """Many ports that differ only by a number, such as a cache's layers, share a row."""
    alike: dict[tuple[str, str, str], list[str]] = {}
    for port in ports:
        pattern = re.sub(r"\d+", "*", port.name) if len(ports) > _FEW_PORTS else port.name
        dtype = "string" if port.dtype == "object" else port.dtype or port.type
        shape = shape_text(port.shape or ()) if port.dtype else ""
        alike.setdefault((pattern, dtype, shape), []).append(port.name)
    return [
        [f"{pattern} ({len(names)})" if len(names) > 1 else names[0], dtype, shape]
        for (pattern, dtype, shape), names in alike.items()
    ]


def _print_steps(steps: Sequence[StepReport], every_step: bool) -> None:
    described = [(step.kind, step.arithmetic, _fused(step)) for step in steps]
    if every_step:
        rows = [[*row, step.name] for row, step in zip(described, steps, strict=True)]
        print_table(["Kernel", "Types", "Operators", "Node"], rows)
    elif steps:
        rows = [[str(count), *row] for row, count in Counter(described).items()]
        print_table([">Steps", "Kernel", "Types", "Operators"], rows)


def _fused(step: StepReport) -> str:
    if not step.operators:
        return step.operator and f"(part of {step.operator.rpartition('.')[2]})"
    runs = ((name.rpartition(".")[2], len(list(run))) for name, run in groupby(step.operators))
    return " ".join(name if count == 1 else f"{name}*{count}" for name, count in runs)


def _print_reasons(steps: Sequence[StepReport]) -> None:
    sections: dict[str, dict[str, list[str]]] = {}
    for step in steps:
        if step.reason:
            place = "In float" if step.is_native else "In NumPy"
            reasons = sections.setdefault(place, {})
            reasons.setdefault(step.reason, []).append(step.name)
    for title, reasons in sections.items():
        say()
        say(styled(title, "bold"))
        for reason, names in reasons.items():
            nodes = styled(f" ({abridged(list(dict.fromkeys(names)), max_count=1)})", "dim")
            say(f"  {counted(len(names), 'step')}: {reason}", nodes)
    if steps and all(step.is_native for step in steps):
        say()
        say("Every step is a generated kernel.")


def _print_agreements(agreements: Sequence[Agreement]) -> None:
    faulty = [agreement for agreement in agreements if agreement.faults]
    if not faulty:
        exact = sum(not agreement.differing for agreement in agreements)
        say(
            styled("Check passed", "bold green"),
            f": {exact} of {counted(len(agreements), 'value')} are exact",
            "; the others differ only by rounding." if exact < len(agreements) else ".",
        )
        return
    say(
        styled("Check failed", "bold red"), f": {len(faulty)} of {len(agreements)} values disagree."
    )
    print_table(
        ["Value", "Kernel", ">Faults", ">Elements", ">Largest difference"],
        (
            [a.value, a.kind, f"{a.faults:,}", f"{a.elements:,}", f"{a.largest_difference:.3g}"]
            for a in faulty
        ),
    )
