"""A graph that runs on any inputs: the plans compiled for it so far, and the choice among them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from octavo.dtypes.elements import Array
from octavo.engine.constants import Shared, load_constants
from octavo.engine.given_outputs import deliver, destinations
from octavo.engine.plan_cache import PlanCache, Types, compile_plan
from octavo.engine.staged import CompiledOperators
from octavo.errors import InvalidValueError, OctavoError
from octavo.graph.assumptions import unguessed_symbol
from octavo.graph.dims import Dim, Size, Undecided, symbol, typical
from octavo.graph.nodes import Graph, Node, TensorType
from octavo.jit import cache, targets
from octavo.ops.core.interpreter import blaming, fetch, fresh, run_prepared, with_bodies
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

RunStage = Callable[["Variant", Binding, list[Array]], list[Array]]


class Program:
    """`input_types` are hints. The first plan is made for them, with their symbols. Inputs that
    break what it assumed get a plan with a symbol for every axis, then one that guesses nothing
    about those symbols, or failing that, one for their sizes.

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
    ) -> None:
        self.graph, self.threads = graph, threads or default_threads()
        self.target = targets.current()
        self.constants: Shared = WeakValueDictionary() if constants is None else constants
        self.plans = plans
        self.variants: list[Variant] = []
        self._hints = input_types or [None] * len(graph.inputs)
        self._all_arrays = [np.ndarray] * len(graph.inputs)
        if input_types is not None and all(input_types) and constants is None:
            self._compile_ahead(input_types)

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

    def run_if_planned(self, inputs: Sequence[Any]) -> list[Any] | None:
        """Run if the inputs, which may be anything, are arrays of numbers that a plan takes.

        A plan takes only the dtypes and ranks that it was made for, and the sizes that the hints
        fix. So if those inputs were valid, these are too.
        """
        if [*map(type, inputs)] == self._all_arrays:
            for variant in self.variants:
                if binding := variant.bind_arrays(inputs):
                    if variant.rest is None:
                        return variant.executor.run(binding, inputs)
                    return self.stages(inputs)
        return None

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
            for new_symbol in (symbol, unguessed_symbol):
                with suppress(OctavoError, Undecided):  # Only the exact sizes show a real fault.
                    general = Variant(self, _generalized(exact, self._hints, new_symbol))
                    if binding := general.bind(inputs):
                        return self._keep(general), binding
            variant = Variant(self, exact)
            binding = variant.bind(inputs)
            assert binding
            return self._keep(variant), binding

    def stages(self, inputs: Sequence[Any], run: RunStage | None = None) -> list[Any]:
        """Compute the outputs stage by stage. `run` stands in for running each stage's plan."""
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
                    return [fresh(fetch(known, value)) for value in program.graph.outputs]
            inputs = [known[value] for value in program.graph.inputs]

    def compiled(self) -> Iterator[tuple[Graph, Types]]:
        """Yield the graph and input types of each plan so far, in bodies and later stages too."""
        for variant in self.variants:
            yield self.graph, variant.input_types
            for program in variant.programs:
                yield from program.compiled()

    def _compile_ahead(self, input_types: Types) -> None:
        """An error that may come from an assumption waits for real inputs, which will show."""
        try:
            with cache.lock:
                self._keep(Variant(self, input_types))
        except (OctavoError, Undecided) as error:
            is_unsound = self.plans is not None and self.plans.is_unsound
            if is_unsound or _holds_for_any_sizes(error, self.graph, input_types):
                raise

    def _keep(self, variant: Variant) -> Variant:
        """Keep the first plan and the latest ones, in a new list since others may be reading."""
        self.variants = [*self.variants[:1], *self.variants[1:][2 - _VARIANTS_KEPT :], variant]
        return variant

    def nested(self, graph: Graph, hints: Types | None = None) -> Program:
        return Program(graph, hints, self.threads, constants=self.constants, plans=self.plans)


