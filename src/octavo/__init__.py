"""Integer and quantized tensors, and a fast CPU runtime for quantized ONNX models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from octavo.errors import OctavoError as OctavoError

if TYPE_CHECKING:
    from octavo.compat.binding import IOBinding as IOBinding
    from octavo.compat.inference import InferenceSession as InferenceSession
    from octavo.compat.options import ExecutionMode as ExecutionMode
    from octavo.compat.options import ExecutionOrder as ExecutionOrder
    from octavo.compat.options import GraphOptimizationLevel as GraphOptimizationLevel
    from octavo.compat.options import RunOptions as RunOptions
    from octavo.compat.options import SessionOptions as SessionOptions
    from octavo.compat.ports import ModelMetadata as ModelMetadata
    from octavo.compat.ports import NodeArg as NodeArg
    from octavo.compat.switch import replace_onnxruntime as replace_onnxruntime
    from octavo.compat.values import OrtDevice as OrtDevice
    from octavo.compat.values import OrtValue as OrtValue
    from octavo.converter.convert import convert_torch as convert_torch
    from octavo.export.library import export_library as export_library
    from octavo.generation.generator import TextGenerator as TextGenerator
    from octavo.quantizer.quantize import quantize_model as quantize_model
    from octavo.quantizer.report.comparison import compare_models as compare_models
    from octavo.session.packing import pack as pack
    from octavo.tensors import *  # noqa: F403
    from octavo.tensors.interop.saving import load as load
    from octavo.tensors.interop.saving import save as save

__version__ = "0.1.0"

_TENSOR_NAMES = """
    DType QScheme Tensor abs adaptive_avg_pool2d adaptive_max_pool2d add all any arange argmax
    argmin argsort as_tensor avg_pool2d batch_norm bfloat16 bincount bitwise_and bitwise_count
    bitwise_not bitwise_or bitwise_xor bool broadcast_to call_operator cat ceil channel_shuffle
    clamp clip concat concatenate contiguous conv2d conv_transpose2d copy cos count_nonzero
    cumprod cumsum depth_to_space dequantize diagonal div divide embedding_bag empty empty_like
    equal erf exp expand_dims eye flatten flip float16 float32 float64 float8_e4m3fn
    float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu floor floor_divide fmod from_dlpack
    from_int_repr from_torch full full_like gather gcd gelu get_num_threads greater greater_equal
    hardswish int16 int32 int4 int64 int8 int_repr interpolate is_quantized isfinite isinf isnan
    layer_norm lcm leaky_relu left_shift less less_equal linear log log_softmax logical_and
    logical_not logical_or logical_xor matmul max max_pool2d maximum mean min minimum moveaxis mul
    multiply neg negative nonzero not_equal ones ones_like pad per_block_affine per_channel_affine
    per_channel_affine_float_qparams per_tensor_affine permute pow power prod promote_types
    q_per_channel_axis q_per_channel_scales q_per_channel_zero_points q_scale q_zero_point qint16
    qint32 qint4 qint8 quantize_linear quantize_per_block quantize_per_channel quantize_per_tensor
    quantize_per_tensor_dynamic quint16 quint4 quint8 relu remainder repeat reshape right_shift
    roll round scatter searchsorted set_num_threads sigmoid sign sin softmax sort
    space_to_depth split sqrt square squeeze stack std sub subtract sum swapaxes take
    take_along_axis tanh tensor tile to_torch topk transpose tril triu trunc uint16 uint32 uint4
    uint64 uint8 unique unsqueeze var where zeros zeros_like
"""

# A module is imported when one of its names is first used, so that `import octavo` is quick.
_EXPORTS = {
    "octavo.tensors": _TENSOR_NAMES.split(),
    "octavo.export.library": ("export_library",),
    "octavo.tensors.interop.saving": ("load", "save"),
    "octavo.generation.generator": ("TextGenerator",),
    "octavo.session.packing": ("pack",),
    "octavo.converter.convert": ("convert_torch",),
    "octavo.quantizer.quantize": ("quantize_model",),
    "octavo.quantizer.report.comparison": ("compare_models",),
    "octavo.compat.switch": ("replace_onnxruntime",),
    "octavo.compat.api": (
        *("InferenceSession", "IOBinding", "ModelMetadata", "NodeArg", "OrtDevice", "OrtValue"),
        *("ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel"),
        *("RunOptions", "SessionOptions"),
        *("get_all_providers", "get_available_providers", "get_device"),
        *("disable_telemetry_events", "preload_dlls", "set_default_logger_severity", "set_seed"),
        "set_default_logger_verbosity",
    ),
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = ["OctavoError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'octavo' has no attribute {name!r}")
    from octavo.garbage import collection_paused

    with collection_paused():
        from octavo.garbage import collection_paused

    with collection_paused():
        globals()[name] = value = getattr(import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
