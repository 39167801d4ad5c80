"""The plans that a library holds for a model. Every step of each must be native code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from octavo.compiler.stage import Stage
from octavo.engine.plan_cache import PlanCache, Types, compile_plan
from octavo.engine.program import Program
from octavo.errors import OctavoError, UnsupportedError
from octavo.graph.assumptions import unguessed_symbol
from octavo.graph.dims import Undecided, substitute, symbols_in
from octavo.graph.examples import Example, blank_example, scalar_symbol
from octavo.graph.nodes import TensorType
from octavo.jit.targets.target import Target
from octavo.runtime.plan import HostStep, Plan
from octavo.runtime.table import plan_table
from octavo.session.feeds import checked_inputs, input_types
from octavo.session.sources import Loaded
from octavo.session.synthetic_inputs import invent_feeds

Feeds = Mapping[str, Any]

# Each one doubles the number of plans.
_MAX_SWITCHES = 2


class _Candidate(NamedTuple):
    """What to compile a plan from, and whether the library cannot do without that plan."""

    types: Types
    example: Example | None
    is_needed: bool


class Planner:
    """A library has the plan for the declared shapes, the plans that a session makes for the
    samples, and last one that guesses nothing about sizes. It tries them in a session's order."""

    def __init__(self, loaded: Loaded, samples: Iterable[Feeds]) -> None:
        self._loaded, self._model = loaded, loaded.model
        self._declared = input_types(self._model.inputs)
        self.samples = [checked_inputs(sample, self._model.inputs) for sample in samples]
        self._candidates = self._declared_candidates([None])
        if self.samples:
            program = self._program()
            variants = dict.fromkeys(program.select(inputs)[0] for inputs in self.samples)
            position = 0 if program.is_deferred else 1
            self._candidates[position:position] = [
                _Candidate(variant.input_types, variant.example, True) for variant in variants
            ]

    def plans(self, target: Target) -> list[Plan]:
        """If a model's switches choose between branches of unlike shapes, as in a merged decoder,
        each setting gets its own plans."""
        try:
            return self._compile(self._candidates, target)
        except UnsupportedError:
            if self.samples or not (settings := _switch_settings(self._declared)):
                raise
        return self._compile(self._declared_candidates(settings), target)

    def _compile(self, candidates: Sequence[_Candidate], target: Target) -> list[Plan]:
        plans: list[Plan] = []
        for types, example, is_needed in candidates:
            undecided = example and Example(example.scalars, example.sizes)
            try:
                stage, plan = compile_plan(self._model.graph, types, target, undecided)
            except (OctavoError, Undecided) as error:
                if not is_needed:
                    continue
                if isinstance(error, OctavoError):
                    raise
                raise _needs_sample(f"{error} must be known") from None
            if any(_obstacles(stage, plan)) or stage.rest:
                if is_needed:
                    raise self._refusal(stage, plan, target)
            elif not any(_is_same(plan, earlier) for earlier in plans):
                plans.append(plan)
        return plans

    def _declared_candidates(self, examples: Sequence[Example | None]) -> list[_Candidate]:
        for port, known in zip(self._model.inputs, self._declared, strict=True):
            if known is None:
                if self.samples:
                    return []
                raise _needs_sample(f'input "{port.name}" has no declared rank')
        declared = [known for known in self._declared if known]
        candidates = [_Candidate(declared, example, not self.samples) for example in examples]
        if (general := _unguessed(declared)) != declared:
            candidates += [_Candidate(general, example, False) for example in examples]
        return candidates

    def _program(self) -> Program:
        return Program(self._model.graph, self._declared, 1, plans=PlanCache(self._loaded.identity))

    def _refusal(self, stage: Stage, plan: Plan, target: Target) -> UnsupportedError:
        """What follows a shape that depends on data is compiled only once a run has reached it."""
        found, is_complete = dict.fromkeys(_obstacles(stage, plan)), stage.rest is None
        with suppress(OctavoError):
            if not is_complete:
                program, ports = self._program(), self._model.inputs
                for inputs in self.samples or [
                    checked_inputs(invent_feeds(ports, {}, plan), ports)
                ]:
                    program.run(inputs)
                found |= dict.fromkeys(_obstacles_in(program))
                is_complete = True
        causes = defaultdict(list)
        for operator, cause in found:
            causes[operator].append(cause)
        listed = [f"{operator} ({'; '.join(causes[operator])})" for operator in sorted(causes)]
        more = "" if is_complete else ", and perhaps others after them"
        cure = "take them out of the model, or run it with InferenceSession"
        if not self.samples and causes.keys() & {"If", "Loop"}:
            cure = f"if inputs decide the control flow, give samples (--inputs); or else {cure}"
        return UnsupportedError(
            f"the model cannot be exported for {target.name}, because these operators have no "
            f"native code: {', '.join(listed) or 'the last ones'}{more}; {cure}"
        )


def _obstacles(stage: Stage, plan: Plan) -> Iterator[tuple[str, str]]:
    """Yield each operator that needs Python, and why."""
    for step in plan.steps:
        if isinstance(step, HostStep):
            yield plan.functions[step.function].op, step.summary.reason
    for node in stage.dynamic:
        yield node.op, "the shape or type of its result is known only from data"


def _obstacles_in(program: Program) -> Iterator[tuple[str, str]]:
    for variant in program.variants:
        yield from _obstacles(variant.stage, variant.executor.plan)
        for nested in variant.programs:
            yield from _obstacles_in(nested)


def _switch_settings(types: Types) -> list[Example]:
    """Return every setting of the inputs that hold one truth value."""
    scalars = blank_example(types).scalars
    switches = tuple(i for i, t in enumerate(types) if t and i in scalars and t.dtype == bool)
    if not 0 < len(switches) <= _MAX_SWITCHES:
        return []
    names = [repr(scalar_symbol(position)) for position in switches]
    settings = product((0, 1), repeat=len(switches))
    return [Example(switches, dict(zip(names, values, strict=True))) for values in settings]


def _unguessed(types: Sequence[TensorType]) -> list[TensorType]:
    names = {name for known in types for size in known.shape for name in symbols_in(size)}
    renamed = {name: unguessed_symbol(name) for name in names}
    return [
        TensorType(known.dtype, tuple(substitute(size, renamed) for size in known.shape))
        for known in types
    ]


def _is_same(plan: Plan, other: Plan) -> bool:
    return plan.kernels() == other.kernels() and plan_table(plan) == plan_table(other)


def _needs_sample(cause: str) -> UnsupportedError:
    return UnsupportedError(f"{cause}, so export the model with sample inputs (--inputs)")
