"""Let another thread stop a run, between any two of its steps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn

from octavo.dtypes.elements import Array
from octavo.errors import ClosedError

# The flag of the run that this thread is in, which all of that run's stages and bodies watch.
current_flag: ContextVar[Array | None] = ContextVar("cancel", default=None)


@contextmanager
def cancelled_by(flag: Array | None) -> Iterator[None]:
    """Stop what runs in this block with `ClosedError`, once the one int64 in `flag` is not zero."""
    token = current_flag.set(flag)
    try:
        yield
    finally:
        current_flag.reset(token)


def check_not_cancelled() -> None:
    if (flag := current_flag.get()) is not None and flag[0]:
        refuse_cancelled()


def refuse_cancelled() -> NoReturn:
    raise ClosedError("the run was cancelled: RunOptions.terminate is set")
