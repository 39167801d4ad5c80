"""Remember a pure function's recent results. A model's layers repeat the same questions."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def memoized(function: F) -> F:
    """Unlike a bare `lru_cache`, this keeps the function's signature for type checking."""
    return cast("F", lru_cache(maxsize=4096, typed=True)(function))
