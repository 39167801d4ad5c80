"""Default quantization of two mobile networks, beside NNCF's: error, speed and time to quantize.

Both tools calibrate on 64 crops of eight photographs. Errors are relative RMS of the logits, on 32
new crops of those and on 32 crops of eight other photographs, six of them grey. Speeds are against
the float model in ONNX Runtime, on one image.
This needs `nncf` besides the `bench` extra.
"""

import os
import time
from pathlib import Path

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}

import numpy as np
import onnx

from benchmarks.arguments import parser_for
from benchmarks.engines import Arrays, octavo, onnxruntime
from benchmarks.models.export import export
from benchmarks.models.inputs import other_photos, pixels
from benchmarks.models.mobile import efficientnet_b0, mobilenetv3
from benchmarks.quantization import race
from octavo import quantize_model

NETWORKS = {"mobilenetv3": mobilenetv3, "efficientnet-b0": efficientnet_b0}
CALIBRATED, TESTED = 64, 32


def one_by_one(images: np.ndarray) -> list[Arrays]:
    return [{"images": image[None]} for image in images]


def prepare(folder: Path, samples: list[Arrays]) -> None:
    """Write the float model and NNCF's."""
    import nncf

    folder.mkdir(parents=True, exist_ok=True)
    export(NETWORKS[folder.name](), folder, samples[0], ["logits"], {}, dynamo=False)
    model = nncf.quantize(onnx.load(folder / "float.onnx"), nncf.Dataset(samples))
    onnx.save(model, folder / "nncf.onnx")


def compare(folder: Path, threads: int) -> None:
    crops = pixels(CALIBRATED + TESTED, augment=True)[CALIBRATED:]
    tests = one_by_one(
        np.concatenate([crops, pixels(TESTED, augment=True, sources=other_photos())])
    )
    runs = {
        "float in onnxruntime": onnxruntime(folder / "float.onnx", threads),
        "nncf in onnxruntime": onnxruntime(folder / "nncf.onnx", threads),
        "nncf in octavo": octavo(folder / "nncf.onnx", threads),
        "octavo's in onnxruntime": onnxruntime(folder / "octavo.onnx", threads),
        "octavo's in octavo": octavo(folder / "octavo.onnx", threads),
    }
    logits = [np.concatenate([run(feeds)["logits"] for feeds in tests]) for run in runs.values()]
    times = [race([run], tests[0], threads)[0] for run in runs.values()]
    for name, found, taken in zip(runs, logits, times, strict=True):
        line = f"{folder.name:32}{name:25}{taken:6.2f} ms  speed {times[0] / taken:.2f}"
        for label, part in (("new crops", slice(TESTED)), ("other photos", slice(TESTED, None))):
            ours, theirs = found[part], logits[0][part]
            error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
            same = np.mean(ours.argmax(axis=1) == theirs.argmax(axis=1))
            line += f"  {label}: error {error:.3f}, top-1 agreement {same:.2f}"
        print(line, flush=True)


def main() -> None:
    parser = parser_for(__doc__, list(NETWORKS))
    parser.add_argument("--only", choices=["prepare", "quantize", "compare"], help="do one step")
    args = parser.parse_args()
    samples = one_by_one(pixels(CALIBRATED, augment=True))
    for folder in (args.models / name for name in args.patterns):
        if not (folder / "nncf.onnx").exists():
            prepare(folder, samples)
        if args.only in (None, "quantize"):
            start = time.perf_counter()
            report = quantize_model(folder / "float.onnx", folder / "octavo.onnx", samples=samples)
            print(report, f"Quantized in {time.perf_counter() - start:.0f} s", sep="\n", flush=True)
        if args.only in (None, "compare"):
            compare(folder, args.threads)


if __name__ == "__main__":
    main()
