"""`InferenceSession`: a `Session` with the interface of ONNX Runtime's class of that name."""

from __future__ import annotations

import os
import time
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from octavo.compat import exceptions
from octavo.compat.absent import absent_function
from octavo.compat.binding import IOBinding
from octavo.compat.options import (
    DATA_FOLDER_ENTRY,
    PROVIDER,
    GraphOptimizationLevel,
    Providers,
    RunOptions,
    SessionOptions,
    thread_count,
    warn_of_other_providers,
)
from octavo.compat.ports import ModelMetadata, NodeArg, described, described_output
from octavo.compat.switch import MODELS_VARIABLE, RECORD_VARIABLE, is_switched
from octavo.compat.values import OrtValue, unwrapped
from octavo.dtypes.elements import Array
from octavo.errors import InvalidTypeError, InvalidValueError, OctavoError
from octavo.graph.model import Port
from octavo.runtime.cancelling import cancelled_by, check_not_cancelled
from octavo.session.feeds import checked_inputs, given_ports
from octavo.session.inference import Session
from octavo.session.sources import model_files

if TYPE_CHECKING:
    from octavo.compat.tracing import Trace
    from octavo.formats.onnx_reader import Source
    from octavo.session.sampling import Sampler

Names = Sequence[str] | None
Feeds = Mapping[str, Any]

# These tune ONNX Runtime's optimizers and its choice of provider, and change no result.
_IGNORED_KEYWORDS = frozenset({"disabled_optimizers", "enable_fallback", "read_config_from_model"})
_no_providers = absent_function("interface to execution providers", "it runs on the CPU")


