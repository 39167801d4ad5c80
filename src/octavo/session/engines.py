"""The two ways to run a graph: compiled, or node by node on the operators' definitions."""

from collections.abc import Sequence
from typing import Any, Protocol

from octavo.dtypes.elements import Array
from octavo.engine.given_outputs import deliver
from octavo.engine.plan_cache import PlanCache, Types
from octavo.engine.program import Program
from octavo.formats.octavo_file import Identity
from octavo.graph.nodes import Graph
from octavo.ops.core.interpreter import blaming, fresh, interpret

Buffers = Sequence[Array | None] | None


class Engine(Protocol):
    def run(self, inputs: Sequence[Any], outputs: Buffers = None) -> list[Any]:
        """Return outputs that share memory with nothing else, or else are written to `outputs`."""

    def run_if_planned(self, inputs: Sequence[Any]) -> list[Any] | None:
        """Run on inputs that nobody has checked, if they are like some that were."""


def open_engine(
    graph: Graph, identity: Identity, input_types: Types, threads: int | None, fuse: bool
) -> Engine:
    if fuse:
        return Program(graph, input_types, threads, plans=PlanCache(identity))
    identity.confirm()
    return Unfused(graph)


class Unfused:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def run(self, inputs: Sequence[Any], outputs: Buffers = None) -> list[Any]:
        results = interpret(self.graph, inputs)
        with blaming("the graph's outputs"):
            results = fresh(results)
        return results if outputs is None else deliver(results, outputs)

    def run_if_planned(self, inputs: Sequence[Any]) -> None:
        return None
