"""octavo's quantizer beside ONNX Runtime's: error, speed, perplexity, and the cost of quantizing.

Errors are relative RMS against the float model. Both tools' files run in octavo, whose integer
products are exact, and also in ONNX Runtime, whose products of int8 weights saturate on x86 without
VNNI. Times are the least of alternating runs, and with one thread they are processor time, which
other work on the machine disturbs less. Nothing that is measured was used for calibration.
No budget is set, so that both tools quantize the same layers.

The text is the reference manual that Python's `pydoc` holds (Python Software Foundation licence).
The photographs come with scikit-image and scikit-learn.
"""

import math
import os
import pydoc_data.topics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.arguments import parser_for
from benchmarks.engines import Arrays, Run, octavo, onnxruntime
from benchmarks.models.inputs import CENTRED, IMAGENET, other_photos, pixels
from octavo import quantize_model
from octavo.quantizer.report.measures import Errors

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW, CALIBRATION_WINDOWS, MEASURED_WINDOWS = 256, 32, 18
_SECONDS = 2


def feeds_in(folder: Path) -> dict[str, Arrays]:
    paths = sorted(folder.glob("feeds_*.npz"))
    return {path.stem.removeprefix("feeds_"): dict(np.load(path)) for path in paths}


def race(runs: Sequence[Run], feeds: Arrays, threads: int) -> list[float]:
    """Return milliseconds. Each takes two turns at a time, so that one finds its weights in
    cache."""
    times: list[list[float]] = [[] for _ in runs]
    clock = time.thread_time if threads == 1 else time.perf_counter
    while sum(map(sum, times)) < _SECONDS:
        for run, taken in zip(runs, times, strict=True):
            for _ in range(2):
                start = clock()
                run(feeds)
                taken.append(clock() - start)
    return [1e3 * min(taken) for taken in times]


def contest(folder: Path, files: dict[str, Path], cases: dict[str, Arrays], threads: int) -> None:
    """Print each file's error and time in both runtimes, and their ratios to the first file's."""
    original = octavo(folder / "float.onnx", threads)
    expected = {label: original(feeds) for label, feeds in cases.items()}
    files = {"onnxruntime's": folder / "model.onnx", **files}
    for engine in (octavo, onnxruntime):
        runs = [engine(path, threads) for path in files.values()]
        for label, feeds in cases.items():
            errors = [Errors().add(run(feeds), expected[label]).worst() for run in runs]
            times = race(runs, feeds, threads)
            for name, error, taken in zip(files, errors, times, strict=True):
                print(
                    f"{folder.name + '/' + label:28}{name + ' file':20} in {engine.__name__:12}"
                    f"error {error:.4f} ({error / errors[0]:.2f}x)"
                    f"{taken:10.2f} ms ({taken / times[0]:.2f}x)",
                    flush=True,
                )


def both_ranges(
    folder: Path, work: Path, mode: str, samples: Arrays | None, threads: int
) -> dict[str, Path]:
    files = {mode: work / "whole.onnx", "reduce_range": work / "reduced.onnx"}
    for name, path in files.items():
        options = {"reduce_range": name != mode, "trace_layers": False, "threads": threads}
        quantize_model(folder / "float.onnx", path, mode, samples, math.inf, **options)
    return files


def dynamic(models: Path, work: Path, threads: int) -> None:
    for folder in (models / "minilm-dynamic", models / "bert-dynamic"):
        contest(
            folder, both_ranges(folder, work, "dynamic", None, threads), feeds_in(folder), threads
        )


def static(models: Path, work: Path, threads: int) -> None:
    """Calibrate on the 32 random crops that ONNX Runtime's files were calibrated on."""
    for name, norm in (("resnet50-qdq", IMAGENET), ("vit-qdq", CENTRED)):
        folder, samples = models / name, {"pixel_values": pixels(32, norm, augment=True)}
        others = {"pixel_values": pixels(8, norm, sources=other_photos())}
        cases = {"b1": feeds_in(folder)["b1"], "other photos": others}
        contest(folder, both_ranges(folder, work, "static", samples, threads), cases, threads)