class Variant:
    """One plan for the first stage of a program, and what follows it."""

    def __init__(self, program: Program, input_types: Types) -> None:
        self.graph, self.input_types = program.graph, input_types
        self.programs: list[Program] = []

        def nested(graph: Graph, hints: Types | None = None) -> Program:
            self.programs.append(program.nested(graph, hints))
            return self.programs[-1]

        planner = program.plans.plan if program.plans else compile_plan
        with cache.compiling():  # Other cores compile while this one plans and packs weights.
            load_entry_point(program.target)
            load_address_writer(program.target)
            self.stage, plan = planner(program.graph, input_types, program.target)
            owned = program.plans is not None and program.plans.owns_weights
            constants = load_constants(plan.constants, program.constants, owned=owned)
        functions = [_callable(node, nested) for node in plan.functions]
        self.executor = (KVCacheExecutor if plan.caches else Executor)(
            plan, constants, functions, program.threads
        )
        self.dynamic = [_callable(node, nested, staged=True) for node in self.stage.dynamic]
        self.rest = nested(self.stage.rest, self.stage.rest_types) if self.stage.rest else None
        self._dtypes = [known.dtype if known else _NO_DTYPE for known in input_types]
        arguments = set(self.stage.arguments)
        # Whether the plan takes each input.
        self.takes = [value in arguments for value in program.graph.inputs]
        self._all_typed = all(self.takes)

    def bind(self, inputs: Sequence[Any]) -> Binding | None:
        if [getattr(x, "dtype", _NO_DTYPE) for x in inputs] != self._dtypes:
            return None
        return self.executor.bind(tuple(map(_shape_of, itertools.compress(inputs, self.takes))))

    def bind_arrays(self, arrays: Sequence[Array]) -> Binding | None:
        """Do as `bind` does, but quickly, and only if the plan has a type for every input."""
        if self._all_typed and [*map(_dtype_of, arrays)] == self._dtypes:
            return self.executor.bind((*map(_shape_of, arrays),))
        return None

    def run(self, binding: Binding, arguments: Sequence[Array]) -> list[Array]:
        return self.executor.run(binding, arguments)


def _holds_for_any_sizes(error: Exception, graph: Graph, input_types: Types) -> bool:
    """Whether an error owes nothing to the symbols: there are none, or it is not about values and
    comes again with numbers in their place."""
    sample = [t and TensorType(t.dtype, tuple(map(typical, t.shape))) for t in input_types]
    if sample == list(input_types):
        return True
    from octavo.compiler.inference import infer

    try:
        infer(graph, sample)
    except OctavoError as again:
        return not isinstance(error, InvalidValueError) and str(again) == str(error)
    return False


def _generalized(exact: Types, hints: Types, new_symbol: Callable[[str], Dim]) -> Types:
    """Make a symbol of every size but those that were declared, and 1, which may broadcast.

    Sizes that the hints call equal, and that are, share one: a decoder's caches need that to grow.
    """
    symbols: dict[object, Dim] = {}

    def free(size: Size, declared: Size) -> Dim:
        key = (size, declared) if isinstance(declared, Dim) else len(symbols)
        return symbols.setdefault(key, new_symbol(f"s{len(symbols)}"))

    def general(known: TensorType, hint: TensorType | None) -> TensorType:
        declared = (
            hint.shape if hint and len(hint.shape) == len(known.shape) else [1] * len(known.shape)
        )
        sizes = zip(known.shape, declared, strict=True)
        return TensorType(
            known.dtype, tuple(n if n in (1, fixed) else free(n, fixed) for n, fixed in sizes)
        )

    return [known and general(known, hint) for known, hint in zip(exact, hints, strict=True)]


def _callable(
    node: Node, nested: Callable[[Graph], Program], *, staged: bool = False
) -> Callable[[Sequence[Any]], list[Any]]:
    """Return a function of the inputs that are present. Bodies of control flow are compiled too."""
    attributes = with_bodies(node.attributes, lambda body: nested(body).run)
    parts = CompiledOperators(node.name, lambda graph: nested(graph).run) if staged else None

    def run(arrays: Sequence[Any]) -> list[Any]:
        given = iter(arrays)
        inputs = [value and next(given) for value in node.inputs]
        return run_prepared(node, attributes, inputs, parts)

    return run
