"""Find how much of a quantized model's error each layer causes.

A layer's result keeps its name when a model is quantized, so the two models can be compared there.
The float model is run with the quantized model's result put in the place of each layer's. What a
layer then computes differs from the quantized result only by the error made since the layers
before it: its own. Adding that error alone to the float model shows its effect on the outputs.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from octavo.dtypes.elements import Array
from octavo.graph.model import Model
from octavo.graph.nodes import Value
from octavo.quantizer.calibration.samples import Spool, split
from octavo.quantizer.context import Context
from octavo.quantizer.layers import Layer
from octavo.quantizer.report.counterparts import Counterpart, find_counterparts
from octavo.quantizer.report.judge import budget_used
from octavo.quantizer.report.measures import ratio, squares
from octavo.quantizer.report.yardstick import Yardstick
from octavo.quantizer.running import Feeds, Runner, Tap

# Every layer takes a run, so samples are traced only until the layers' results are about this many.
_TRACED_ELEMENTS = 1 << 22
_MAX_SAMPLES = 32
# Beyond this many multiply-adds in all, layers with little effect are traced together.
_TRACING_WORK, _MIN_RUNS = 4e11, 24
_NEGLIGIBLE = 1e-6
_LARGEST_EFFECT = 1e6

# A value, the number of the sample, and how often the value was computed before in that run.
_Place = tuple[Value, int, int]
_Listener = Callable[[_Place, Array], Array | None]


class Blame(NamedTuple):
    """Relative RMS errors: of a layer's result, and of the outputs if no other layer had any.
    `budget_used` is the share of the budget that the latter would take."""

    own: float
    effect: float
    budget_used: float


class _Tapped:
    """A model in which some values can be read and changed without compiling again."""

    def __init__(self, model: Model, threads: int | None, ranks: Mapping[Value, int]) -> None:
        taps = [Tap(value, partial(self._hear, value), rank) for value, rank in ranks.items()]
        self._runner = Runner(model, threads, taps)

    def runs(self, samples: Sequence[Feeds], listener: _Listener) -> Iterator[Feeds]:
        for number, feeds in enumerate(samples):
            self._listener, self._number, self._calls = listener, number, Counter[Value]()
            yield self._runner(feeds)

    def run(self, samples: Sequence[Feeds], listener: _Listener) -> None:
        for _ in self.runs(samples, listener):
            pass

    def _hear(self, value: Value, array: Array) -> Array | None:
        self._calls[value] += 1
        return self._listener((value, self._number, self._calls[value]), array)


class _Arrays:
    """Arrays by place, in a temporary file."""

    def __init__(self, stack: ExitStack) -> None:
        self._spool, self._positions = Spool(stack), dict[_Place, int]()

    def put(self, place: _Place, array: Array) -> None:
        self._positions[place] = len(self._spool)
        self._spool.append(array)

    def like(self, place: _Place, array: Array) -> Array | None:
        found = self._spool[self._positions[place]] if place in self._positions else None
        return found if found is not None and found.shape == array.shape else None


class Tracer:
    """Effects are measured for the first model that it is given. For later ones it measures the own
    errors, and takes each to reach the outputs in the same proportion, which saves a run a layer.

    `sizes` has the elements of each layer's results, and `calls` how many results those are, in
    an average run.
    """

    def __init__(self, context: Context, yardstick: Yardstick) -> None:
        self._context, self._yardstick = context, yardstick
        self._samples: list[Feeds] = []
        self._ranks: dict[Value, int] = {}
        self._first: dict[Value, Blame] = {}
        self.sizes: dict[Layer, float] = defaultdict(float)
        self.calls: dict[Layer, float] = defaultdict(float)

    def blame(self, quantized: Model) -> dict[Layer, Blame]:
        """Leave out the layers that have no counterpart, or that the samples do not reach."""
        context = self._context
        context.progress("Compiling probes", 0, 0)
        if not (pairs := find_counterparts(context, quantized)):
            return {}
        self._prepare(pairs)
        with ExitStack() as stack:
            errors, own = self._own_errors(quantized, pairs.values(), stack)
            if unknown := {x: own[x] for x in own if own[x] > _NEGLIGIBLE and x not in self._first}:
                self._first |= self._effects(errors, unknown)
        blames = {}
        for value, error in own.items():
            first = self._first.get(value, Blame(1, 0, 0))
            scale = error / first.own if _NEGLIGIBLE < error < math.inf else float(error > 1)
            blames[value] = Blame(error, first.effect * scale, first.budget_used * scale**2)
        return {x: blames[pair.original] for x, pair in pairs.items() if pair.original in blames}

    def _prepare(self, pairs: Mapping[Layer, Counterpart]) -> None:
        """Compile the float model with its probes, and choose the samples."""
        ranks = {
            pair.original: len(x.shape) if x.kind == "conv" and not _follows_sum(x, pair) else 0
            for x, pair in pairs.items()
        }
        if ranks == self._ranks:
            return
        context, first = self._context, self._yardstick.samples[0]
        self._ranks, self._probe = ranks, _Tapped(context.model, context.threads, ranks)
        sizes, calls = Counter[Value](), Counter[Value]()

        def count(place: _Place, array: Array) -> None:
            sizes[place[0]] += array.size
            calls[place[0]] += 1

        # Which bodies run, and how often, differs from sample to sample.
        counted = self._yardstick.samples if context.links.nested else [first]
        self._probe.run(counted, count)
        self.sizes |= {x: sizes[pair.original] / len(counted) for x, pair in pairs.items()}
        self.calls |= {x: calls[pair.original] / len(counted) for x, pair in pairs.items()}
        ports, whole = context.model.inputs, max(1, sizes.total() // len(counted))
        if whole > _TRACED_ELEMENTS:
            rows = sum(1 for _ in split(first, ports, 1))
            kept = max(1, _TRACED_ELEMENTS * rows // whole)
            self._samples, share = [next(split(first, ports, kept))], kept / rows
        else:
            samples = self._yardstick.samples
            share = min(len(samples), _MAX_SAMPLES, _TRACED_ELEMENTS // whole)
            self._samples = [samples[i * len(samples) // share] for i in range(share)]
        self._runs = max(_MIN_RUNS, int(_TRACING_WORK / (share * self._yardstick.work)))

    def _own_errors(
        self, quantized: Model, pairs: Collection[Counterpart], stack: ExitStack
    ) -> tuple[_Arrays, dict[Value, float]]:
        """Return what each layer adds to its result, and how large that is."""
        by_value = {pair.quantized: pair for pair in pairs}
        results, errors = _Arrays(stack), _Arrays(stack)
        sums: dict[Value, Array] = defaultdict(lambda: np.zeros(2))

        def record(place: _Place, array: Array) -> None:
            pair = by_value[place[0]]
            results.put((pair.original, *place[1:]), pair.as_float(array))

        def substitute(place: _Place, computed: Array) -> Array | None:
            if computed.dtype != np.float32 or (result := results.like(place, computed)) is None:
                return None
            with np.errstate(invalid="ignore"):
                errors.put(place, np.nan_to_num(result - computed, False, 0, 0, 0))
            sums[place[0]] += squares(result, computed)
            return result

        ranks = {value: self._ranks[pair.original] for value, pair in by_value.items()}
        _Tapped(quantized, self._context.threads, ranks).run(self._samples, record)
        self._probe.run(self._samples, substitute)
        return errors, {value: math.sqrt(ratio(*pair)) for value, pair in sums.items()}

    def _effects(self, errors: _Arrays, own: Mapping[Value, float]) -> dict[Value, Blame]:
        """With too few runs for all, halve the span of layers that has most effect, again and
        again. The layers of a span share its effect as the squares of their own errors."""
        judge, progress = self._yardstick.judge, self._context.progress
        expected = [*map(judge.kept, self._probe.runs(self._samples, lambda *_: None))]
        runs, done = min(self._runs, len(own)), 0
        progress("Tracing errors to layers", 0, runs)

        def effect_of(span: tuple[Value, ...]) -> tuple[float, float]:
            nonlocal done

            def disturb(place: _Place, computed: Array) -> Array | None:
                error = errors.like(place, computed) if place[0] in span else None
                return None if error is None else computed + error

            actual = self._probe.runs(self._samples, disturb)
            outputs = judge.measure(zip(self._samples, actual, expected, strict=True), smooth=True)
            progress("Tracing errors to layers", done := min(done + 1, runs), runs)
            effect = max(output.errors.get("rms", 0) for output in outputs)
            return effect, min(budget_used(outputs), _LARGEST_EFFECT)

        values = tuple(own)
        count = runs if runs == len(values) else runs // 2
        ends = [i * len(values) // count for i in range(count + 1)]
        spans = {(span := values[ends[i] : ends[i + 1]]): effect_of(span) for i in range(count)}
        while done + 2 <= runs and (wide := [span for span in spans if len(span) > 1]):
            del spans[span := max(wide, key=lambda span: spans[span][1])]
            spans |= {x: effect_of(x) for x in (span[: len(span) // 2], span[len(span) // 2 :])}
        blames = {}
        for span, (effect, used) in spans.items():
            sizes = {value: min(own[value], _LARGEST_EFFECT) for value in span}
            for value, size in sizes.items():
                share = size / math.hypot(*sizes.values())
                blames[value] = Blame(size, effect * share, used * share**2)
        return blames


def _follows_sum(layer: Layer, pair: Counterpart) -> bool:
    """A sum may have more axes than the layer's result."""
    node = pair.original.producer
    return bool(node and node is not layer.node and node.op == "Add")
