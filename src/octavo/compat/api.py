"""The names of the module `onnxruntime`."""

from enum import IntEnum
from typing import Any

from octavo.compat.absent import absent_class, absent_function
from octavo.compat.binding import IOBinding
from octavo.compat.inference import InferenceSession
from octavo.compat.options import (
    PROVIDER,
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from octavo.compat.ports import ModelMetadata, NodeArg
from octavo.compat.switch import VERSION
from octavo.compat.values import OrtDevice, OrtValue, copy_tensors

__version__ = version = VERSION
package_name, cuda_version = "onnxruntime", ""
Session, SessionIOBinding = InferenceSession, IOBinding
get_default_session_options = SessionOptions


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = CPU = -1
    DEFAULT = 0


class _Tuning:
    """Settings for an allocator, which octavo does not have."""

    def __init__(self, *settings: Any, **named: Any) -> None:
        self.settings = settings, named


OrtArenaCfg = OrtMemoryInfo = _Tuning


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_all_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def get_ep_devices() -> list[Any]:
    return []


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"octavo, with the interface of ONNX Runtime {VERSION}"


def print_debug_info() -> None:
    print(get_build_info())


def has_collective_ops() -> bool:
    return False


def set_seed(seed: int) -> None:
    """Make the draws of random nodes that have no seed of their own repeatable."""
    from octavo.ops.onnx.math import randomness

    randomness.set_seed(seed)


def set_default_logger_severity(severity: int) -> None:
    """Do nothing, since octavo writes no log."""


def disable_telemetry_events() -> None:
    """Do nothing, since octavo sends no telemetry."""


def _tune(*arguments: Any, **keywords: Any) -> None:
    """Do nothing, since octavo has no log, telemetry, arenas, global pools or GPU libraries."""


_TUNING = (
    *("create_and_register_allocator", "create_and_register_allocator_v2", "preload_dlls"),
    *("enable_telemetry_events", "set_global_thread_pool_sizes"),
    *("set_default_logger_callback", "set_default_logger_verbosity"),
)
_OTHER_PROVIDERS = "it has no execution providers but the CPU's"
_ABSENT_CLASSES = {
    "sparse tensors are not supported as feeds; give a dense array": "SparseTensor OrtSparseFormat",
    "merge the adapter into the model's weights": "AdapterFormat LoraAdapter",
    "use octavo.pack to prepare a model ahead of time": """
        ModelCompiler ModelPackage ModelPackageComponentContext ModelPackageContext
        ModelPackageOptions ModelPackageWriteMode OrtCompileApiFlags OrtExternalInitializerInfo""",
    _OTHER_PROVIDERS: """
        OrtDeviceMemoryType OrtDeviceVendorId OrtEpAssignedNode OrtEpAssignedSubgraph
        OrtEpContextData OrtEpContextDataBuffer OrtEpDevice OrtExecutionProviderDevicePolicy
        OrtHardwareDevice OrtHardwareDeviceType OrtMemoryInfoDeviceType OrtSyncStream""",
}
_ABSENT_FUNCTIONS = {
    _OTHER_PROVIDERS: "register_execution_provider_library unregister_execution_provider_library",
    "use octavo.quantize_model": """
        quantize_matmul_2bits quantize_matmul_4bits quantize_matmul_8bits quantize_matmul_bnb4
        quantize_qdq_matmul_2bits quantize_qdq_matmul_4bits""",
}
_GENERATED = dict.fromkeys(_TUNING, _tune) | {
    name: make(name, reason)
    for make, table in ((absent_class, _ABSENT_CLASSES), (absent_function, _ABSENT_FUNCTIONS))
    for reason, names in table.items()
    for name in names.split()
}
globals().update(_GENERATED)

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "Session",
    "SessionIOBinding",
    "SessionOptions",
    "__version__",
    "copy_tensors",
    "cuda_version",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_default_session_options",
    "get_device",
    "get_ep_devices",
    "get_version_string",
    "has_collective_ops",
    "package_name",
    "print_debug_info",
    "set_default_logger_severity",
    "set_seed",
    "version",
]
__all__ += _GENERATED
