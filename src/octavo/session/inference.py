"""`InferenceSession`: open a model once and run it many times."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from octavo.errors import ClosedError, InvalidTypeError, InvalidValueError
from octavo.formats.mapping import unchanged
from octavo.formats.octavo_file import Identity
from octavo.graph.model import Port, Provenance
from octavo.graph.nodes import Graph, Node, Value
from octavo.jit.cache import lock
from octavo.jit.targets import named
from octavo.ops.core.interpreter import fresh
from octavo.session.engines import Engine, open_engine
from octavo.session.feeds import checked_inputs, input_types
from octavo.session.options import (
    PROVIDER,
    GraphOptimizationLevel,
    Providers,
    RunOptions,
    SessionOptions,
    thread_count,
    warn_of_unmet,
)
from octavo.session.sources import load, refuse_closed, release

if TYPE_CHECKING:
    from octavo.engine.diagnostics.checking import Agreement
    from octavo.engine.diagnostics.reports import StepReport
    from octavo.engine.program import Program
    from octavo.formats.onnx_reader import Source
    from octavo.session.synthetic_inputs import Dims

NodeArg = Port


@dataclass(frozen=True, kw_only=True)
class ModelMetadata(Provenance):
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A model that is ready to run, with the interface of ONNX Runtime's class of this name.

    `model` is the path or the bytes of an ONNX or `.octavo` file, or an `onnx.ModelProto`.
    `threads` takes precedence over the count in `sess_options`. With `fuse=False` the graph runs
    node by node on the operators' definitions. `files` are those that the model was read from.
    """

    def __init__(
        self,
        model: Source | None = None,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        threads: int | None = None,
        fuse: bool = True,
        path_or_bytes: Source | None = None,
    ) -> None:
        if (source := path_or_bytes if model is None else model) is None:
            raise InvalidTypeError("give a model: a path, bytes or an onnx.ModelProto")
        options = SessionOptions() if sess_options is None else sess_options
        if not isinstance(options, SessionOptions):
            kind = f"{type(options).__module__}.{type(options).__name__}"
            raise InvalidTypeError(f"sess_options must be an octavo.SessionOptions, not {kind}")
        warn_of_unmet(options, providers)
        self._options = options
        self._threads = thread_count(threads, options)
        self._fuse = (
            fuse and options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
        )
        self._loaded = load(source)
        self._model, self._mapped = self._loaded.model, self._loaded.identity.mapped
        self.files: tuple[Path, ...] = self._loaded.files
        self._release = weakref.finalize(self, release, self._loaded.identity.values)
        self._release.atexit = False
        self._inputs = [_resized(port, options.dimension_overrides) for port in self._model.inputs]
        self._input_names = [port.name for port in self._inputs]
        self._positions = {port.name: i for i, port in enumerate(self._model.outputs)}
        self._output_names = [port.name for port in self._model.outputs]
        self._overriding: dict[tuple[Value, ...], Engine] = {}
        with unchanged(self._mapped):
            self._engine: Engine | None = self._open(self._model.graph, self._inputs)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Return the named outputs, or all of them if `output_names` is None or empty."""
        mapped, engine = self._mapped, self._engine or refuse_closed()
        if run_options is not None and run_options.terminate:
            raise ClosedError("the run was cancelled: RunOptions.terminate is set")
        selected = None
        if output_names is not None and (
            type(output_names) is not list or output_names != self._output_names
        ):
            selected = self._select(output_names)
        outputs = None
        stamp = mapped and mapped.begin()  # This is `unchanged`, without a microsecond of its own.
        try:
            if type(input_feed) is dict and len(input_feed) == len(self._input_names):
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

    def get_inputs(self) -> list[NodeArg]:
        return [_described(port) for port in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_described(port) for port in self._model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return the inputs that have a default value, which a feed may replace."""
        return [_described(port) for port in self._model.overridable.values()]

    def get_modelmeta(self) -> ModelMetadata:
        custom = dict(self._model.metadata)
        return ModelMetadata(**asdict(self._model.provenance), custom_metadata_map=custom)

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        """Warn about any provider but the CPU's, which stays in use."""
        warn_of_unmet(SessionOptions(), providers)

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

    def __reduce__(self) -> tuple[Any, ...]:
        if self._engine is None:
            raise ClosedError("the session is closed, so it cannot be pickled")
        # Any warning about these options has been given once.
        options = replace(self._options, enable_profiling=False, optimized_model_filepath="")
        reopen = partial(type(self), threads=self._threads, fuse=self._fuse)
        return reopen, (self._loaded.portable(), options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _open(self, graph: Graph, ports: Sequence[Port]) -> Engine:
        return open_engine(
            graph, self._loaded.identity, input_types(ports), self._threads, self._fuse
        )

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
        replaced = {value: port for value, port in overridable.items() if port.name in given}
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


def _described(port: Port) -> NodeArg:
    """Return a copy that the caller may change. ONNX Runtime gives [] for an unknown rank."""
    return replace(port, shape=list(port.shape or ()))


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
