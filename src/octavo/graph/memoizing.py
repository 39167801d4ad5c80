"""Remember a pure function's recent results. A model's layers repeat the same questions."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def memoized(function: F) -> F:
    """Unlike a bare `lru_cache`, this keeps the function's signature for type checking."""
    return cast("F", lru_cache(maxsize=4096, typed=True)(function))


def memoized_by_identity(function: F) -> F:
    """For arguments that never change but are too long to hash each time, such as a vocabulary."""
    remembered = lru_cache(maxsize=16)(lambda same: function(*same.arguments))
    return cast("F", lambda *arguments: remembered(_Same(arguments)))


class _Same:
    """Equal if the arguments are the same objects. It keeps them alive, and so their ids apart."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.arguments, self._ids = arguments, tuple(map(id, arguments))

    def __hash__(self) -> int:
        return hash(self._ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._ids == other._ids
