"""Generate machine code on other cores while this thread goes on building IR."""

from __future__ import annotations

import os
import threading
from collections import defaultdict, deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from octavo.jit.compile import emit_object, new_machine, parse
from octavo.jit.targets.target import Target

if TYPE_CHECKING:
    from octavo.jit.builder import Module

# One thread builds IR about as fast as three turn it into machine code.
_MAX_THREADS = 3


class Compilation:
    """One module on its way to an object file. Whichever thread claims it does the work."""

    def __init__(self, module: Module) -> None:
        self.target, self.parsed = module.target, parse(module)
        self.claim, self.done = threading.Lock(), threading.Event()
        self.outcome: bytes | BaseException = b""


class BackgroundCompiler:
    """One thread submits modules and asks for their results. Workers end when none is waiting."""

    def __init__(self) -> None:
        self._waiting: deque[Compilation] = deque()
        self._threads: list[threading.Thread] = []
        self._idle_machines: dict[Target, list[Any]] = defaultdict(list)

    def submit(self, module: Module) -> Compilation:
        self._waiting.append(compilation := Compilation(module))
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) < min(_MAX_THREADS, (os.cpu_count() or 1) - 1):
            thread = threading.Thread(target=self._serve, name="octavo compiler")
            with suppress(RuntimeError):  # The system has no more threads, so `result` does it.
                thread.start()
                self._threads.append(thread)
        return compilation

    def result(self, compilation: Compilation) -> bytes:
        """Return the object file, compiling it or others in the meantime."""
        self._compile(compilation)
        while not compilation.done.is_set() and self._take_one():
            pass
        compilation.done.wait()
        if isinstance(compilation.outcome, BaseException):
            raise compilation.outcome
        return compilation.outcome

    def close(self) -> None:
        """Drop what has not begun, and wait for the rest."""
        self._waiting.clear()
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while self._take_one():
            pass

    def _take_one(self) -> bool:
        try:
            compilation = self._waiting.popleft()
        except IndexError:
            return False
        self._compile(compilation)
        return True

    def _compile(self, compilation: Compilation) -> None:
        if not compilation.claim.acquire(blocking=False):
            return
        machines = self._idle_machines[compilation.target]
        try:
            try:
                machine = machines.pop()
            except IndexError:
                machine = new_machine(compilation.target)
            compilation.outcome = emit_object(compilation.parsed, machine)
            machines.append(machine)
        except BaseException as error:
            compilation.outcome = error
            if not isinstance(error, Exception):
                raise
        finally:
            compilation.parsed = None
            compilation.done.set()
