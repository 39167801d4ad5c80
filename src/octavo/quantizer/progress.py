"""Tell the caller how far the work has come."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

# Is told what is being done, how many parts of it are done, and how many there are.
Progress = Callable[[str, int, int], Any]


def quiet(task: str, done: int, count: int) -> None:
    """Show no progress."""


def tracked(items: Iterable[T], count: int, task: str, progress: Progress) -> Iterable[T]:
    progress(task, 0, count)
    for done, item in enumerate(items, 1):
        yield item
        progress(task, done, count)
