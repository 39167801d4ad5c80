"""Plans in the user's cache, so that a model that was seen before opens without its passes."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from octavo.compiler.stage import Stage
from octavo.dtypes.elements import name_of
from octavo.engine.plan_json import PlanDecoder, PlanEncoder, restored_size, size_record
from octavo.errors import (
    InvalidIndexError,
    InvalidTypeError,
    InvalidValueError,
    OctavoError,
    UnsupportedError,
)
from octavo.formats.container import compact_json
from octavo.formats.octavo_file import Identity
from octavo.graph.dims import Undecided
from octavo.graph.examples import Example, NeedsExample
from octavo.graph.nodes import Graph, TensorType
from octavo.jit import cache
from octavo.jit.targets.target import Target
from octavo.runtime.plan import Plan

Types = Sequence[TensorType | None]

# The errors that depend only on the model and the types of its inputs.
_REFUSALS = {
    kind.__name__: kind
    for kind in (
        InvalidIndexError,
        InvalidTypeError,
        InvalidValueError,
        UnsupportedError,
        Undecided,
        NeedsExample,
    )
}


class PlanCache:
    """The plans of one model's graphs: its own, its bodies and its later stages.

    `is_unsound` tells an error in the model's file from one that some input types brought about.
    If it `owns_weights`, a program may replace them by their packed form.
    """

    def __init__(self, identity: Identity, *, owns_weights: bool = True) -> None:
        self._identity, self.owns_weights = identity, owns_weights
        self.is_unsound = False
        self._numbers = {value: number for number, value in enumerate(identity.values)}

    def plan(
        self, graph: Graph, input_types: Types, target: Target, example: Example | None = None
    ) -> tuple[Stage, Plan]:
        """Return what `compile_stage` gives, or raise what it raises, calling it only once.

        Examples that decide differently have entries of their own, which are tried in turn.
        """
        ends = [list(map(self._numbers.get, side)) for side in (graph.inputs, graph.outputs)]
        if any(None in numbers for numbers in ends):  # Some constants have been made inputs.
            return self._compile(graph, input_types, target, example)
        types = [known and (name_of(known.dtype), known.shape) for known in input_types]
        question = (
            self._identity.digest,
            ends,
            types,
            example and (example.scalars, example.is_real),
        )
        for number in itertools.count():
            key = cache.key_of(repr((*question, number)), target, cache.COMPILER)
            if not (entry := cache.read(key)):
                break
            record = json.loads(entry)
            if example and not example.satisfies(map(restored_size, record["decisions"])):
                continue
            if "refusal" in record:
                kind, message = record["refusal"]
                raise _REFUSALS[kind](message)
            if all(cache.restore(code, target) for code in record["kernels"]):
                return PlanDecoder(self._identity.values, record).restore()
            break

        def store(record: dict[str, Any]) -> None:
            decisions = list(map(size_record, example.decisions if example else ()))
            cache.write(key, compact_json({**record, "decisions": decisions}).encode())

        try:
            stage, plan = self._compile(graph, input_types, target, example)
        except (OctavoError, Undecided, NeedsExample) as error:
            if (kind := type(error).__name__) in _REFUSALS and not self.is_unsound:
                store({"refusal": (kind, str(error))})
            raise
        with suppress(UnsupportedError):  # It holds something that has no place in the cache.
            store(PlanEncoder(self._identity.values).describe(stage, plan))
        return stage, plan

    def _compile(
        self, graph: Graph, input_types: Types, target: Target, example: Example | None
    ) -> tuple[Stage, Plan]:
        self._confirm()
        try:
            return compile_plan(graph, input_types, target, example)
        finally:
            self._confirm()  # Nothing may be cached if the model's file changed meanwhile.

    def _confirm(self) -> None:
        self.is_unsound = True
        self._identity.confirm()
        self.is_unsound = False


def compile_plan(
    graph: Graph, input_types: Types, target: Target, example: Example | None = None
) -> tuple[Stage, Plan]:
    """Import the compiler, which a cached plan does not need, and call it."""
    from octavo.compiler.pipeline import compile_stage

    return compile_stage(graph, input_types, target, example)
