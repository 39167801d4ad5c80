"""Run models, to see their values, their errors and their speed."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array, is_float
from octavo.engine.diagnostics.origins import values_by_name
from octavo.engine.program import Program
from octavo.formats.npz import flattened
from octavo.graph.model import Model
from octavo.graph.nodes import Graph
from octavo.quantizer.samples import Feeds
from octavo.session.feeds import checked_inputs, input_types
from octavo.session.synthetic_inputs import invent_feeds
from octavo.session.timing import time_calls

_TIMING_SECONDS = 0.25


class Runner:
    """Computes a model's outputs, or else the values that have these names."""

    def __init__(self, model: Model, threads: int | None, names: Iterable[str] = ()) -> None:
        self._ports, graph = model.inputs, model.graph
        self.names = list(dict.fromkeys(names))
        if self.names:
            named = {v.name: v for node in graph.nodes() for v in node.operands}
            named |= values_by_name(graph)
            graph = Graph(graph.inputs, [named[name] for name in self.names])
        else:
            self.names = [port.name for port in model.outputs]
        self._program = Program(graph, input_types(self._ports), threads)

    def __call__(self, feeds: Feeds) -> dict[str, Any]:
        return dict(zip(self.names, self._program.run(self.inputs(feeds)), strict=True))

    def inputs(self, feeds: Feeds) -> list[Any]:
        return checked_inputs(feeds, self._ports)

    def invent_feeds(self) -> Feeds:
        variants = self._program.variants
        return invent_feeds(self._ports, {}, variants[0].executor.plan if variants else None)

    def seconds(self, feeds: Feeds) -> float:
        """Return the median time of a run, after one that may have to compile."""
        run = partial(self._program.run, self.inputs(feeds))
        run()
        return statistics.median(time_calls(run, _TIMING_SECONDS, at_least=1))


class Errors:
    """Relative RMS errors, `|actual - expected| / |expected|`, by output and over all samples."""

    def __init__(self) -> None:
        self._squares: dict[str, Array] = {}
        self._floats: set[str] = set()

    def add(self, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> Errors:
        for name, wanted in expected.items():
            got = dict(flattened({name: actual[name]}))
            for part, array in flattened({name: wanted}):
                if array.dtype.kind in "biu" or is_float(array.dtype):
                    squares = _squares(got.get(part), array)
                    self._squares[name] = self._squares.get(name, 0) + squares
                    self._floats.update([name] * is_float(array.dtype))
        return self

    def by_output(self) -> dict[str, float]:
        """Integer outputs, such as labels, count only in a model that has no others."""
        return {
            name: math.sqrt(wrong / whole) if whole else math.inf if wrong else 0.0
            for name, (wrong, whole) in self._squares.items()
            if name in self._floats or not self._floats
        }

    def worst(self) -> float:
        return max(self.by_output().values(), default=0.0)


def _squares(actual: Array | None, expected: Array) -> Array:
    """Sum the squares of the differences and of the values. Equal infinities and NaNs agree."""
    if actual is None or actual.shape != expected.shape:
        return np.array([math.inf, 0])
    wide = np.result_type(np.float32, expected.dtype if expected.dtype.kind != "V" else np.float32)
    actual, expected = (x.astype(wide, copy=False).ravel() for x in (actual, expected))
    if not (finite := np.isfinite(expected)).all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return np.array([math.inf, 0])
        actual, expected = actual[finite], expected[finite]
    with np.errstate(all="ignore"):
        sums = [np.einsum("i,i", x, x, dtype=np.float64) for x in (actual - expected, expected)]
    return np.nan_to_num(sums, nan=math.inf, posinf=math.inf)
