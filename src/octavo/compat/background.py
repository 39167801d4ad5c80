"""The threads that `run_async` runs on."""

import os
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from octavo.runtime.limits import default_threads


def submit(work: Callable[[], None]) -> None:
    def reporting() -> None:
        try:
            work()
        except Exception:  # It is the caller's callback that failed, and nobody waits for it.
            traceback.print_exc()

    _pool(os.getpid()).submit(reporting)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so each process has a pool."""
    return ThreadPoolExecutor(max(2, default_threads()), "octavo-async")
