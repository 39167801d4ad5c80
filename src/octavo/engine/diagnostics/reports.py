"""What a program's steps are, in the model's own terms, and how long each takes."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.engine.diagnostics.origins import own_nodes, stored_by_step
from octavo.engine.program import Program, Variant
from octavo.errors import InvalidValueError
from octavo.graph.nodes import Graph, Node
from octavo.runtime.binding import Binding
from octavo.runtime.plan import NativeStep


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
    """Describe the first plan of each stage that has been compiled."""
    reports: list[StepReport] = []
    stage: Program | None = program
    while stage and stage.variants:
        variant = stage.variants[0]
        reports += [*_planned(variant), *map(_dynamic, variant.stage.dynamic)]
        stage = variant.rest
    return reports


def profile(program: Program, inputs: Sequence[Any], runs: int) -> list[StepReport]:
    """Time each step that has work, taking the median of several runs.

    Steps are called one by one, which adds a microsecond or two to each. The dynamic nodes between
    two plans share the time between them equally.
    """
    if runs < 1:
        raise InvalidValueError(f"a profile needs at least one run, not {runs}")
    bindings: dict[Variant, Binding] = {}
    # For each stage and run: when each step began, when the last ended, and when the stage did.
    moments: dict[Variant, list[list[float]]] = defaultdict(list)
    unfinished: list[list[float]] = []

    def finish_stage() -> None:
        if unfinished:
            unfinished.pop().append(time.perf_counter())

    def run(variant: Variant, binding: Binding, arrays: list[Array]) -> list[Array]:
        finish_stage()
        bindings[variant], outputs = binding, binding.new_outputs()
        times = [time.perf_counter() for _ in variant.executor.walk(binding, arrays, outputs)]
        moments[variant].append(times)
        unfinished.append(times)
        return outputs

    program.stages(inputs)  # This run may have to compile.
    for _ in range(runs):
        program.stages(inputs, run)
        finish_stage()

    reports = []
    for variant, binding in bindings.items():
        *seconds, between = np.median(np.diff(moments[variant]), axis=0).tolist()
        steps, dynamic = variant.executor.plan.steps, variant.stage.dynamic
        for report, step, taken in zip(_planned(variant), steps, seconds, strict=True):
            if not isinstance(step, NativeStep) or binding.sizes[step.tasks]:
                shape = tuple(binding.sizes[i] for i in step.summary.shape)
                count = binding.sizes[step.summary.multiply_adds]
                reports.append(replace(report, shape=shape, multiply_adds=count, seconds=taken))
        reports += [replace(_dynamic(node), seconds=between / len(dynamic)) for node in dynamic]
    return reports


def _planned(variant: Variant) -> list[StepReport]:
    operators = {node.name: _spelled(node) for node in own_nodes(variant.graph) if node.name}
    waiting, reports = _nodes_on_data(variant.graph), []
    for step, results in zip(variant.executor.plan.steps, stored_by_step(variant), strict=True):
        summary, nodes = step.summary, (node for stored in results for node in stored.nodes)
        fused = [node for node in dict.fromkeys(nodes) if node in waiting]
        waiting.difference_update(fused)
        name, operator = summary.name, operators.get(summary.name, "")
        if fused and not operator:
            main = min(fused, key=lambda node: node.op in ("QuantizeLinear", "DequantizeLinear"))
            name, operator = name or main.name, _spelled(main)
        reports.append(
            StepReport(
                summary.kind,
                summary.arithmetic,
                name,
                operator,
                tuple(map(_spelled, fused)),
                summary.reason,
            )
        )
    return reports


def _nodes_on_data(graph: Graph) -> set[Node]:
    """Return the nodes that do more than arithmetic on shapes and constants."""
    data, found = set(graph.inputs), set()
    for node in own_nodes(graph):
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