def windows(text: str, empty: Arrays) -> list[Arrays]:
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOLLM, "tokenizer.json"))
    ids = np.array(tokenizer.encode(" ".join(text.split())).ids, np.int64)
    rows = ids[: len(ids) // WINDOW * WINDOW].reshape(-1, 1, WINDOW)
    return [empty | {"input_ids": row, "attention_mask": np.ones_like(row)} for row in rows]


def evenly(items: list[Arrays], count: int) -> list[Arrays]:
    return items[:: max(1, len(items) // count)][:count]


def perplexity(run: Run, samples: Sequence[Arrays]) -> float:
    losses = []
    for feeds in samples:
        logits = run(feeds)["logits"][0, :-1]
        logits -= logits.max(axis=1, keepdims=True)
        chosen = logits[np.arange(len(logits)), feeds["input_ids"][0, 1:]]
        losses.append(np.log(np.exp(logits).sum(axis=1)) - chosen)
    return float(np.exp(np.mean(losses)))


def int4(models: Path, work: Path, threads: int, other_text: Path | None) -> None:
    """Calibrate on the first half of the manual, and measure on the second and on another text."""
    folder = models / "smollm-q4-gqa"
    feeds = feeds_in(folder)
    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    # Topics repeat each other's paragraphs, which would put the same text in both halves.
    manual = windows(" ".join(dict.fromkeys(paragraphs)), feeds["prefill128"])
    samples = evenly(manual[: len(manual) // 2], CALIBRATION_WINDOWS)
    texts = {"manual": evenly(manual[len(manual) // 2 :], MEASURED_WINDOWS)}
    if other_text:
        other = windows(other_text.read_text("utf-8"), feeds["prefill128"])
        texts[other_text.stem] = evenly(other, MEASURED_WINDOWS)
    files = {"float": folder / "float.onnx", "onnxruntime's": folder / "model.onnx"}
    for name, given in (("int4, no samples", None), ("int4", samples)):
        files[name] = work / f"{name}.onnx"
        quantize_model(
            files["float"],
            files[name],
            "int4",
            given,
            math.inf,
            trace_layers=False,
            threads=threads,
        )
    scores = {}
    for name, path in files.items():
        run = octavo(path, threads)
        scores[name] = {label: perplexity(run, text) for label, text in texts.items()}
    for label, text in texts.items():
        exact, theirs, *_ = (score[label] for score in scores.values())
        for name, score in scores.items():
            print(
                f"{label}, {len(text) * (WINDOW - 1):,} tokens  {name:18}"
                f"{files[name].stat().st_size / 1e6:7.1f} MB  perplexity {score[label]:.2f}, "
                f"loses {(score[label] - exact) / (theirs - exact):.2f}x",
                flush=True,
            )
    contest(folder, {"int4": files["int4"]}, feeds, threads)


def cost(models: Path, work: Path, threads: int) -> None:
    """Time the whole command in a new process, with an empty code cache and then a full one."""
    source = models / "bert-dynamic" / "float.onnx"
    # A child's rusage would start from this process's own peak, so it reports for itself.
    script = (
        "import atexit, re; from octavo.cli import main; "
        "atexit.register(lambda: print(re.search(r'VmHWM:\\s*(\\d+)', "
        "open('/proc/self/status').read())[1])); main()"
    )
    command = [sys.executable, "-c", script, "quantize", source, work / "bert.onnx", f"-t{threads}"]
    for cache in ("empty", "full"):
        start, used = time.perf_counter(), sum(os.times()[2:4])
        output = subprocess.check_output(command, env=os.environ | {"OCTAVO_CACHE_DIR": str(work)})
        seconds, peak = time.perf_counter() - start, int(output.split()[-1]) * 1024
        print(
            f"octavo quantize on BERT, {cache} code cache: {seconds:.1f} s, "
            f"{sum(os.times()[2:4]) - used:.1f} s of processor time, {peak / 1e6:.0f} MB "
            f"({peak / source.stat().st_size:.2f}x the float file)",
            flush=True,
        )


def main() -> None:
    parser = parser_for(__doc__, ["dynamic", "static", "int4", "cost"])
    parser.add_argument("--text", type=Path, help="a second text to measure perplexity on")
    args = parser.parse_args()
    parts = {"dynamic": dynamic, "static": static, "cost": cost}
    parts["int4"] = lambda *arguments: int4(*arguments, args.text)
    if unknown := set(args.patterns) - parts.keys():
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(parts)}")
    for name in args.patterns:
        with tempfile.TemporaryDirectory() as work:
            parts[name](args.models, Path(work), args.threads)


if __name__ == "__main__":
    main()
