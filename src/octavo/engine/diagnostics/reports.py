"""What a program's steps are, in the model's own terms, and how long each takes."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.engine.diagnostics.origins import Origins
from octavo.engine.program import Program, Variant
from octavo.errors import InvalidValueError
from octavo.graph.nodes import Node
from octavo.runtime.binding import Binding
from octavo.runtime.plan import JumpStep, NativeStep


@dataclass(frozen=True)
class StepReport:
    """`kind` is the kernel's family, or `numpy`, or `dynamic` for a node that runs between plans.

    `name` and `operator` are those of the model's node that it came from. `operators` are the nodes
    that it completes, without arithmetic on shapes and constants. `reason` says why it is not an
    integer kernel, where that needs saying. Sizes are known only once there are inputs.
    """

    kind: str
    arithmetic: str
    name: str
    operator: str
    operators: tuple[str, ...]
    reason: str
    shape: tuple[int, ...] | None = None
    multiply_adds: int = 0
    seconds: float = 0.0

    @property
    def is_native(self) -> bool:
        return self.kind not in ("numpy", "dynamic")


def describe(program: Program) -> list[StepReport]:
    """Describe the first plan of each stage and body that has been compiled."""
    if not program.variants:
        return []
    variant = program.variants[0]
    reports = [*filter(None, _planned(variant)), *map(_dynamic, variant.stage.dynamic)]
    return [*reports, *(report for inner in variant.programs for report in describe(inner))]


def profile(program: Program, inputs: Sequence[Any], runs: int) -> list[StepReport]:
    """Time each step that runs and has work, taking the median of several runs.

    Steps are called one by one, which adds a microsecond or two to each. A step in a loop has the
    time and the work of all its iterations. The dynamic nodes that follow a plan share equally the
    time between plans.
    """
    if runs < 1:
        raise InvalidValueError(f"a profile needs at least one run, not {runs}")
    program.stages(inputs)  # This run may have to compile.
    timings: dict[Variant, _Timings] = {}
    for number in range(runs):
        _time_run(program, inputs, timings, number, runs)

    reports = []
    for variant, timed in timings.items():
        *seconds, between = np.median(timed.seconds, axis=0).tolist()
        steps, sizes = variant.executor.plan.steps, timed.binding.sizes
        for report, step, taken, work in zip(
            _planned(variant), steps, seconds, timed.work, strict=True
        ):
            if report and taken and (not isinstance(step, NativeStep) or sizes[step.tasks]):
                shape = tuple(sizes[i] for i in step.summary.shape)
                reports.append(
                    replace(report, shape=shape, multiply_adds=work // runs, seconds=taken)
                )
        dynamic = variant.stage.dynamic
        reports += [replace(_dynamic(node), seconds=between / len(dynamic)) for node in dynamic]
    return reports


@dataclass
class _Timings:
    """For each run, the `seconds` of each step of a plan and then of its dynamic nodes. `work` has
    each step's multiply-adds in all the runs."""

    binding: Binding
    seconds: list[list[float]]
    work: list[int]


def _time_run(
    program: Program, inputs: Sequence[Any], timings: dict[Variant, _Timings], row: int, runs: int
) -> None:
    between, last = [0.0], time.perf_counter()

    def run(variant: Variant, binding: Binding, arrays: list[Array]) -> list[Array]:
        nonlocal between, last
        between[-1] += time.perf_counter() - last
        steps, outputs = variant.executor.plan.steps, binding.new_outputs()
        if variant not in timings:
            rows = [[0.0] * (len(steps) + 1) for _ in range(runs)]
            timings[variant] = _Timings(binding, rows, [0] * len(steps))
        timed = timings[variant]
        for number, _ in variant.executor.walk(binding, arrays, outputs):
            if number >= 0:
                timed.seconds[row][number] += time.perf_counter() - last
                timed.work[number] += binding.sizes[steps[number].summary.multiply_adds]
            last = time.perf_counter()
        between = timed.seconds[row] if variant.stage.dynamic else between
        return outputs

    program.stages(inputs, run)
    between[-1] += time.perf_counter() - last


def _planned(variant: Variant) -> list[StepReport | None]:
    """Describe each step, but for the jumps that only join a body to the steps around it."""
    origins = Origins(variant)
    operators = {node.name: _spelled(node) for node in origins.nodes if node.name}
    waiting, reports = _nodes_on_data(origins), list[StepReport | None]()
    for step, results in zip(variant.executor.plan.steps, origins.stored, strict=True):
        summary, nodes = step.summary, (node for stored in results for node in stored.nodes)
        fused = [node for node in dict.fromkeys(nodes) if node in waiting]
        waiting.difference_update(fused)
        name, operator = summary.name, operators.get(summary.name, "")
        if fused and not operator:
            main = min(fused, key=lambda node: node.op in ("QuantizeLinear", "DequantizeLinear"))
            name, operator = name or main.name, _spelled(main)
        spelled = tuple(map(_spelled, fused))
        if isinstance(step, JumpStep) and step.condition:
            operator = summary.kind.title()
            spelled = (operator, *spelled)
        report = StepReport(
            summary.kind, summary.arithmetic, name, operator, spelled, summary.reason
        )
        reports.append(None if summary.kind == "jump" else report)
    return reports


def _nodes_on_data(origins: Origins) -> set[Node]:
    """Return the nodes that do more than arithmetic on shapes and constants."""
    data, found = {*origins.inputs, *origins.given}, set()
    for node in origins.nodes:
        if node.op not in ("Shape", "Size") and not data.isdisjoint(node.operands):
            data.update(node.outputs)
            found.add(node)
    return found


def _spelled(node: Node) -> str:
    """Return the operator as the file has it, before the reader brought it to today's opset."""
    return node.attributes["operator"] if node.op == "octavo.OverTrailingAxes" else node.op


def _dynamic(node: Node) -> StepReport:
    reason = f"{node.op} has outputs whose shapes depend on data"
    return StepReport("dynamic", "", node.name, node.op, (node.op,), reason)
