"""The steps made so far, and where each value lies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from octavo.compiler.fusion import Chain, without_fusions
from octavo.compiler.lowering.caches import end_view, find_caches
from octavo.compiler.lowering.layout import LayoutPreferences
from octavo.compiler.rewriting import Uses
from octavo.dtypes.elements import name_of
from octavo.graph.nodes import Graph, Node, Value
from octavo.jit.targets.target import Target
from octavo.jit.values import F32
from octavo.runtime.assembly import HostCall, Jump, Step
from octavo.runtime.buffers import Address, Buffer, View
from octavo.runtime.kernel import Kernel


class NoKernel(Exception):
    """Says why a node has to run on its NumPy definition."""


class Schedule:
    """Lowering only ever adds steps. `results` has the model's named values that each completes."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        float_reasons: Mapping[str, str],
        copy: Callable[[Schedule, View, View], None],
        *,
        decodes: bool,
    ) -> None:
        self.target, self.float_reasons, self._copy = target, float_reasons, copy
        self.nodes = graph.nodes()
        self.node: Node | None = None
        self.steps: list[Step] = []
        self.results: dict[Step, dict[str, View]] = defaultdict(dict)
        self._last_writers: dict[Buffer, Step] = {}
        self.caches = find_caches(graph)
        # Whether the model generates a token at a time, in this plan or in another.
        self.decodes = decodes or bool(self.caches)
        pasts, presents = ({pair[end] for pair in self.caches} for end in range(2))
        self.inputs = [
            end_view(v, "input", is_cache=i in pasts) for i, v in enumerate(graph.inputs)
        ]
        self.outputs = [
            end_view(v, "output", is_cache=i in presents) for i, v in enumerate(graph.outputs)
        ]
        self._preferences = _preferences(graph, dict(zip(graph.outputs, self.outputs, strict=True)))
        self._views = dict(zip(graph.inputs, self.inputs, strict=True))
        self._copies: dict[tuple[View, tuple[int, ...]], View] = {}

    @contextmanager
    def inside(
        self, body: Graph, inputs: Sequence[View], outputs: Mapping[Value, View]
    ) -> Iterator[None]:
        """Lower a body in this block. It may not run, so no later step reads what it has made."""
        preferences, views, copies = self._preferences, dict(self._views), dict(self._copies)
        self._preferences = _preferences(body, outputs)
        for value, view in zip(body.inputs, inputs, strict=True):
            self.place(value, view)
        yield
        self._preferences, self._copies = preferences, copies
        self._views |= views

    def view(self, value: Value) -> View:
        if value not in self._views:
            assert value.is_constant, value
            self._views[value] = View.dense(value.dtype, value.shape, kind="constant")
            self._views[value].buffer.source = value
        return self._views[value]

    def constants(self) -> list[Value]:
        return [view.buffer.source for view in self._views.values() if view.buffer.source]

    def place(self, value: Value, view: View) -> None:
        """Record where a value lies. If the model names it, it is a result of the step that wrote
        it."""
        self._views[value] = view
        if value.name and (writer := self._last_writers.get(view.buffer)):
            self.results[writer][value.name] = view

    def observed_range(self, chain: Chain) -> Address | None:
        """Return where a chain's kernel is to merge its result's range, if it has an observer."""
        return View.dense(F32, (2,), kind="zeroed").address if chain.observer else None

    def place_results(self, chain: Chain, output: View, observed_range: Address | None) -> None:
        self.place(chain.result, output)
        if chain.observer and observed_range:
            self.place(chain.observer.outputs[0], View(observed_range, (2,), (1,)))

    def allocate(self, value: Value, order: Sequence[int] | None = None) -> View:
        """Return where a value's readers want it, or else a new buffer in this order."""
        return self._preferences.get(value) or View.dense(value.dtype, value.shape, order)

    def is_image(self, value: Value) -> bool:
        """Whether a value ends in a kernel that takes channels last."""
        return value in self._preferences.images

    def allocate_contiguous(self, value: Value) -> View:
        wanted = self.allocate(value)
        return wanted if wanted.is_contiguous() else View.dense(value.dtype, value.shape)

    def add(self, kernel: Kernel, kind: str, *written: View, **summary: Any) -> None:
        """Add a step. The first view that it writes gives it its shape in reports."""
        name = self.node.name if self.node else ""
        summary = {"arithmetic": name_of(written[0].dtype), "name": name, **summary}
        self._append(Step(kernel, kind, shape=written[0].shape, **summary), written)

    def jump(self, jump: Jump, kind: str = "jump", *complete: View) -> Step:
        """Add a jump. The views that are `complete` when it is reached count as its results."""
        step = Step(jump, kind, name=self.node.name if self.node else "")
        self._append(step, complete)
        return step

    def live_steps(self) -> list[Step]:
        """Return the steps without those that write sizes which only shaped other nodes."""
        read = {b for step in self.steps if step.kind != "sizes" for b in step.buffers}
        read.update(b for step in self.steps if step.kind == "sizes" for b in step.buffers[:-1])
        return [step for step in self.steps if step.kind != "sizes" or step.buffers[-1] in read]

    def _append(self, step: Step, written: Sequence[View]) -> None:
        self.steps.append(step)
        self._last_writers |= {view.buffer: step for view in written}

    def copy(self, source: View, destination: View) -> None:
        if source.broadcast_to(source.shape) != destination.broadcast_to(destination.shape):
            self._copy(self, source, destination)

    def dense_copy(self, source: View, order: Sequence[int] | None = None) -> View:
        """Return a copy in this order. Readers that need the same copy share it."""
        key = (source, tuple(range(len(source.shape)) if order is None else order))
        if key not in self._copies:
            self._copies[key] = View.dense(source.dtype, source.shape, order)
            self.copy(source, self._copies[key])
        return self._copies[key]

    def with_unit_stride(self, source: View, axis: int = -1) -> View:
        """Return the view, or a copy of it, in which this axis is contiguous."""
        axis %= len(source.shape)
        if source.is_unit(axis):
            return source
        return self.dense_copy(source, [*(a for a in range(len(source.shape)) if a != axis), axis])

    def call(
        self, node: Node, inputs: Sequence[View], outputs: Sequence[View], reason: str
    ) -> None:
        arithmetic = name_of((inputs or outputs)[0].dtype)
        call = HostCall(node, inputs, outputs)
        self._append(Step(call, "numpy", arithmetic, node.name, reason, outputs[0].shape), outputs)

    def run_in_numpy(self, node: Node, reason: str) -> None:
        inputs, outputs = (
            list(map(self.view, node.operands)),
            list(map(self.allocate, node.outputs)),
        )
        self.call(node, inputs, outputs, reason)
        for value, view in zip(node.outputs, outputs, strict=True):
            self.place(value, view)


def _preferences(graph: Graph, outputs: Mapping[Value, View]) -> LayoutPreferences:
    members = without_fusions(graph.nodes())
    return LayoutPreferences(members, Uses(graph, members), outputs)
