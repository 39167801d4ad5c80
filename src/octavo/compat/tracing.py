"""What `enable_profiling` writes: a trace in Chrome's format, with ONNX Runtime's event names."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from octavo.compat.options import PROVIDER
from octavo.files import replacing

if TYPE_CHECKING:
    from octavo.engine.diagnostics.reports import StepReport

_MAX_EVENTS = 1_000_000  # ONNX Runtime's limit too.


class Trace:
    def __init__(self, prefix: str) -> None:
        self._prefix, self._events = prefix, list[dict[str, Any]]()
        self.start_ns, self._origin = time.time_ns(), time.perf_counter()

    @property
    def is_full(self) -> bool:
        return len(self._events) >= _MAX_EVENTS

    def add_opening(self) -> None:
        self._add(
            "Session", "session_initialization", self._origin, time.perf_counter() - self._origin
        )

    def add_run(self, steps: Sequence[StepReport], seconds: float) -> None:
        """Add a run that has just ended, with its steps back to back."""
        moment = time.perf_counter() - seconds
        self._add("Session", "model_run", moment, seconds)
        for number, step in enumerate(steps):
            self._add(
                *("Node", f"{step.name or step.kind}_kernel_time", moment, step.seconds),
                op_name=step.operator or step.kind,
                provider=PROVIDER,
                node_index=str(number),
                fused_operators=step.operators,
                arithmetic=step.arithmetic,
                shape=step.shape,
            )
            moment += step.seconds

    def write(self) -> str:
        """Return the name of a new file that has the trace."""
        seconds, nanoseconds = divmod(self.start_ns, 10**9)
        started = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(seconds))
        name = f"{self._prefix}_{started}_{nanoseconds:09}.json"
        with replacing(Path(name)) as file:
            file.write(json.dumps(self._events).encode())
        return name

    def _add(self, category: str, name: str, start: float, seconds: float, **details: Any) -> None:
        event = {"cat": category, "name": name, "ph": "X", "args": details}
        times = {"ts": round((start - self._origin) * 1e6), "dur": round(seconds * 1e6)}
        self._events.append(event | times | {"pid": os.getpid(), "tid": threading.get_native_id()})
