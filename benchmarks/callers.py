"""The throughput of concurrent callers on one session, beside as many one-thread processes."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

from benchmarks.arguments import chosen, parser_for
from benchmarks.engines import octavo
from benchmarks.runner import TURN_SECONDS
from benchmarks.workloads import calls

WORKLOADS = ["minilm-dynamic/1x16", "minilm-dynamic/1x128", "mobilenetv2-qdq/b1", "resnet50-qdq/b1"]


@cache
def _call(folder: Path, label: str, threads: int) -> partial[object]:
    return partial(octavo(folder / "model.onnx", threads), calls(folder, label)[0])


def runs_a_second(folder: Path, label: str, threads: int) -> float:
    call = _call(folder, label, threads)
    call()
    count, began = 0, time.perf_counter()
    while (taken := time.perf_counter() - began) < TURN_SECONDS:
        call()
        count += 1
    return count / taken


def main() -> None:
    parser = parser_for(__doc__, WORKLOADS)
    parser.add_argument("--turns", type=int, default=9)
    args = parser.parse_args()
    count, context = args.threads, multiprocessing.get_context("spawn")
    print(f"{'Runs a second':28}{count} processes  {count} callers   share")
    with ProcessPoolExecutor(count, context) as processes, ThreadPoolExecutor(count) as callers:
        for folder, label in chosen(args.models, args.patterns):
            _call(folder, label, count)
            turns = [
                [
                    sum(pool.map(partial(runs_a_second, folder, label), [threads] * count))
                    for pool, threads in ((processes, 1), (callers, count))
                ]
                for _ in range(args.turns)
            ]
            apart, together = map(statistics.median, zip(*turns, strict=True))
            share = statistics.median(together / apart for apart, together in turns)
            print(f"{folder.name + '/' + label:28}{apart:11.0f}{together:11.0f}{share:8.1%}")


if __name__ == "__main__":
    main()
