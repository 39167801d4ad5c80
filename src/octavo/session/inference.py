"""`Session`: open a model once and run it many times."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from octavo.dtypes.elements import Array
from octavo.errors import ClosedError, InvalidTypeError, InvalidValueError
from octavo.formats.mapping import unchanged
from octavo.formats.octavo_file import Identity
from octavo.garbage import collection_paused
from octavo.graph.model import Port
from octavo.graph.nodes import Graph, Node, Value
from octavo.jit.cache import lock
from octavo.jit.targets import named
from octavo.ops.core.interpreter import fresh
from octavo.session.engines import Engine, open_engine
from octavo.session.feeds import checked_inputs, input_types
from octavo.session.sources import Reference, loading, refuse_closed, release

if TYPE_CHECKING:
    from octavo.engine.diagnostics.checking import Agreement
    from octavo.engine.diagnostics.reports import StepReport
    from octavo.engine.program import Program
    from octavo.formats.onnx_external import ModelFiles
    from octavo.formats.onnx_reader import Source
    from octavo.session.synthetic_inputs import Dims


class Session:
    """A model that is ready to run.

    `model` is the path or the bytes of an ONNX or `.octavo` file, or an `onnx.ModelProto`, and is
    read through `files` if they are given. With `fuse=False` the graph runs node by node on the
    operators' definitions. `sizes` fixes the input dimensions that have these names.
    """

    @collection_paused()
    def __init__(
        self,
        model: Source | Reference,
        *,
        threads: int | None = None,
        fuse: bool = True,
        sizes: Mapping[str, int] | None = None,
        files: ModelFiles | None = None,
    ) -> None:
        self._threads, self._fuse, self._sizes = threads, fuse, dict(sizes or {})
        with loading(model, files) as self._loaded:
            self._model, self._mapped = self._loaded.model, self._loaded.identity.mapped
            self._release = weakref.finalize(self, release, self._loaded.identity.values)
            self._release.atexit = False
            self._inputs = [_resized(port, self._sizes) for port in self._model.inputs]
            self._engine: Engine | None = self._open(self._model.graph, self._inputs)
        self.files: tuple[Path, ...] = self._loaded.files
        self._input_names = [port.name for port in self._inputs]
        self._positions = {port.name: i for i, port in enumerate(self._model.outputs)}
        self._output_names = [port.name for port in self._model.outputs]
        self._inferred: list[Port] | None = None
        self._overriding: dict[tuple[Value, ...], Engine] = {}

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """Return the named outputs, or all of them if `output_names` is None or empty."""
        return self._compute(output_names, input_feed)

    def _compute(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        buffers: Mapping[str, Array] | None = None,
    ) -> list[Any]:
        """The outputs that have `buffers` are written there."""
        mapped, engine = self._mapped, self._engine or refuse_closed()
        selected = None
        if output_names is not None and (
            type(output_names) is not list or output_names != self._output_names
        ):
            selected = self._select(output_names)
        outputs = None
        stamp = mapped and mapped.begin()  # This is `unchanged`, without a microsecond of its own.
        try:
            if buffers:
                engine, inputs = self._prepare(engine, input_feed)
                given = {self._positions[name]: array for name, array in buffers.items()}
                outputs = engine.run(inputs, [*map(given.get, range(len(self._output_names)))])
            elif type(input_feed) is dict and len(input_feed) == len(self._input_names):
                outputs = engine.run_if_planned([*map(input_feed.get, self._input_names)])
            if outputs is None:
                engine, inputs = self._prepare(engine, input_feed)
                outputs = engine.run(inputs)
        finally:
            if mapped and stamp:
                mapped.end(stamp)
        if not selected:
            return outputs
        return [fresh(outputs[i]) if repeated else outputs[i] for i, repeated in selected]

    def steps(self) -> list[StepReport]:
        """Describe what was fused into each step, as far as the model has been compiled."""
        from octavo.engine.diagnostics.reports import describe

        return describe(self._program())

    def profile(self, input_feed: Mapping[str, Any], runs: int = 10) -> list[StepReport]:
        """Describe each step with its size on these feeds, and its median time over `runs`."""
        from octavo.engine.diagnostics.reports import profile

        with unchanged(self._mapped):
            return profile(*self._program_for(input_feed), runs)

    def check_steps(self, input_feed: Mapping[str, Any]) -> list[Agreement]:
        """Compare each fused step with the nodes that it replaces, on the values of a real run."""
        from octavo.engine.diagnostics.checking import check_steps

        with unchanged(self._mapped):
            return check_steps(*self._program_for(input_feed))

    def invent_feeds(self, dims: Dims | None = None) -> dict[str, Any]:
        """Return plausible inputs. `dims` gives sizes of named dimensions, or shapes of inputs."""
        from octavo.session.synthetic_inputs import invent_feeds

        variants = self._program().variants if self._fuse else []
        return invent_feeds(
            self._inputs, dims or {}, variants[0].executor.plan if variants else None
        )

    def compile_for(self, target: str) -> None:
        """Put in the code cache, for any target, all that this session has had to compile."""
        from octavo.engine.ahead_of_time import compile_for

        with lock, unchanged(self._mapped):
            compile_for(named(target), self._program())

    def close(self) -> None:
        """Release the weights, the file and the working memory. Closing twice does no harm."""
        with lock:
            mapping = self._mapped and weakref.ref(self._mapped.contents.obj)
            self._engine, self._overriding, self._mapped = None, {}, None
            self._loaded = self._loaded._replace(identity=Identity("", ()))
            self._release()
        if mapping and mapping() is not None:
            gc.collect()  # The compiler's graphs have cycles, and views of the weights.

    def __getstate__(self) -> dict[str, Any]:
        if self._engine is None:
            raise ClosedError("the session is closed, so it cannot be pickled")
        settings = {"threads": self._threads, "fuse": self._fuse, "sizes": self._sizes}
        return {"model": self._loaded.portable(), "settings": settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Session.__init__(self, state["model"], **state["settings"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _open(self, graph: Graph, ports: Sequence[Port]) -> Engine:
        return open_engine(
            graph, self._loaded.identity, input_types(ports), self._threads, self._fuse
        )

    def _inferred_outputs(self) -> list[Port]:
        if self._inferred is None and self._engine:
            from octavo.session.output_types import inferred_outputs

            self._inferred = inferred_outputs(self._model, self._inputs, self._loaded.identity)
        return self._inferred or self._model.outputs

    def _select(self, names: Sequence[str]) -> list[tuple[int, bool]]:
        """Return each output's position, and whether it was already asked for."""
        if isinstance(names, str | Mapping) or not hasattr(names, "__iter__"):
            raise InvalidTypeError(
                f"output_names must be a list of names or None, not {type(names).__name__}"
            )
        selected, seen = [], set()
        for name in names:
            if not isinstance(name, str) or name not in self._positions:
                listed = ", ".join(f'"{known}"' for known in self._positions)
                raise InvalidValueError(f'there is no output "{name}"; the model gives {listed}')
            selected.append((self._positions[name], name in seen))
            seen.add(name)
        return selected

    def _prepare(self, engine: Engine, given: Mapping[str, Any]) -> tuple[Engine, list[Any]]:
        """Check the feeds, and return them in order with the engine that takes them."""
        overridable = self._model.overridable
        inputs = checked_inputs(given, self._inputs, overridable.values())
        replaced = {
            value: port for value, port in overridable.items() if given.get(port.name) is not None
        }
        if replaced:
            with lock:
                if self._engine is None:
                    refuse_closed()
                if (key := tuple(replaced)) not in self._overriding:
                    graph = _with_inputs(self._model.graph, key)
                    self._overriding[key] = self._open(graph, [*self._inputs, *replaced.values()])
                engine = self._overriding[key]
        return engine, inputs

    def _program(self) -> Program:
        if self._engine is None:
            refuse_closed()
        if not self._fuse:
            raise InvalidValueError("an unfused session has no steps; open it with fuse=True")
        return cast("Program", self._engine)

    def _program_for(self, given: Mapping[str, Any]) -> tuple[Program, list[Any]]:
        program, inputs = self._prepare(self._program(), given)
        return cast("Program", program), inputs


def _resized(port: Port, sizes: Mapping[Any, int]) -> Port:
    return replace(port, shape=port.shape and [sizes.get(size, size) for size in port.shape])


def _with_inputs(graph: Graph, constants: Sequence[Value]) -> Graph:
    """Return a copy of the graph that takes some of its constants as further inputs."""
    new = {value: Value(value.name) for value in constants}
    for node in graph.nodes():
        new |= {value: Value(value.name) for value in node.outputs}
        inputs = [value and new.get(value, value) for value in node.inputs]
        Node(node.op, inputs, [new[value] for value in node.outputs], node.attributes, node.name)
    outputs = [new.get(value, value) for value in graph.outputs]
    return Graph([*graph.inputs, *(new[value] for value in constants)], outputs)
