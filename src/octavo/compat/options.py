"""Options and providers, named as in ONNX Runtime so that its programs run unchanged."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from octavo.compat.absent import absent_function
from octavo.dtypes.elements import Array
from octavo.dtypes.quantization import checked_integer
from octavo.errors import InvalidValueError

PROVIDER = "CPUExecutionProvider"
# The configuration entry that says where a model in memory has its external data.
DATA_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"

Providers = Sequence[str | tuple[str, dict[Any, Any]]]


class GraphOptimizationLevel(IntEnum):
    """`ORT_DISABLE_ALL` runs the graph unfused, but for a program that has been switched. Every
    other level applies every optimization."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class SessionOptions:
    """The first group of fields takes effect. The others tune parts of ONNX Runtime that octavo
    does not have, and change no result."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    dimension_overrides: dict[str, int] = field(default_factory=dict)
    initializers: dict[str, Array] = field(default_factory=dict)
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""

    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    config_entries: dict[str, str] = field(default_factory=dict)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fix every input dimension that has this name."""
        self.dimension_overrides[name] = checked_integer(
            size, f'the size of dimension "{name}"', min_value=0
        )

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Do nothing. The model takes that size anyway, and fixing it would gain no speed."""

    def add_initializer(self, name: str, value: Any) -> None:
        """Use an `OrtValue` in place of the model's initializer of this name."""
        self.initializers[name] = np.asarray(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        if len(names) != len(values):
            raise InvalidValueError(f"there are {len(names)} names for {len(values)} initializers")
        self.initializers.update(zip(names, map(np.asarray, values), strict=True))

    def add_provider(self, provider_name: str, provider_options: Any = None) -> None:
        warn_of_other_providers([provider_name])

    def has_providers(self) -> bool:
        return False

    def set_provider_selection_policy(self, policy: Any) -> None:
        """Do nothing, since there is one provider."""

    add_external_initializers_from_files_in_memory = absent_function(
        "external data in memory", "use add_external_initializers"
    )
    add_provider_for_devices = set_provider_selection_policy_delegate = absent_function(
        "choice of devices", "it runs on the CPU"
    )
    set_ep_context_data_read_func = clear_ep_context_data_read_func = absent_function(
        "compiled contexts", "use octavo.pack to prepare a model ahead of time"
    )
    register_custom_ops_library = absent_function(
        "custom operator libraries", "they are native code for ONNX Runtime itself"
    )
    set_load_cancellation_flag = absent_function("load cancellation", "use Ctrl-C")

    def add_session_config_entry(self, key: str, value: str) -> None:
        self.config_entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self.config_entries, key)


class RunOptions:
    """Setting `terminate`, from any thread, stops the runs that have these options. The other
    fields change nothing."""

    __slots__ = (
        *("config_entries", "flag", "log_severity_level", "log_verbosity_level", "logid"),
        "only_execute_path_to_fetches",
    )

    def __init__(
        self,
        terminate: bool = False,
        only_execute_path_to_fetches: bool = False,
        log_severity_level: int = -1,
        log_verbosity_level: int = 0,
        logid: str = "",
    ) -> None:
        self.flag = np.array([bool(terminate)], np.int64)  # Native code watches it.
        self.only_execute_path_to_fetches = only_execute_path_to_fetches
        self.log_severity_level, self.log_verbosity_level = log_severity_level, log_verbosity_level
        self.logid = logid
        self.config_entries: dict[str, str] = {}

    @property
    def terminate(self) -> bool:
        return bool(self.flag[0])

    @terminate.setter
    def terminate(self, wanted: bool) -> None:
        self.flag[0] = bool(wanted)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self.config_entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self.config_entries, key)

    add_active_adapter = absent_function("LoRA adapters", "merge them into the model's weights")


def thread_count(threads: int | None, options: SessionOptions) -> int | None:
    """Return the number of threads asked for, or None for the default."""
    if threads is not None:
        return checked_integer(threads, "threads", min_value=1)
    return max(0, checked_integer(options.intra_op_num_threads, "intra_op_num_threads")) or None


def warn_of_other_providers(providers: Providers | None) -> None:
    for provider in [providers] if isinstance(providers, str) else providers or ():
        if (name := provider if isinstance(provider, str) else provider[0]) != PROVIDER:
            warnings.warn(f"{name} is not available; using {PROVIDER}", stacklevel=3)


class _MissingEntryError(InvalidValueError, RuntimeError):
    """Programs probe for an entry by catching ONNX Runtime's RuntimeError."""


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise _MissingEntryError(f'there is no configuration entry "{key}"')
    return entries[key]
