"""Compile one stage of a graph for inputs of given types."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from octavo.compiler.inference import infer
from octavo.compiler.lowering import lower
from octavo.compiler.lowering.caches import has_decoding_branch
from octavo.compiler.lowering.schedule import Schedule
from octavo.compiler.passes import optimize
from octavo.compiler.stage import Stage
from octavo.graph.assumptions import Assumptions
from octavo.graph.dims import Undecided
from octavo.graph.examples import LARGEST_SCALAR, Example, scalar_symbol
from octavo.graph.nodes import Graph, TensorType
from octavo.jit import cache
from octavo.jit.targets.target import Target
from octavo.runtime.assembly import Step, assemble
from octavo.runtime.kernel import Kernel, compile_kernel
from octavo.runtime.plan import Plan


def compile_stage(
    graph: Graph,
    input_types: Sequence[TensorType | None],
    target: Target,
    example: Example | None = None,
) -> tuple[Stage, Plan]:
    """The plan's constants are values, and its functions are nodes. The graph is left as it was.

    The `example` decides the branches that depend only on sizes and scalar inputs.
    """
    started: set[Kernel] = set()

    def start_compiling(step: Step) -> None:
        """Other cores compile the first layers' kernels while the rest are lowered."""
        is_kept = isinstance(step.action, Kernel) and step.kind != "sizes"
        if is_kept and (template := step.split[0]) not in started:
            started.add(template)
            compile_kernel(template, target)

    with cache.compiling():
        stage, schedule, assumptions = schedule_stage(
            graph, input_types, target, example, start_compiling
        )
    shapes = {x: t.shape for x, t in zip(graph.inputs, input_types, strict=True) if t}
    guards = [*assumptions.non_negative, *(example.decisions if example else ())]
    for position in stage.scalars:
        shapes[graph.inputs[position]] += (scalar_symbol(position),)
        guards.append(LARGEST_SCALAR - scalar_symbol(position))
    return stage, assemble(
        schedule.live_steps(),
        schedule.inputs,
        schedule.outputs,
        dict.fromkeys(guards),
        target,
        [shapes[value] for value in stage.arguments],
        schedule.caches,
        schedule.results,
        [stage.arguments.index(graph.inputs[position]) for position in stage.scalars],
    )


def schedule_stage(
    graph: Graph,
    input_types: Sequence[TensorType | None],
    target: Target,
    example: Example | None = None,
    on_step: Callable[[Step], None] = lambda _: None,
) -> tuple[Stage, Schedule, Assumptions]:
    """Choose the steps, without compiling their kernels."""
    with Assumptions().recording() as assumptions:
        stage, typed = infer(graph, input_types, example)
        if example and example.breaks(assumptions.non_negative):
            raise Undecided("a plan for inputs that break its assumptions")
        reasons, decodes = optimize(typed, target), has_decoding_branch(graph)
        return stage, lower(typed, target, reasons, on_step, decodes=decodes), assumptions
