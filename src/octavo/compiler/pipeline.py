"""Compile one stage of a graph for inputs of given types."""

from __future__ import annotations

from collections.abc import Sequence

from octavo.compiler.inference import Stage, infer
from octavo.compiler.lowering import lower
from octavo.compiler.lowering.schedule import Schedule
from octavo.compiler.passes import optimize
from octavo.graph.assumptions import Assumptions
from octavo.graph.nodes import Graph, TensorType
from octavo.jit.targets.target import Target
from octavo.runtime.assembly import assemble
from octavo.runtime.plan import Plan


def compile_stage(
    graph: Graph, input_types: Sequence[TensorType | None], target: Target
) -> tuple[Stage, Plan]:
    """The plan's constants are values, and its functions are nodes. The graph is left as it was."""
    stage, schedule, assumptions = schedule_stage(graph, input_types, target)
    declared = dict(zip(graph.inputs, input_types, strict=True))
    shapes = [known.shape for known in map(declared.get, stage.arguments) if known]
    return stage, assemble(
        schedule.live_steps(),
        schedule.inputs,
        schedule.outputs,
        assumptions.non_negative,
        target,
        shapes,
        schedule.caches,
        schedule.results,
    )


def schedule_stage(
    graph: Graph, input_types: Sequence[TensorType | None], target: Target
) -> tuple[Stage, Schedule, Assumptions]:
    """Choose the steps, without compiling their kernels."""
    with Assumptions().recording() as assumptions:
        stage, typed = infer(graph, input_types)
        return stage, lower(typed, target, optimize(typed, target)), assumptions
