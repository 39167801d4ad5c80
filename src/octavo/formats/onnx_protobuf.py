"""ONNX's protobuf classes, without the rest of its package.

`import onnx` loads its C++ library and ml_dtypes, which takes most of a second. The generated
module needs only protobuf, which keeps one class for each message however often it is run. So these
are the very classes that `onnx` has, whether a program imports it before or after.
"""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = [
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "OperatorSetIdProto",
    "SparseTensorProto",
    "TensorProto",
    "TypeProto",
    "ValueInfoProto",
]

_GENERATED = "onnx.onnx_ml_pb2"


def _generated_module() -> ModuleType:
    """It stays out of `sys.modules`, so that a later `import onnx` goes as it always does."""
    package = None if "onnx" in sys.modules else find_spec("onnx")
    spec = package and PathFinder.find_spec(_GENERATED, package.submodule_search_locations)
    if not spec or not spec.loader:
        return import_module(_GENERATED)
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        OperatorSetIdProto,
        SparseTensorProto,
        TensorProto,
        TypeProto,
        ValueInfoProto,
    )
else:
    _module = _generated_module()
    globals().update({name: getattr(_module, name) for name in __all__})
