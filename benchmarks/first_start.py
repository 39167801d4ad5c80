"""The seconds to a first result in a new process with an empty code cache, imports included.

With --beside, another Python that has another version of octavo takes turns with this one. A time
is the lowest of the turns. Python's bytecode is cached, as it is for an installed package.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.arguments import chosen, parser_for

WORKLOADS = ["minilm-dynamic/1x128", "resnet50-qdq/b1", "vit-qdq/b1", "smollm-q4*/decode128"]

CHILD = """
import sys, time
start = time.perf_counter()
import numpy, octavo
model, feeds, threads = sys.argv[1:]
octavo.InferenceSession(model, threads=int(threads)).run(None, dict(numpy.load(feeds)))
print(time.perf_counter() - start)
"""


def seconds(python: str, folder: Path, label: str, threads: int) -> float:
    files = folder / "model.onnx", folder / f"feeds_{label}.npz"
    with tempfile.TemporaryDirectory() as empty:
        environment = {**os.environ, "OCTAVO_CACHE_DIR": empty}
        command = [python, "-c", CHILD, *files, str(threads)]
        return float(subprocess.check_output(command, env=environment, cwd=empty))


def main() -> None:
    parser = parser_for(__doc__, WORKLOADS)
    parser.add_argument("--beside", metavar="PYTHON")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    pythons = [sys.executable, *([args.beside] if args.beside else [])]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    ratios = []
    for folder, label in chosen(args.models.resolve(), args.patterns):
        turns = [
            [seconds(x, folder, label, args.threads) for x in pythons] for _ in range(args.turns)
        ]
        own, *other = map(min, zip(*turns, strict=True))
        ratios += [own / x for x in other]
        beside = "".join(f" beside {x:5.2f}: {own / x:.2f}" for x in other)
        print(f"{folder.name + '/' + label:28}{own:5.2f}{beside}", flush=True)
    if ratios:
        print(f"geometric mean {statistics.geometric_mean(ratios):.3f}, highest {max(ratios):.2f}")


if __name__ == "__main__":
    main()
