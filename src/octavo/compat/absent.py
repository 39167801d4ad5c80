"""The parts of ONNX Runtime that octavo lacks. A program may name them, but not use them."""

from collections.abc import Callable
from typing import Any, NoReturn

from octavo.errors import UnsupportedError


def absent_function(name: str, reason: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedError(f"octavo does not provide ONNX Runtime's {name}: {reason}")

    return refuse


def absent_class(name: str, reason: str) -> type:
    """Return a class for annotations and `isinstance`, which refuses any other use."""
    refuse = absent_function(name, reason)

    class Refusing(type):
        __call__ = refuse

        def __getattr__(cls, attribute: str) -> Any:
            if attribute.startswith("_"):
                raise AttributeError(attribute)
            return refuse

    return Refusing(name, (), {})
