"""Simulate a run on more threads than this machine has.

Each task's time is measured here, with the work divided as for that many threads, and then each
step is replayed under the scheduler's rules. The speed-ups are over a real run on one thread. They
assume a core for each thread, and that the third-level cache and memory serve every core as fast as
they serve this one. The real run on two threads is a check of the simulated one.

The first figure takes each task's median time. The one in brackets replays single runs, and so has
this machine's interruptions, as if they struck each core independently.
"""

import statistics
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks.arguments import chosen, parser_for
from benchmarks.engines import Arrays, octavo
from benchmarks.scaling.recording import Recording, record, steady, warm_seconds
from benchmarks.scaling.replay import step_time
from benchmarks.scaling.transfers import step_overhead, transfer_for
from benchmarks.workloads import calls

WORKLOADS = ["bert-dynamic/1x128", "bert-dynamic/1x384", "resnet50-qdq/b?", "vit-qdq/b1"]


def real(model: Path, feeds: Arrays, turns: int) -> list[float]:
    """Return the seconds of a run on one thread and on two."""
    runs = [partial(octavo(model, threads), feeds) for threads in (1, 2)]
    times = [list(map(warm_seconds, runs)) for _ in range(turns)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def speed_up(recording: Recording, transfer: float) -> float:
    steps = sum(step_time(x.seconds, x.team, transfer) for x in recording.steps)
    return recording.alone / (recording.serial + steps)


def cell(recordings: list[Recording], transfer: float) -> str:
    interrupted = statistics.median(speed_up(x, transfer) for x in recordings)
    return f"{speed_up(steady(recordings), transfer):.2f} ({interrupted:.2f})"


def print_steps(recording: Recording, threads: int, transfer: float) -> None:
    """Show where threads wait: each kind of step's time beside an even division of its tasks."""
    totals = defaultdict(lambda: [0, 0.0, 0.0])
    for name, team, times in recording.steps:
        row = totals[f"{name}, {len(times)} tasks, team of {team}"]
        for i, part in enumerate((1, step_time(times, team, transfer), sum(times) / threads)):
            row[i] += part
    print(f"  {threads} threads: {1e6 * recording.serial:.0f} us outside the kernels, and")
    for name, (count, taken, even) in sorted(totals.items(), key=lambda x: x[1][2] - x[1][1])[:12]:
        print(f"  {1e6 * taken:8.0f} us against {1e6 * even:6.0f} for {count:3} x {name}")


def main() -> None:
    parser = parser_for(__doc__, WORKLOADS)
    parser.add_argument("--counts", type=int, nargs="+", default=[2, 4, 16, 64])
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--steps", action="store_true", help="list the steps that wait longest")
    parser.add_argument(
        "--transfer",
        type=float,
        default=100,
        help="nanoseconds for a cache line to go between cores, above two threads (%(default)s)",
    )
    args = parser.parse_args()
    near = transfer_for(overhead := step_overhead())
    print(f"A real step on two threads costs {1e9 * overhead:.0f} ns: {1e9 * near:.0f} a transfer")
    headings = (f"simulated {count}" for count in args.counts)
    print(f"{'':24}1 thread, ms  real 2{''.join(f'{x:>16}' for x in headings)}")
    transfers = {count: near if count <= 2 else args.transfer / 1e9 for count in args.counts}
    for folder, label in chosen(args.models, args.patterns):
        model, feeds = folder / "model.onnx", calls(folder, label)[0]
        one, two = real(model, feeds, args.turns)
        recordings = {count: record(model, feeds, count, args.turns) for count in args.counts}
        cells = (f"{cell(recordings[count], transfers[count]):>16}" for count in recordings)
        print(f"{folder.name + '/' + label:24}{1e3 * one:12.2f}{one / two:8.2f}{''.join(cells)}")
        for count in recordings if args.steps else ():
            print_steps(steady(recordings[count]), count, transfers[count])


if __name__ == "__main__":
    main()
