"""What octavo spends besides arithmetic: on a call, an iteration, a new shape, tenfold inputs."""

import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

import octavo
from benchmarks import engines
from benchmarks.arguments import parser_for
from benchmarks.memory import peak
from benchmarks.workloads import ONE_NODE_FEEDS, one_node_model
from octavo.session.timing import time_calls

# A model, a dimension, and sizes for it with the largest first.
NEW_SIZES = [
    ("minilm-dynamic", "sequence_length", range(48, 4, -1)),
    ("bert-dynamic", "sequence", range(24, 4, -1)),
    ("smollm-q4-gqa", "sequence_length", range(12, 1, -1)),
    ("mobilenetv2-qdq", "batch", range(8, 0, -1)),
]
# A model, a dimension, and its usual size.
GROWING = [
    ("minilm-dynamic", "batch_size", 16),
    ("minilm-dynamic", "sequence_length", 48),
    ("resnet50-qdq", "batch", 8),
    ("smollm-q4-gqa", "sequence_length", 128),
]

ITERATIONS = 1000
LOOP = """<ir_version: 10, opset_import: ["": 21]>
g (int64 n, bool c, float[?] x) => (y, z) {
    y, z = Loop(n, c, x) <body = b (int64 i, bool go, float[?] a) => (bool more, r, float[?] s) {
        s = Tanh(x)  %s }> }"""
LOOP_BODIES = {
    "fixed shapes": "more = Identity(go)  r = Tanh(a)",
    "a stack of unknown length": "more = GreaterOrEqual(n, i)  r = Tanh(a)",
    "a growing value": "more = Identity(go)  r = Concat<axis = 0>(a, s)",
}


def iteration(body: str, threads: int) -> str:
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model(LOOP % body).SerializeToString()
    feeds = {"n": np.array(ITERATIONS), "c": np.array(True), "x": np.ones(4, np.float32)}
    sessions = {
        "octavo": octavo.InferenceSession(model, threads=threads),
        "ONNX Runtime": onnxruntime.InferenceSession(model),
    }
    times = {k: time_calls(partial(s.run, None, feeds), 0.3) for k, s in sessions.items()}
    each = {name: statistics.median(t) / ITERATIONS for name, t in times.items()}
    return ", ".join(f"{name} {seconds * 1e6:.2f} µs" for name, seconds in each.items())


def one_node(threads: int) -> str:
    import onnxruntime

    with one_node_model() as path:
        sessions = {
            "octavo": octavo.InferenceSession(path, threads=threads),
            "ONNX Runtime": onnxruntime.InferenceSession(path),
        }
    times = {k: time_calls(partial(s.run, None, ONE_NODE_FEEDS), 0.5) for k, s in sessions.items()}
    return ", ".join(f"{name} {statistics.median(t) * 1e6:.1f} µs" for name, t in times.items())


def new_size(model: Path, dimension: str, sizes: Sequence[int], threads: int) -> str:
    """Each size's figure is its median over a few sessions, as a first call cannot be repeated."""
    trials = [_first_call_costs(model, dimension, sizes, threads) for _ in range(3)]
    extra = [statistics.median(costs) * 1e3 for costs in zip(*trials, strict=True)]
    return f"median {statistics.median(extra):.2f} ms, worst {max(extra):.2f} ms"


def _first_call_costs(
    model: Path, dimension: str, sizes: Sequence[int], threads: int
) -> list[float]:
    """Return how much longer the first call at each size takes than the calls that follow it."""
    costs = []
    with octavo.InferenceSession(model, threads=threads) as session:
        largest, *others = [session.invent_feeds({dimension: size}) for size in sizes]
        time_calls(partial(session.run, None, largest), 0)
        for feeds in others:
            for array in feeds.values():
                array.max(initial=0)  # Later calls find the feeds in cache, so the first must too.
            first, *rest = time_calls(partial(session.run, None, feeds), 0, at_least=6)
            costs.append(first - statistics.median(rest))
    return costs


def tenfold(model: Path, dimension: str, size: int, threads: int) -> str:
    seconds, work, memory = [], [], []
    with octavo.InferenceSession(model, threads=threads) as session:
        for feeds in (session.invent_feeds({dimension: n}) for n in (size, 10 * size)):
            work.append(sum(step.multiply_adds for step in session.profile(feeds, runs=1)))
            seconds.append(statistics.median(time_calls(partial(session.run, None, feeds), 1)))
            memory.append(peak(engines.octavo, model, [feeds], threads).model)
    return (
        f"time x{seconds[1] / seconds[0]:.1f} for multiply-adds x{work[1] / work[0]:.1f}; "
        f"{memory[0]:.0f} MB to {memory[1]:.0f} MB"
    )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("names", nargs="*", help="only these models")
    args = parser.parse_args()
    print(f"A one-node model: {one_node(args.threads)}")
    for name, body in LOOP_BODIES.items():
        print(f"An iteration of a Loop with {name}: {iteration(body, args.threads)}")
    for title, measure, cases in (
        ("A first call at a new size, over a repeated one", new_size, NEW_SIZES),
        ("Ten times the size", tenfold, GROWING),
    ):
        print(f"\n{title}")
        for name, dimension, sizes in cases:
            if name in args.names or not args.names:
                result = measure(args.models / name / "model.onnx", dimension, sizes, args.threads)
                print(f"  {name:18}{dimension:18}{result}", flush=True)


if __name__ == "__main__":
    main()
