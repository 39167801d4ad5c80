"""A graph that runs on any inputs: the plans compiled for it so far, and the choice among them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from octavo.dtypes.elements import Array
from octavo.engine.constants import Shared, load_constants
from octavo.engine.generalizing import generalized, with_names_parted
from octavo.engine.given_outputs import deliver, destinations
from octavo.engine.host_nodes import host_function
from octavo.engine.plan_cache import PlanCache, Types, compile_plan
from octavo.errors import InvalidValueError, OctavoError
from octavo.garbage import collection_paused
from octavo.graph.assumptions import unguessed_symbol
from octavo.graph.copying import bodies_of
from octavo.graph.dims import Undecided, symbol, typical
from octavo.graph.examples import Example, NeedsExample, blank_example, example_of
from octavo.graph.nodes import Graph, TensorType, topological_order
from octavo.jit import cache, targets
from octavo.ops.core.interpreter import Body, blaming, fetch, fresh
from octavo.runtime.array_addresses import load_address_writer
from octavo.runtime.binding import Binding
from octavo.runtime.cancelling import cancelled_by
from octavo.runtime.executor import Executor
from octavo.runtime.kv_cache import KVCacheExecutor
from octavo.runtime.limits import default_threads
from octavo.runtime.pool import load_entry_point

_VARIANTS_KEPT = 32
# Stands for a sequence or an empty optional. None would not do, since it equals float64.
_NO_DTYPE = np.dtype(np.void)
_dtype_of, _shape_of = attrgetter("dtype"), attrgetter("shape")
_signature_of = attrgetter("__class__", "dtype", "shape")

RunStage = Callable[["Variant", Binding, list[Array]], list[Array]]
Compiled = tuple[Graph, Types, Example | None]

_stand_in: ContextVar[RunStage | None] = ContextVar("stand_in", default=None)


class Program:
    """`input_types` are hints. The first plan is made for them, with their symbols. Inputs that
    break what it assumed get a plan with a symbol for every axis, then one that guesses nothing
    about those symbols, or failing that, one for their sizes. If sizes or scalar inputs decide a
    branch, the first plan waits for the first run, and each way that they decide has its own plans.
    A graph that `repeats` takes its scalar inputs only as data, since they change every time.

    With `plans` the graph is part of a model whose plans are kept in the user's cache.
    """

    def __init__(
        self,
        graph: Graph,
        input_types: Types | None = None,
        threads: int | None = None,
        *,
        constants: Shared | None = None,
        plans: PlanCache | None = None,
        repeats: bool = False,
    ) -> None:
        self.graph, self.threads = graph, threads or default_threads()
        self.target = targets.current()
        self.constants: Shared = WeakValueDictionary() if constants is None else constants
        self.plans, self.repeats, self.is_deferred = plans, repeats, False
        self.variants: list[Variant] = []
        self.hints = input_types or [None] * len(graph.inputs)
        # The signature and the scalars of the latest inputs, with their plan and its binding.
        self._latest: tuple[Any, Any, Any, Any] = (None, (), None, None)
        # The latest plan with KV caches that has run as a whole, and may have a next step ready.
        self.decoding: KVCacheExecutor | None = None
        self._all_arrays = [np.ndarray] * len(graph.inputs)
        if input_types is not None and all(input_types) and constants is None:
            self._compile_before_running(input_types)

    def run(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Array | None] | None = None,
        cancel: Array | None = None,
    ) -> list[Any]:
        """Return outputs that share memory with nothing else, but for those that `outputs` has
        arrays for, which are written. The run stops once the one int64 in `cancel` is not zero."""
        if cancel is not None:
            with cancelled_by(cancel):
                return self.run(inputs, outputs)
        if outputs is None:
            return self.run_if_planned(inputs) or self.stages(inputs)
        variant, binding = self.select(inputs)
        if variant.rest is not None:
            return deliver(self.stages(inputs), outputs)
        arguments = [*itertools.compress(inputs, variant.takes)]
        arrays = destinations(binding, arguments, outputs)
        return deliver(variant.executor.run(binding, arguments, arrays), outputs)

    def run_if_planned(self, inputs: Sequence[Any], is_body: bool = False) -> list[Any] | None:
        """Run if the inputs, which may be anything, are arrays of numbers that a plan takes.

        A plan takes only the dtypes and ranks that it was made for, and the sizes that the hints
        fix. So if those inputs were valid, these are too.
        """
        if self.decoding and (outputs := self.decoding.run_if_next(inputs)):
            return outputs
        try:
            signature = [*map(_signature_of, inputs)]
        except AttributeError:
            return None
        expected, scalars, variant, binding = self._latest
        is_repeated = signature == expected
        for position, number in scalars:
            is_repeated = is_repeated and inputs[position].item() == number
        if not is_repeated:
            if [*map(type, inputs)] != self._all_arrays:
                return None
            for variant in self.variants:
                if binding := variant.bind_arrays(inputs):
                    break
            else:
                return None
            self._latest = signature, variant.scalars_of(inputs), variant, binding
            if variant.rest is None and isinstance(variant.executor, KVCacheExecutor):
                self.decoding = variant.executor
        if variant.rest is None:
            return variant.executor.run(binding, inputs)
        return self._stages(inputs, None, is_body=is_body)

    def select(self, inputs: Sequence[Any]) -> tuple[Variant, Binding]:
        for variant in self.variants:
            if binding := variant.bind(inputs):
                return variant, binding
        with cache.lock:
            for variant in self.variants:  # Another thread may just have compiled it.
                if binding := variant.bind(inputs):
                    return variant, binding
            exact = [
                TensorType(x.dtype, x.shape) if isinstance(x, np.ndarray) else None for x in inputs
            ]
            tiers = [generalized(exact, self.hints, new) for new in (symbol, unguessed_symbol)]
            if self.is_deferred and (parted := with_names_parted(exact, self.hints)):
                tiers.insert(0, parted)
            for types in tiers:
                if example := example_of(types, inputs, with_scalars=not self.repeats):
                    with suppress(OctavoError, Undecided):  # Only exact sizes show a real fault.
                        general = Variant(self, types, example if self._has_bodies else None)
                        if binding := general.bind(inputs):
                            return self._keep(general), binding
            variant = Variant(self, exact)
            binding = variant.bind(inputs)
            assert binding
            return self._keep(variant), binding

    def stages(self, inputs: Sequence[Any], run: RunStage | None = None) -> list[Any]:
        """Compute the outputs stage by stage. `run` stands in for running each plan, in bodies
        too."""
        token = _stand_in.set(run)
        try:
            return self._stages(inputs, run, is_body=False)
        finally:
            _stand_in.reset(token)

    def run_as_body(self, inputs: Sequence[Any]) -> list[Any]:
        """Return outputs that may share memory with the inputs and the constants."""
        if (run := _stand_in.get()) is None and (outputs := self.run_if_planned(inputs, True)):
            return outputs
        return self._stages(inputs, run, is_body=True)

    def _stages(self, inputs: Sequence[Any], run: RunStage | None, *, is_body: bool) -> list[Any]:
        program = self
        while True:
            variant, binding = program.select(inputs)
            stage, known = variant.stage, dict(zip(program.graph.inputs, inputs, strict=True))
            arrays = [known[value] for value in stage.arguments]
            results = (run or Variant.run)(variant, binding, arrays)
            if variant.rest is None:
                return results
            known.update(zip(stage.results, results, strict=True))
            for node, function in zip(stage.dynamic, variant.dynamic, strict=True):
                arguments = [fetch(known, value) for value in node.operands]
                known.update(zip(node.outputs, function(arguments), strict=True))
            program = variant.rest
            if all(value in known or value.is_constant for value in program.graph.outputs):
                with blaming("the graph's outputs"):
                    outputs = [fetch(known, value) for value in program.graph.outputs]
                    return outputs if is_body else [*map(fresh, outputs)]
            inputs = [known[value] for value in program.graph.inputs]

    def compiled(self) -> Iterator[Compiled]:
        """Yield what each plan so far was made from, in bodies and later stages too."""
        for variant in self.variants:
            yield self.graph, variant.input_types, variant.example
            for program in variant.programs:
                yield from program.compiled()

    @cached_property
    def _has_bodies(self) -> bool:
        return any(map(bodies_of, topological_order(self.graph.outputs, set(self.graph.inputs))))

    def _compile_before_running(self, input_types: Types) -> None:
        """An error that may come from an assumption waits for real inputs, which will show."""
        try:
            with cache.lock:
                self._keep(Variant(self, input_types, blank_example(input_types)))
        except NeedsExample:
            self.is_deferred = True
        except (OctavoError, Undecided) as error:
            is_unsound = self.plans is not None and self.plans.is_unsound
            if is_unsound or self._holds_for_any_sizes(error):
                raise

    def _keep(self, variant: Variant) -> Variant:
        """Keep the first plan and the latest ones, in a new list since others may be reading."""
        self.variants = [*self.variants[:1], *self.variants[1:][2 - _VARIANTS_KEPT :], variant]
        return variant

    def _holds_for_any_sizes(self, error: Exception) -> bool:
        """Whether an error owes nothing to the symbols: there are none, or it is not about values
        and comes again with numbers in their place."""
        sample = [t and TensorType(t.dtype, tuple(map(typical, t.shape))) for t in self.hints]
        if sample == list(self.hints) and not self._has_bodies:
            return True
        from octavo.compiler.inference import infer

        try:
            infer(self.graph, sample)
        except OctavoError as again:
            is_general = sample == list(self.hints) or not isinstance(error, InvalidValueError)
            return is_general and str(again) == str(error)
        return False

    def nested(self, graph: Graph, hints: Types | None, *, repeats: bool) -> Program:
        return Program(
            graph,
            hints,
            self.threads,
            constants=self.constants,
            plans=self.plans,
            repeats=repeats or self.repeats,
        )


class Variant:
    """One plan for the first stage of a program, and what follows it."""

    def __init__(
        self, program: Program, input_types: Types, example: Example | None = None
    ) -> None:
        self.graph, self.input_types, self.example = program.graph, input_types, example
        self.programs: list[Program] = []

        def prepare(graph: Graph, *, repeats: bool) -> Body:
            self.programs.append(program.nested(graph, None, repeats=repeats))
            return self.programs[-1].run_as_body

        planner = program.plans.plan if program.plans else compile_plan
        # Other cores compile while this one plans and packs weights.
        with collection_paused(), cache.compiling():
            load_entry_point(program.target)
            load_address_writer(program.target)
            self.stage, plan = planner(program.graph, input_types, program.target, example)
            owned = program.plans is not None and program.plans.owns_weights
            constants = load_constants(plan.constants, program.constants, owned=owned)
            functions = [host_function(node, prepare) for node in plan.functions]
            self.executor = (KVCacheExecutor if plan.caches else Executor)(
                plan, constants, functions, program.threads
            )
        self.dynamic = [host_function(node, prepare, staged=True) for node in self.stage.dynamic]
        self.rest = None
        if self.stage.rest:
            self.rest = program.nested(self.stage.rest, self.stage.rest_types, repeats=False)
            self.programs.append(self.rest)
        self._dtypes = [known.dtype if known else _NO_DTYPE for known in input_types]
        arguments = set(self.stage.arguments)
        # Whether the plan takes each input.
        self.takes = [value in arguments for value in program.graph.inputs]
        self._all_typed, self._scalars = all(self.takes), plan.scalars

    def bind(self, inputs: Sequence[Any]) -> Binding | None:
        if [getattr(x, "dtype", _NO_DTYPE) for x in inputs] != self._dtypes:
            return None
        return self._bind_arguments([*itertools.compress(inputs, self.takes)])

    def bind_arrays(self, arrays: Sequence[Array]) -> Binding | None:
        """Do as `bind` does, but quickly, and only if the plan has a type for every input."""
        if self._all_typed and [*map(_dtype_of, arrays)] == self._dtypes:
            return self._bind_arguments(arrays)
        return None

    def scalars_of(self, arrays: Sequence[Array]) -> list[tuple[int, int]]:
        return [(position, arrays[position].item()) for position in self._scalars]

    def _bind_arguments(self, arrays: Sequence[Array]) -> Binding | None:
        shapes = [*map(_shape_of, arrays)]
        for position in self._scalars:
            if arrays[position].size != 1:
                return None
            shapes[position] += (arrays[position].item(),)
        return self.executor.bind((*shapes,))

    def run(self, binding: Binding, arguments: Sequence[Array]) -> list[Array]:
        return self.executor.run(binding, arguments) if self.stage.results else []
