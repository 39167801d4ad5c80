"""Run models, to see their values and their speed."""

from __future__ import annotations

import math
import statistics
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from octavo.dtypes.elements import Array
from octavo.engine.diagnostics.reports import profile
from octavo.engine.program import Program
from octavo.graph.copying import all_nodes, copy_graph
from octavo.graph.model import Model
from octavo.graph.nodes import Value, untyped
from octavo.ops.core.table import lookup
from octavo.session.feeds import checked_inputs, input_types
from octavo.session.synthetic_inputs import invent_feeds
from octavo.session.timing import time_calls

Feeds = Mapping[str, Any]

_TIMING_SECONDS = 0.25
# Storing an element of a step's result takes about as long as this many multiply-adds.
_STORE_WORK = 20


class Tap(NamedTuple):
    """`listener` is lent a value whenever it is computed, and may return one to take its place.

    Give a convolution's input or result its `rank`. The listener then gets the channels last, as
    they are stored, which saves moving them there and back.
    """

    value: Value
    listener: Callable[[Array], Array | None]
    rank: int = 0


class Runner:
    """Computes a model's outputs. Its random operators give the same numbers in every run, and in
    every model that was made from the same one."""

    def __init__(self, model: Model, threads: int | None, taps: Iterable[Tap] = ()) -> None:
        self.model = model
        self._ports, self._names = model.inputs, [port.name for port in model.outputs]
        tapped: dict[Value, Value] = {}
        for value, listener, rank in taps:
            x = tapped.get(value, value)
            x = untyped("Transpose", x, perm=(0, *range(2, rank), 1)) if rank else x
            x = untyped("octavo.Tap", x, listener=listener)
            tapped[value] = (
                untyped("Transpose", x, perm=(0, rank - 1, *range(1, rank - 1))) if rank else x
            )
        graph = copy_graph(model.graph, tapped)
        for node in all_nodes(graph):
            if "seed" in lookup(node.op).defaults:
                node.attributes.setdefault("seed", zlib.crc32(node.outputs[0].name.encode()) >> 8)
        self._program = Program(graph, input_types(self._ports), threads)

    def __call__(self, feeds: Feeds) -> dict[str, Any]:
        return dict(zip(self._names, self._program.run(self._inputs(feeds)), strict=True))

    def invent_feeds(self) -> Feeds:
        variants = self._program.variants
        return invent_feeds(self._ports, {}, variants[0].executor.plan if variants else None)

    def seconds(self, feeds: Feeds) -> float:
        """Return the median time of a run, after one that may have to compile."""
        run = partial(self._program.run, self._inputs(feeds))
        run()
        return statistics.median(time_calls(run, _TIMING_SECONDS, at_least=1))

    def work(self, feeds: Feeds) -> int:
        """Return what a run takes, in multiply-adds. Unlike a time, it is the same every time."""
        steps = profile(self._program, self._inputs(feeds), 1)
        return sum(x.multiply_adds + _STORE_WORK * math.prod(x.shape or ()) for x in steps)

    def _inputs(self, feeds: Feeds) -> list[Any]:
        return checked_inputs(feeds, self._ports)
