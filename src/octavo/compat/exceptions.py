"""ONNX Runtime's exception classes, which a session's errors are as well as octavo's own."""

from functools import cache
from typing import Any

from octavo.errors import (
    ClosedError,
    InvalidModelError,
    MissingFileError,
    OctavoError,
    UnsupportedError,
)

__all__ = [
    *("DeviceReset", "EPFail", "EngineError", "Fail", "InvalidArgument", "InvalidGraph"),
    *("InvalidProtobuf", "ModelLoadCanceled", "ModelLoaded", "ModelRequiresCompilation"),
    *("NoModel", "NoSuchFile", "NotFound", "NotImplemented", "RuntimeException"),
]
_CLASSES = {name: type(name, (Exception,), {"__module__": __name__}) for name in __all__}
globals().update(_CLASSES)

# ONNX Runtime chooses by the part of it that notices a fault, so an error is each that it might be.
_IN_OPENING = {
    MissingFileError: ("NoSuchFile",),
    InvalidModelError: ("InvalidProtobuf", "InvalidGraph", "InvalidArgument", "Fail"),
    UnsupportedError: ("NotImplemented", "InvalidGraph", "Fail"),
    OctavoError: ("InvalidGraph", "Fail"),
}
_IN_RUNNING = {
    ClosedError: ("Fail",),
    UnsupportedError: ("NotImplemented", "Fail"),
    OctavoError: ("InvalidArgument", "RuntimeException", "Fail"),
}


def mark_opening_error(error: OctavoError) -> None:
    _mark(error, next(names for kind, names in _IN_OPENING.items() if isinstance(error, kind)))


def mark_running_error(error: OctavoError) -> None:
    _mark(error, next(names for kind, names in _IN_RUNNING.items() if isinstance(error, kind)))


def mark_argument_error(error: OctavoError) -> None:
    _mark(error, ("InvalidArgument",))


def _mark(error: OctavoError, names: tuple[str, ...]) -> None:
    """Change an error's class, which keeps its traceback and its cause."""
    if not isinstance(error, tuple(_CLASSES.values())):
        kind: type = type(error)
        error.__class__ = _both(kind, names)


@cache
def _both(kind: type, names: tuple[str, ...]) -> type[OctavoError]:
    def reduce(error: OctavoError) -> tuple[Any, ...]:
        return _unpickled, (kind, names, error.args), vars(error)

    bases = (kind, *(_CLASSES[name] for name in names))
    return type(kind.__name__, bases, {"__module__": kind.__module__, "__reduce__": reduce})


def _unpickled(kind: type, names: tuple[str, ...], args: Any) -> OctavoError:
    return _both(kind, names)(*args)
