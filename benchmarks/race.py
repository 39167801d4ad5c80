"""Time octavo beside ONNX Runtime and OpenVINO.

Each engine lives in a process of its own. They take turns, the others stopped. "ratio" is the
fastest accurate peer's time over octavo's, and 0 if octavo is not accurate.

"error" is the relative RMS distance of the first output from the float model's, which is
float.onnx or, in a folder without one, the model itself. An engine is accurate if that is at most
1.5 times ONNX Runtime's, and is marked ! otherwise. Octavo's other outputs may be twice as far as
ONNX Runtime's, and it must give the same bits after the turns as before them. Engines are not
compared with each other, since their rounding noise is independent and some saturate on AVX2.
This is a coarse check that catches gross faults; `octavo inspect --check` is the exact one.
"""

import json
import math
import statistics
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.arguments import chosen, parser_for
from benchmarks.engines import ENGINES, onnxruntime
from benchmarks.runner import Runner, take_turns

ERROR_MARGIN = 1.5  # Rounding noise alone moves a deep model's error by up to 1.4 times.
OTHER_OUTPUTS_MARGIN = 2.0
ERROR_FLOOR = 1e-3  # Always allowed: another order of float sums can cause this much.


def distance(got: Any, want: Any) -> float:
    if got.shape != want.shape:
        return math.inf
    got, want = got.astype(np.float64), want.astype(np.float64)
    value = float(np.linalg.norm(got - want) / (np.linalg.norm(want) or 1.0))
    return math.inf if math.isnan(value) else value


def inaccuracy(ours: Sequence[Any], peers: Sequence[Any], reference: Sequence[Any]) -> str:
    """Name the first of octavo's outputs that is much less accurate than the peer's."""
    if len(ours) != len(peers):
        return f"{len(ours)} outputs, not {len(peers)}"
    for i, (got, theirs, want) in enumerate(zip(ours, peers, reference, strict=False)):
        error, peer_error = distance(got, want), distance(theirs, want)
        if error > OTHER_OUTPUTS_MARGIN * peer_error + ERROR_FLOOR:
            return f"output {i} has an error of {error:.3f}, and ONNX Runtime's {peer_error:.3f}"
    return ""


def instability(ours: Runner) -> str:
    again = ours.ask("outputs")
    if ours.failure or not all(map(np.array_equal, again, ours.outputs)):
        return ours.failure or "the same inputs gave different outputs"
    return ""


def race(
    folder: Path, label: str, engines: Sequence[str], threads: int, turns: int
) -> dict[str, Any]:
    reference = folder / ("float.onnx" if (folder / "float.onnx").exists() else "model.onnx")
    with (
        Runner(onnxruntime, reference, label, threads) as original,
        ExitStack() as stack,
    ):
        runners = {
            name: stack.enter_context(Runner(ENGINES[name], folder / "model.onnx", label, threads))
            for name in engines
        }
        ms = take_turns(runners, turns)
        if failure := original.failure or runners["onnxruntime"].failure:
            sys.exit(f"ONNX Runtime, the reference, failed on {folder.name}/{label}: {failure}")
        error = {name: distance(runners[name].outputs[0], original.outputs[0]) for name in ms}
        ours, peer = runners["octavo"], runners["onnxruntime"]
        problem = (
            ours.failure
            or inaccuracy(ours.outputs, peer.outputs, original.outputs)
            or instability(ours)
        )
    allowed = ERROR_MARGIN * error["onnxruntime"] + ERROR_FLOOR
    accurate = [name for name in ms if error[name] <= allowed]
    best_peer = min(ms[name] for name in accurate if name != "octavo")
    ratio = best_peer / ms["octavo"] if "octavo" in accurate and not problem else 0.0
    verdict = {"accurate": accurate, "problem": problem, "ratio": ratio}
    return {"threads": threads, "ms": ms, "error": error, **verdict}


def mean_ratio(ratios: Iterable[float]) -> float:
    """Return the geometric mean, which one failure makes zero."""
    ratios = list(ratios)
    return statistics.geometric_mean(ratios) if all(ratios) else 0.0


def main() -> int:
    parser = parser_for(__doc__, ["*"])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--need", type=float, default=0, help="least geometric mean ratio")
    parser.add_argument("--lowest", type=float, default=0, help="least ratio on any workload")
    parser.add_argument("--json", type=Path, help="a file for benchmarks.publish")
    args = parser.parse_args()
    engines = [name for name in ENGINES if name in {"onnxruntime", "octavo", *args.engines}]

    print(f"{'ms (error)':32}" + "".join(f"{name:>18}" for name in engines) + "   ratio")
    results = {}
    for folder, label in chosen(args.models, args.patterns):
        name = f"{folder.name}/{label}"
        row = results[name] = race(folder, label, engines, args.threads, args.turns)
        cells = [
            f"{row['ms'][e]:.2f} ({row['error'][e]:.3f}){' ' if e in row['accurate'] else '!'}"
            if e in row["ms"]
            else "failed "
            for e in engines
        ]
        line = f"{name:32}" + "".join(f"{cell:>18}" for cell in cells)
        print(f"{line}{row['ratio']:8.2f}  {row['problem']}".rstrip(), flush=True)
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(results, indent=1))
    ratios = [row["ratio"] for row in results.values()]
    mean = mean_ratio(ratios)
    print(f"{len(ratios)} workloads: geometric mean {mean:.2f}x, lowest {min(ratios):.2f}x")
    return int(mean < args.need or min(ratios) < args.lowest)


if __name__ == "__main__":
    sys.exit(main())
