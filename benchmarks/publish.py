"""Write a race's results into docs/performance.md and docs/speed.svg.

Run it on the machine that ran the race, while that is quiet: it measures the floors.
"""

import json
import platform
import re
import textwrap
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.arguments import parser_for
from benchmarks.chart import chart
from benchmarks.floor import Machine
from benchmarks.race import ERROR_FLOOR, ERROR_MARGIN, OTHER_OUTPUTS_MARGIN, mean_ratio
from benchmarks.runner import TURN_SECONDS
from octavo.jit import targets

Results = Mapping[str, Mapping[str, Any]]

DOCS = Path(__file__).parent.parent / "docs"
START, END = "<!-- race: written by benchmarks/publish.py -->", "<!-- end of race -->"
TITLES = {
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "openvino_f32": "OpenVINO, f32",
    "octavo": "Octavo",
}


def table(results: Results, floors: Mapping[str, float]) -> str:
    engines = [e for e in TITLES if any(e in row["ms"] for row in results.values())]
    headings = [*(f"{TITLES[e]}, ms" for e in engines), "Ratio", "Floor, ms", "Share of floor"]
    lines = [["Workload", *headings], ["---", *["---:"] * len(headings)]]
    for name, row in results.items():
        ms, ratio = row["ms"], row["ratio"]
        times = [
            f"{ms[e]:.2f}{'!' * (e not in row['accurate'])}" if e in ms else "fails"
            for e in engines
        ]
        verdict = (
            f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}, {'a loss' if ratio else 'failed'}**"
        )
        share = f"{floors[name] / ms['octavo']:.0%}" if ratio else ""
        lines.append([name, *times, verdict, f"{floors[name]:.2f}", share])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def headline(results: Results) -> str:
    ratios = [row["ratio"] for row in results.values()]
    return (
        f"{mean_ratio(ratios):.2f}x the fastest peer's speed: the geometric mean of "
        f"{len(ratios)} workloads, from {min(ratios):.2f}x to {max(ratios):.2f}x"
    )


def setting(results: Results, threads: int) -> str:
    raced = {engine for row in results.values() for engine in row["ms"]}
    peers = [f"{TITLES[e]} {version(e)}" for e in ("onnxruntime", "openvino") if e in raced]
    return (
        f"{processor()} ({targets.current().name}), {threads} thread{'s' * (threads > 1)}, "
        f"{platform.system()}; against {' and '.join(peers)}"
    )


def processor() -> str:
    listing = Path("/proc/cpuinfo")
    named = listing.exists() and re.search(r"model name\s*: (.*)", listing.read_text())
    return named[1].strip() if named else platform.processor() or platform.machine()


def section(results: Results, floors: Mapping[str, float], machine: Machine) -> str:
    paragraphs = [
        f"Octavo runs at {headline(results)}. The machine: {setting(results, machine.threads)}. "
        "The claim is limited to these peers and this processor.",
        "Each engine runs in a process of its own. They take turns of at least "
        f"{TURN_SECONDS} s with the others stopped, and a time is the median over the turns of "
        "each turn's median call. The ratio is the fastest accurate peer's time over octavo's. "
        f"An engine whose error against the float model is over {ERROR_MARGIN} times ONNX "
        "Runtime's is not accurate, and is marked `!`. Octavo fails a workload if it is not "
        f"accurate, if any other output has over {OTHER_OUTPUTS_MARGIN:g} times ONNX Runtime's "
        f"error, or if its bits change between calls. Each limit is raised by {ERROR_FLOOR}, for "
        "the order of float sums.",
        "The floor is the time of the multiply-adds alone, at the peaks measured on this machine: "
        f"{machine.integer_peak / 1e9:.0f} GMAC/s for 8-bit integers and "
        f"{machine.float_peak / 1e9:.0f} for float32. Attention counts in full, even if it is "
        "causal. For decoding, the floor is the time to read the weights once. The share is the "
        "floor over octavo's time.",
    ]
    opening, *method = (textwrap.fill(paragraph, 100) for paragraph in paragraphs)
    return "\n\n".join([opening, table(results, floors), *method])


def between_markers(page: str, text: str) -> str:
    return f"{page[: page.index(START)]}{START}\n\n{text}\n\n{page[page.index(END) :]}"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("results", type=Path, help="the file that benchmarks.race --json wrote")
    parser.add_argument("--docs", type=Path, default=DOCS)
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    machine = Machine.measure(next(iter(results.values())).get("threads", args.threads))
    floors = {
        name: machine.floor(args.models / Path(name).parent, Path(name).name) for name in results
    }
    page, picture = args.docs / "performance.md", args.docs / "speed.svg"
    page.write_text(between_markers(page.read_text(), section(results, floors, machine)))
    ratios = {name: row["ratio"] for name, row in results.items()}
    picture.write_text(chart(ratios, headline(results), setting(results, machine.threads)))
    print(f"Wrote {page} and {picture}")


if __name__ == "__main__":
    main()
