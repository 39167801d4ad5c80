"""What drafts gain on the tasks in drafting_tasks.toml, which needs a model with trained weights.

Each prompt is answered with and without drafts, and the texts must be equal. The two answers take
turns, a few pieces at a time, so that both meet the same state of the machine. The times run from
the first piece to the last. A gain is the ratio of their sums, and "least" is one answer's lowest.
"""

import argparse
import sys
import time
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

import octavo as oc

TASKS = tomllib.loads(Path(__file__).with_name("drafting_tasks.toml").read_text())
PIECES_PER_TURN = 16


def prompts(group: str) -> Iterator[tuple[str, str]]:
    """Yield each request's kind, and its text."""
    for task in TASKS[group]:
        for kind in sorted(task.keys() - {"text"}):
            yield from ((kind, f"{task.get('text', '')}\n\n{x}".strip()) for x in task[kind])


def seconds_for(generator: oc.TextGenerator, prompt: str, **options: Any) -> list[float]:
    """Return the time that the answer takes without drafts, and with them."""
    messages = [{"role": "user", "content": prompt}]
    streams = [generator.stream(messages, drafts=drafts, **options) for drafts in (False, True)]
    texts, seconds = [[next(stream, "")] for stream in streams], [0.0, 0.0]
    for turn in count():
        length = len(texts[0])
        for side in (turn % 2, 1 - turn % 2):
            start = time.perf_counter()
            texts[side] += islice(streams[side], PIECES_PER_TURN)
            seconds[side] += time.perf_counter() - start
        if texts[0] != texts[1]:
            sys.exit(f"drafts changed the answer to {prompt!r}")
        if len(texts[0]) == length:
            break
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="a folder from benchmarks.language_models")
    parser.add_argument("--tasks", choices=TASKS, default="confirming")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.7, 0])
    parser.add_argument("--seed", type=int, default=0, help="that of the first prompt")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    generator = oc.TextGenerator(args.model, threads=args.threads)
    generator.generate("Once upon a time", 32)
    print(f"{'temperature':13}{'task':11}{'answers':>8}{'without, s':>12}{'gain':>7}{'least':>7}")
    for temperature in args.temperatures:
        seconds = defaultdict(list)
        for number, (kind, prompt) in enumerate(prompts(args.tasks), args.seed):
            times = seconds_for(generator, prompt, temperature=temperature, seed=number)
            seconds[kind].append(times)
        seconds["all"] = [times for rows in seconds.values() for times in rows]
        for kind, rows in seconds.items():
            without, drafted = np.transpose(rows)
            print(
                f"{temperature:<13}{kind:11}{len(rows):8}{without.sum():12.2f}"
                f"{without.sum() / drafted.sum():7.2f}{min(without / drafted):7.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
