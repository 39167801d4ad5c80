"""Time each operator alone beside ONNX Runtime, at a small size and at a realistic one.

A ratio is octavo's median time over ONNX Runtime's, so below 1 is quicker. The two take turns, and
each time includes the call from Python. The last column says if the outputs differ, or if octavo
used NumPy. The exit status is 1 if any outputs differ.
"""

import argparse
import fnmatch
import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

import octavo
from benchmarks.operator_cases import arithmetic, classical, contrib, movement, networks, superseded
from benchmarks.operator_cases.case import Case, Inputs
from octavo.ops.core.table import lookup, operators
from octavo.session.timing import time_calls

GROUPS = (
    *(arithmetic.elementwise, arithmetic.reductions, arithmetic.products, arithmetic.signals),
    *(arithmetic.randomness, movement.rearranging, movement.indexing, movement.creation),
    *(networks.normalizations, networks.windows, networks.sampling, networks.detection),
    *(networks.sequences, networks.microsoft, classical.features, classical.models, classical.text),
    *(contrib.experts, contrib.recurrent_layers, contrib.small_layers, contrib.rare),
    *(superseded.retired, superseded.forerunners),
)
# ONNX Runtime has some operators only in newer opsets, and others only in older ones.
_OPSETS = (21, 22, 24, 26, 9)
_TURNS = 3


class Timing(NamedTuple):
    peer: float
    ours: float
    note: str

    @property
    def ratio(self) -> float:
        return self.ours / self.peer

    def __str__(self) -> str:
        return f"{self.peer * 1e6:10.1f}{self.ours * 1e6:10.1f}{self.ratio:7.2f}"


def cases(*, realistic: bool) -> Iterator[Case]:
    for group in GROUPS:
        yield from group(Inputs(realistic=realistic))


def open_peer(case: Case, threads: int) -> tuple[bytes, Any]:
    """Return the case's model in the first opset for which ONNX Runtime runs it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Otherwise it would compute a node without inputs only once.
    disabled = {"disabled_optimizers": ["ConstantFolding"]}
    refusals = []
    for model in map(case.model, _OPSETS):
        try:
            return model, onnxruntime.InferenceSession(model, options, **disabled)
        except Exception as error:  # Its errors have no common class.
            refusals.append(error)
    raise ExceptionGroup(f"ONNX Runtime refuses {case.name}", refusals)


def agree(ours: Any, theirs: Any) -> bool:
    """Allow for float rounding, and for the one step by which that can move a byte."""
    if not isinstance(theirs, np.ndarray):
        return ours == theirs
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if theirs.dtype.kind == "f":
        return np.allclose(ours, theirs, 1e-2, 1e-2 * np.abs(theirs).mean(), equal_nan=True)
    if theirs.dtype == np.uint8:
        return np.allclose(ours.astype(int), theirs, 0, 1)
    return np.array_equal(ours, theirs)


def measure(case: Case, threads: int, seconds: float) -> Timing:
    model, peer = open_peer(case, threads)
    with octavo.InferenceSession(model, threads=threads) as session:
        calls = [partial(s.run, None, case.feeds) for s in (peer, session)]
        theirs, ours = (call() for call in calls)
        notes = ["NumPy"] if any(s.kind in ("numpy", "dynamic") for s in session.steps()) else []
        is_random = not lookup(case.operator).pure
        if not is_random and not all(map(agree, ours, theirs)):
            notes.append("DIFFERS")
        del theirs, ours
        turns = [[time_calls(call, seconds / _TURNS, 2) for call in calls] for _ in range(_TURNS)]
    medians = (min(map(statistics.median, times)) for times in zip(*turns, strict=True))
    return Timing(*medians, " ".join(notes))


def is_chosen(case: Case, patterns: Sequence[str]) -> bool:
    names = (case.name, case.operator, case.operator.rpartition(".")[2])
    return any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in patterns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="operators or cases, as in TopK or 'Reduce*'")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.03, help="for each engine and size")
    parser.add_argument("--json", type=Path, help="also write the times here")
    args = parser.parse_args()

    columns = f"{'ORT µs':>10}{'octavo µs':>10}{'ratio':>7}"
    print(f"{'':46}{'small':>27}{'realistic':>27}\n{'':46}{columns}{columns}")
    results, untimed = {}, {name for name in operators() if not name.startswith("octavo.")}
    for pair in zip(cases(realistic=False), cases(realistic=True), strict=True):
        untimed.discard(pair[0].operator)
        if is_chosen(pair[0], args.patterns or ["*"]):
            small, realistic = (measure(case, args.threads, args.seconds) for case in pair)
            results[pair[0].name] = small, realistic
            note = max(small.note, realistic.note, key=len)
            print(f"{pair[0].name:46}{small}{realistic}  {note}", flush=True)
    if not results:
        sys.exit(f"no case matches {' '.join(args.patterns)}")

    ratios = {name: realistic.ratio for name, (_, realistic) in results.items()}
    mean = statistics.geometric_mean(ratios.values())
    print(f"\n{len(ratios)} cases; the geometric mean of the realistic ratios is {mean:.2f}")
    slow = sorted((name for name in ratios if ratios[name] > 2), key=lambda name: -ratios[name])
    print("Over twice:", ", ".join(f"{name} {ratios[name]:.1f}" for name in slow) or "none")
    if not args.patterns:
        print("No case:", ", ".join(sorted(untimed)))
    if args.json:
        records = {name: [timing._asdict() for timing in pair] for name, pair in results.items()}
        args.json.write_text(json.dumps(records, indent=1))
    sys.exit(any("DIFFERS" in timing.note for pair in results.values() for timing in pair))


if __name__ == "__main__":
    main()
