"""The time to a first result in a new process with a warm code cache, and the memory that four
processes share. Linux only.

Each time is of importing (NumPy too), opening and one run, where octavo opens a packed file or the
ONNX file. Times are the lowest of several turns, in ms. Python's bytecode is cached, as it
is for an installed package. "weights" is the proportional set size of the mapped file, summed over
four serving processes, as a multiple of the file's size.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import octavo
from benchmarks.arguments import chosen, parser_for

WORKLOADS = [
    "bert-dynamic/1x128",
    "smollm-q4-gqa/decode128",
    "minilm-dynamic/1x128",
    "resnet50-qdq/b1",
]
SERVERS = 4

# It has no imports of its own that would warm either engine's. Reading the feeds is not timed.
CHILD = """
import sys, time
engine, model, feeds, threads = sys.argv[1:]
start = time.perf_counter()
import numpy
module = __import__(engine)
module.InferenceSession
imported = time.perf_counter()
options = module.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = int(threads), 4
session = module.InferenceSession(model, options)
opened = time.perf_counter()
arrays = dict(numpy.load(feeds))
fed = time.perf_counter()
session.run(None, arrays)
print([imported - start, opened - imported, time.perf_counter() - fed], flush=True)
sys.stdin.read()
"""


def serve(engine: str, model: Path, feeds: Path, threads: int) -> subprocess.Popen[bytes]:
    """Start a process that reports its times, and lives until its input is closed."""
    command = [sys.executable, "-c", CHILD, engine, model, feeds, str(threads)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def milliseconds(engine: str, model: Path, feeds: Path, threads: int) -> list[float]:
    report = serve(engine, model, feeds, threads).communicate()[0]
    return [1e3 * seconds for seconds in json.loads(report)]


def shared_megabytes(engine: str, model: Path, feeds: Path) -> tuple[float, float]:
    """Return the proportional set size of the servers together: of the model's file, and of all."""
    with ExitStack() as stack:
        servers = [stack.enter_context(serve(engine, model, feeds, 1)) for _ in range(SERVERS)]
        for server in servers:
            server.stdout.readline()
        listing = "".join(Path(f"/proc/{server.pid}/smaps").read_text() for server in servers)
    sizes = re.findall(r"^[0-9a-f]+-(.*)\n(?:.*\n)*?Pss: +(\d+) kB", listing, re.MULTILINE)
    mapped = sum(int(size) for heading, size in sizes if heading.endswith(model.name))
    return mapped * 1024 / 1e6, sum(int(size) for _, size in sizes) * 1024 / 1e6


def compare(folder: Path, label: str, packed: Path, threads: int, turns: int) -> None:
    model, feeds = folder / "model.onnx", folder / f"feeds_{label}.npz"
    octavo.pack(model, packed)
    jobs = [("onnxruntime", model), ("octavo", packed), ("octavo", model)]
    rounds = [[milliseconds(*job, feeds, threads) for job in jobs] for _ in range(1 + turns)][1:]
    peer, ours, from_onnx = zip(*rounds, strict=True)
    start = [min(map(sum, times)) for times in (peer, ours)]
    opening = [min(map(sum, times)) for times in (peer, from_onnx)]
    (_, theirs), (weights, total) = (shared_megabytes(*job, feeds) for job in jobs[:2])
    print(
        f"{folder.name + '/' + label:26}",
        *(f"{a:6.0f} /{b:5.0f}{b / a:6.2f}" for a, b in (start, opening)),
        f"{weights * 1e6 / packed.stat().st_size:8.2f}{theirs:8.0f} /{total:5.0f}",
        flush=True,
    )


def main() -> None:
    parser = parser_for(__doc__, WORKLOADS)
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()
    print(f"{'onnxruntime / octavo':26}{'packed':>13}{'ratio':>7}{'onnx':>14}{'ratio':>6}", end="")
    print(f"{'weights':>9}{'PSS of four, MB':>17}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ |= {"PYTHONPYCACHEPREFIX": scratch, "ORT_DISABLE_TELEMETRY": "1"}
        for folder, label in chosen(args.models, args.patterns):
            if (folder / f"feeds_{label}.npz").exists():
                compare(folder, label, Path(scratch, "model.octavo"), args.threads, args.turns)


if __name__ == "__main__":
    main()
