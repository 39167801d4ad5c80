"""Exported libraries, called from C, beside InferenceSession. It fails if any bit differs.

A pass's time is the median over alternating turns. "first" is from opening to the first result in
a new process, the lowest of the turns, beside ONNX Runtime's without its imports. Times are in ms.
"""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from statistics import median

import octavo
from benchmarks import replay, startup
from benchmarks.arguments import chosen, parser_for
from benchmarks.engines import Arrays
from benchmarks.workloads import calls

WORKLOADS = ["minilm-dynamic/*", "resnet50-qdq/*", "espcn-qdq/*", "smollm-q4-gqa/*"]
SECONDS = 0.25


def caches(session: octavo.InferenceSession) -> dict[str, int]:
    names = [port.name for port in session.get_outputs()]
    pasts = [name.replace("present", "past_key_values") for name in names]
    return {past: position for position, past in enumerate(pasts) if past != names[position]}


def passes(
    session: octavo.InferenceSession, batch: Sequence[Arrays], fed_back: Mapping[str, int]
) -> Iterator[float]:
    """Like the C program, make one pass that is not timed."""
    end = None
    while end is None or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in replay.runs(session, batch, fed_back):
            pass
        if end:
            yield time.perf_counter() - start
        end = end or time.perf_counter() + SECONDS


def compare(folder: Path, labels: Sequence[str], scratch: Path, threads: int, turns: int) -> None:
    model, options = folder / "model.onnx", octavo.SessionOptions()
    options.intra_op_num_threads = threads
    session = octavo.InferenceSession(model, options)
    exported = octavo.export_library(model, scratch, name="model")
    program, fed_back = replay.build(replay.REPLAY, [exported], "-O2", "-DTIMED"), caches(session)
    for label in labels:
        batch, feeds = calls(folder, label), folder / f"feeds_{label}.npz"
        recording = replay.record(session, batch, scratch / "recording", fed_back)
        command = [program, exported.weights, recording, str(threads), str(SECONDS)]
        reports, in_python = [], []
        for _ in range(turns):
            reports.append(json.loads(subprocess.check_output(command)))
            in_python += passes(session, batch, fed_back)
        ours, theirs = median(t for report in reports for t in report["passes"]), median(in_python)
        print(
            f"{folder.name + '/' + label:28}{exported.library.stat().st_size / 1e3:6.0f}",
            f"{1e3 * theirs:9.2f} /{1e3 * ours:8.2f}{ours / theirs:6.2f}",
            end="",
        )
        if feeds.exists():
            starts = [startup.milliseconds("onnxruntime", model, feeds, threads) for _ in reports]
            peer, first = min(sum(t[1:]) for t in starts), 1e3 * min(r["first"] for r in reports)
            print(f"{peer:10.0f} /{first:7.1f}{first / peer:6.2f}", end="")
        print(flush=True)


def main() -> None:
    parser = parser_for(__doc__, WORKLOADS)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print(f"{'kB':>34}{'session / C':>20}{'ratio':>6}{'first, ORT / C':>19}{'ratio':>6}")
    for folder, group in groupby(chosen(args.models, args.patterns), key=lambda pair: pair[0]):
        with tempfile.TemporaryDirectory() as scratch:
            compare(folder, [label for _, label in group], Path(scratch), args.threads, args.turns)


if __name__ == "__main__":
    main()
