"""Make `import onnxruntime` give octavo. Every child process runs this, so it imports little."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence
    from types import ModuleType
    from typing import Any

# The release of ONNX Runtime whose interface octavo follows.
VERSION = "1.32.0"
# These name the folders of `octavo exec --record` and `--models`.
RECORD_VARIABLE, MODELS_VARIABLE = "OCTAVO_RECORD_DIR", "OCTAVO_MODELS_DIR"

_NAME = "onnxruntime"
_HERE = os.path.dirname(os.path.abspath(__file__))
_API, _EXCEPTIONS = "octavo.compat.api", "octavo.compat.exceptions"
# Each of ONNX Runtime's modules that octavo stands in for, and the modules that give its names.
_MODULES = {
    "onnxruntime": [_API],
    "onnxruntime.backend": ["octavo.backend"],
    "onnxruntime.capi": [],
    "onnxruntime.capi._pybind_state": [_API, _EXCEPTIONS],
    "onnxruntime.capi.build_and_package_info": [_API],
    "onnxruntime.capi.onnxruntime_inference_collection": [_API],
    "onnxruntime.capi.onnxruntime_pybind11_state": [_API, _EXCEPTIONS],
    "onnxruntime.transformers.io_binding_helper": ["octavo.compat.torch_binding"],
}
_TOOLS = ("onnxruntime.quantization", "onnxruntime.tools", "onnxruntime.transformers")
_PACKAGES = ("onnxruntime", "onnxruntime.capi", "onnxruntime.transformers")


def replace_onnxruntime() -> None:
    """From here on `import onnxruntime` gives octavo: in libraries too, in this process and in the
    Python processes that it starts, whether or not ONNX Runtime is installed."""
    if not is_switched() and _NAME in sys.modules:
        import warnings

        warnings.warn(
            "onnxruntime is imported already, and modules that hold it go on using it; "
            "call replace_onnxruntime() before importing them",
            stacklevel=2,
        )
    install_finder()
    os.environ.update(switching_variables(os.environ))


def switching_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return what to add to an environment so that Python starts switched."""
    startup = os.path.join(_HERE, "startup")
    paths = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    paths = [startup, *(path for path in paths if path != startup)]
    return {"PYTHONPATH": os.pathsep.join(paths), "OCTAVO_SWITCHED_PREFIX": sys.prefix}


def is_switched() -> bool:
    return _FINDER in sys.meta_path


def install_finder() -> None:
    if not is_switched():
        for name in [name for name in sys.modules if name.partition(".")[0] == _NAME]:
            del sys.modules[name]
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    """Finds and loads the modules of `onnxruntime`, and its package's metadata.

    If ONNX Runtime is installed, its tools that are written in Python, such as `quantization`, are
    found as usual. They then work on octavo's sessions.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != _NAME:
            return None
        installed = PathFinder.find_spec(name, path)
        if name not in _MODULES and (installed or not name.startswith(_TOOLS)):
            return installed
        loader: Any = self
        spec = ModuleSpec(name, loader, origin=os.path.join(_HERE, "api.py"))
        spec.has_location = True
        if name == _NAME and installed and installed.submodule_search_locations:
            spec.submodule_search_locations = list(installed.submodule_search_locations)
        elif name in _PACKAGES:
            spec.submodule_search_locations = [os.path.join(_HERE, "absent")]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ not in (*_MODULES, *_PACKAGES):
            raise ModuleNotFoundError(
                f"octavo stands in for onnxruntime, but does not provide {module.__name__}; "
                "install ONNX Runtime too, whose Python tools then work with octavo",
                name=module.__name__,
            )
        for source in map(import_module, _MODULES.get(module.__name__, ())):
            public = [name for name in vars(source) if not name.startswith("_")]
            names = getattr(source, "__all__", public)
            vars(module).update({name: getattr(source, name) for name in names})
        if module.__name__ == _NAME:  # As in ONNX Runtime, these are there without asking.
            for name in _MODULES:
                if name.startswith("onnxruntime.capi."):
                    import_module(name)

    def invalidate_caches(self) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        if (getattr(context, "name", None) or _NAME).lower() == _NAME:
            from octavo.compat.distribution import Distribution

            yield Distribution()


_FINDER: Any = _Finder()