class InferenceSession(Session):
    """A model that is ready to run, with the interface of ONNX Runtime's class of this name.

    `model` is the path or the bytes of an ONNX or `.octavo` file, or an `onnx.ModelProto`.
    `threads` takes precedence over the count in `sess_options`. With `fuse=False` the graph runs
    node by node on the operators' definitions.
    """

    _model_path: str | None = None
    _model_bytes: bytes | None = None
    _trace: Trace | None = None
    _sampler: Sampler | None = None
    _profiling_start_time_ns = 0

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
        **keywords: Any,
    ) -> None:
        if (source := path_or_bytes if model is None else model) is None:
            raise InvalidTypeError("give a model: a path, bytes or an onnx.ModelProto")
        options = SessionOptions() if sess_options is None else sess_options
        if not isinstance(options, SessionOptions):
            kind = f"{type(options).__module__}.{type(options).__name__}"
            raise InvalidTypeError(f"sess_options must be an octavo.SessionOptions, not {kind}")
        if is_switched():  # The program was written for ONNX Runtime, and cannot be corrected.
            self._model_bytes = source if isinstance(source, bytes) else None
        elif unknown := sorted(keywords.keys() - _IGNORED_KEYWORDS):
            raise InvalidTypeError(f"InferenceSession has no argument {', '.join(unknown)}")
        elif options.graph_optimization_level == GraphOptimizationLevel.ORT_DISABLE_ALL:
            fuse = False
        warn_of_other_providers(providers)
        self._sess_options = options
        self._model_path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        if options.enable_profiling:
            from octavo.compat.tracing import Trace

            self._trace = Trace(options.profile_file_prefix)
            self._profiling_start_time_ns = self._trace.start_ns
        count = thread_count(threads, options)
        try:
            self._open_source(source, options, count, fuse)
        except OctavoError as error:
            exceptions.mark_opening_error(error)
            raise
        if self._trace:
            self._trace.add_opening()
            self._write_trace = weakref.finalize(self, self._trace.write)

    def run(
        self, output_names: Names, input_feed: Feeds, run_options: RunOptions | None = None
    ) -> list[Any]:
        """Return the named outputs, or all of them if `output_names` is None or empty."""
        if run_options is not None or self._trace or self._sampler:
            return self._run_watched(output_names, input_feed, run_options)
        try:
            return self._compute(output_names, input_feed)
        except OctavoError as error:
            self._mark(error, output_names, input_feed)
            raise

    def run_with_ort_values(
        self,
        output_names: Names,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feeds = {name: unwrapped(value) for name, value in input_dict_ort_values.items()}
        return list(map(OrtValue, self._run_watched(output_names, feeds, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Run on the bound inputs. Outputs that are bound to buffers are written into them."""
        if iobinding.session is not self:
            raise InvalidValueError("an IOBinding works only with the session that made it")
        if not (names := list(iobinding.buffers)):
            raise InvalidValueError("no output is bound; call bind_output first")
        buffers = {name: x for name, x in iobinding.buffers.items() if x is not None}
        results = self._run_watched(names, iobinding.feeds, run_options, buffers)
        iobinding.results = dict(zip(names, results, strict=True))

    def run_async(
        self,
        output_names: Names,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Return at once. Another thread runs the model, and then calls `callback` with the
        outputs, `user_data`, and an error's message or else ""."""
        from octavo.compat.background import submit

        self._check_arguments(output_names, input_feed)
        feeds = dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self._run_watched(output_names, feeds, run_options), ""
            except Exception as error:
                outputs, message = [], str(error) or type(error).__name__
            callback(outputs, user_data, message)

        submit(work)

    def get_inputs(self) -> list[NodeArg]:
        return list(map(described, self._inputs))

    def get_outputs(self) -> list[NodeArg]:
        def inferred(position: int) -> Port:
            return self._inferred_outputs()[position]

        ports = enumerate(self._model.outputs)
        return [described_output(port, partial(inferred, position)) for position, port in ports]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return the inputs that have a default value, which a feed may replace."""
        return list(map(described, self._model.overridable.values()))

    def get_modelmeta(self) -> ModelMetadata:
        custom = dict(self._model.metadata)
        return ModelMetadata(**asdict(self._model.provenance), custom_metadata_map=custom)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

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
        warn_of_other_providers(providers)

    def disable_fallback(self) -> None:
        """Do nothing, since there is no other provider to fall back to."""

    def enable_fallback(self) -> None:
        """Do nothing, since there is no other provider to fall back to."""

    def end_profiling(self) -> str:
        """Write the trace and return its file's name, which is "" without `enable_profiling`."""
        trace, self._trace = self._trace, None
        return self._write_trace() or "" if trace else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, *device: Any, **named: Any
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, *device, **named)

    get_input_epdevices = set_ep_dynamic_options = release_captured_graph = _no_providers
    get_input_memory_infos = get_output_memory_infos = _no_providers
    get_tuning_results = set_tuning_results = _no_providers
    run_with_ortvaluevector = absent_function("run_with_ortvaluevector", "use run_with_ort_values")
    get_provider_graph_assignment_info = absent_function("graph assignment", "use steps()")

    # The private attributes of ONNX Runtime's class that programs read.
    _inputs_meta = cached_property(get_inputs)
    _outputs_meta = cached_property(get_outputs)
    _model_meta = cached_property(get_modelmeta)
    _providers = cached_property(get_providers)
    _provider_options = cached_property(get_provider_options)

    def __getstate__(self) -> dict[str, Any]:
        options = replace(self._sess_options, enable_profiling=False, initializers={})
        own = {"_sess_options": options, "_model_path": self._model_path, "_sampler": self._sampler}
        state = super().__getstate__()
        return state | {"attributes": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).update(state["attributes"])

    def _open_source(
        self, source: Source, options: SessionOptions, threads: int | None, fuse: bool
    ) -> None:
        files = model_files(source, options.config_entries.get(DATA_FOLDER_ENTRY))
        open_model = partial(
            Session.__init__, self, threads=threads, fuse=fuse, sizes=options.dimension_overrides
        )
        if options.initializers:
            from octavo.compat.initializers import with_initializers

            source = with_initializers(source, files, options.initializers)
            open_model(source, files=files)
        elif os.environ.get(RECORD_VARIABLE) or os.environ.get(MODELS_VARIABLE):
            from octavo.compat.recorded import quantized_for, sampler_for

            quantized = quantized_for(source, files)
            open_model(quantized or source, files=None if quantized else files)
            self._sampler = sampler_for(source, files)
        else:
            open_model(source, files=files)
        if path := options.optimized_model_filepath:
            from octavo.compat.model_copy import write_copy

            write_copy(source, files, path, options.config_entries)

    def _run_watched(
        self,
        names: Names,
        feeds: Feeds,
        run_options: RunOptions | None,
        buffers: Mapping[str, Array] | None = None,
    ) -> list[Any]:
        try:
            with cancelled_by(None if run_options is None else run_options.flag):
                check_not_cancelled()
                # These come first, since a buffer may also be an input.
                if sampler := self._sampler:
                    self._sample(sampler, feeds)
                trace = self._trace if self._trace and not self._trace.is_full else None
                if trace and self._fuse:
                    steps = self.profile(feeds, runs=1)
                    trace.add_run(steps, sum(step.seconds for step in steps))
                start = time.perf_counter()
                outputs = self._compute(names, feeds, buffers)
                if trace and not self._fuse:
                    trace.add_run([], time.perf_counter() - start)
                return outputs
        except OctavoError as error:
            self._mark(error, names, feeds)
            raise

    def _sample(self, sampler: Sampler, given: Feeds) -> None:
        overridable = self._model.overridable.values()
        inputs = checked_inputs(given, self._inputs, overridable)
        pairs = zip(given_ports(given, self._inputs, overridable), inputs, strict=True)
        feeds = {port.name: data for port, data in pairs if data is not None}
        try:
            if not all(isinstance(data, np.ndarray) for data in feeds.values()):
                raise InvalidTypeError("it takes sequences or maps")
            sampler.offer(feeds)
        except (OctavoError, OSError) as error:
            warnings.warn(
                f"a run of {sampler.recording.name} is not recorded: {error}", stacklevel=4
            )

    def _check_arguments(self, names: Names, feeds: Feeds) -> None:
        try:
            self._select(() if names is None else names)
            checked_inputs(feeds, self._inputs, self._model.overridable.values())
        except OctavoError as error:
            exceptions.mark_argument_error(error)
            raise

    def _mark(self, error: OctavoError, names: Names, feeds: Feeds) -> None:
        """Make a run's error the one that ONNX Runtime would raise, as well."""
        try:
            self._check_arguments(names, feeds)
        except OctavoError:
            exceptions.mark_argument_error(error)
        else:
            exceptions.mark_running_error(error)
