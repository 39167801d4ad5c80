"""Peak resident memory beside ONNX Runtime, in MB, on Linux.

Each figure is from a new process that opens the model and makes two passes. It leaves out the
libraries' code and what the process held after running a one-node model, but counts weights even
where they are mapped from a file. "compiling" is octavo with an empty code cache. "process" is the
whole peak with nothing left out.
"""

import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.arguments import chosen, parser_for
from benchmarks.engines import Arrays, Engine, octavo, onnxruntime
from benchmarks.workloads import ONE_NODE_FEEDS, calls, one_node_model, one_pass


class Peak(NamedTuple):
    model: float
    process: float


def peak(engine: Engine, model: Path, batch: list[Arrays], threads: int) -> Peak:
    context = multiprocessing.get_context("spawn")
    with one_node_model() as small, ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_measure, engine, small, model, batch, threads).result()


def _measure(engine: Engine, small: Path, model: Path, batch: list[Arrays], threads: int) -> Peak:
    engine(small, threads)(ONE_NODE_FEEDS)
    before = process_status("VmRSS") - _libraries()
    Path("/proc/self/clear_refs").write_text("5")  # Start the high-water mark again.
    run = engine(model, threads)
    for _ in range(2):
        for outputs in one_pass(run, batch):
            del outputs
    highest = process_status("VmHWM")
    return Peak(highest - _libraries() - before, highest)


def process_status(field: str) -> float:
    return _megabytes(field, Path("/proc/self/status").read_text())


def _libraries() -> float:
    mappings = re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text())
    return sum(_megabytes("Rss", m) for m in mappings if re.match(r".*\.so(\.[\d.]+)?\n", m))


def _megabytes(field: str, listing: str) -> float:
    return int(re.search(rf"^{field}:\s*(\d+) kB", listing, re.MULTILINE)[1]) * 1024 / 1e6


def main() -> None:
    args = parser_for(__doc__, ["*"]).parse_args()
    print(f"{'MB':28}{'onnxruntime':>12}{'octavo':>8}{'ratio':>7}{'compiling':>11}{'process':>16}")
    for folder, label in chosen(args.models, args.patterns):
        job = (folder / "model.onnx", calls(folder, label), args.threads)
        with tempfile.TemporaryDirectory() as os.environ["OCTAVO_CACHE_DIR"]:
            peer, cold, ours = (peak(engine, *job) for engine in (onnxruntime, octavo, octavo))
        print(
            f"{folder.name + '/' + label:28}{peer.model:12.0f}{ours.model:8.0f}"
            f"{ours.model / peer.model:7.2f}{cold.model:11.0f}"
            f"{f'{peer.process:.0f} / {ours.process:.0f}':>16}",
            flush=True,
        )


if __name__ == "__main__":
    main()
