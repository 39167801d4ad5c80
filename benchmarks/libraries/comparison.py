"""Run each library's job with `python` and with `octavo exec`, and compare answers and times.

"speed" is ONNX Runtime's time inside sessions over octavo's, each the best of several passes
after a first one, with the threads that the library asks for.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.libraries.jobs import JOBS

# The most relative RMS error in an answer of numbers. Any other answer must be equal.
_TOLERANCE = 1e-3
# Kokoro takes angles where they wrap, so rounding changes its samples: by 40% between two of ONNX
# Runtime's own optimization levels.
_TOLERANCES = {"kokoro-onnx": 0.1}


class Result(NamedTuple):
    runtime: str
    answer: Any
    seconds: float


def run_job(name: str, folder: Path, passes: int, exec_options: list[Any] | None = None) -> Result:
    """Run on ONNX Runtime, or on octavo if there is a list of options for `octavo exec`."""
    folder.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    switch = [] if exec_options is None else ["-m", "octavo", "exec", *exec_options]
    start = [sys.executable, *switch, "-m", "benchmarks.libraries.jobs"]
    with tempfile.TemporaryDirectory() as scratch:
        command = [*start, name, folder.absolute(), str(passes), result := Path(scratch, "result")]
        done = subprocess.run(
            command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"{name} failed:\n{done.stderr[-3000:]}")
        return Result(*pickle.loads(result.read_bytes()))


def disagreement(name: str, ours: Any, theirs: Any) -> str:
    """Say how two answers differ, if they do."""
    if not isinstance(theirs, np.ndarray):
        return "" if ours == theirs else f"{ours} is not {theirs}"
    if ours.shape != theirs.shape:
        return f"shape {ours.shape} is not {theirs.shape}"
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    return "" if error <= _TOLERANCES.get(name, _TOLERANCE) else f"relative error {error:.2g}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps exported models and generated inputs")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(JOBS))
    parser.add_argument("--passes", type=int, default=5)
    args = parser.parse_args()
    failures = 0
    for name in args.names or JOBS:
        theirs, ours = (run_job(name, args.folder, args.passes, options) for options in (None, []))
        failures += bool(problem := disagreement(name, ours.answer, theirs.answer))
        times = f"{1e3 * theirs.seconds:8.1f} /{1e3 * ours.seconds:8.1f} ms"
        print(f"{name:24}{times}  speed {theirs.seconds / ours.seconds:.2f}  {problem}", flush=True)
    return int(bool(failures))
