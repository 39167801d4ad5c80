"""Record unedited libraries, quantize their models by default, and compare with ONNX Runtime.

The even inputs of a job are recorded as samples, and the odd ones test. "speed" is the time of the
float models in ONNX Runtime over that of the quantized ones in octavo, each the best of three
passes. "agreement" is the share of characters, labels or nearest neighbours that stay the same. The
libraries are among those of `benchmarks/libraries`.
"""

import argparse
import difflib
import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models.manual import sentences


def rapidocr(folder: Path) -> Any:
    from PIL import Image, ImageDraw, ImageFilter, ImageFont
    from rapidocr import RapidOCR

    def page(number: int) -> np.ndarray:
        rng, size = np.random.default_rng(number), 20 + number % 5
        image = Image.new("RGB", (720, 24 * size), tuple(rng.integers(195, 255, 3).tolist()))
        for i, text in enumerate(sentences(96)[number::8]):
            place, line = (size // 2, 2 * size * i + size // 3), " ".join(text.split()[:7])
            ImageDraw.Draw(image).text(place, line, "black", ImageFont.load_default(size))
        pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(0.6)))
        return (pixels + rng.normal(0, 5, pixels.shape)).clip(0, 255).astype(np.uint8)

    reader = RapidOCR()
    return lambda image: " ".join(reader(image).txts or ()), list(map(page, range(8)))


def magika(folder: Path) -> Any:
    from magika import Magika

    model, kinds = Magika(), {}
    for path in sorted(Path(os.__file__).parent.rglob("*.*")):
        if "site-packages" not in path.parts and path.is_file() and path.stat().st_size > 600:
            kinds.setdefault(path.suffix, []).append(path)
    files = [path for paths in kinds.values() for path in paths[:: 1 + len(paths) // 12]]
    batches = [files[i::32] for i in range(32)]
    return lambda batch: [str(x.output.label) for x in model.identify_paths(batch)], batches


def silero(folder: Path) -> Any:
    import torch
    from silero_vad import load_silero_vad

    def speaking(clip: np.ndarray) -> list[bool]:
        model.reset_states()
        parts = torch.from_numpy(clip).split(512)[:-1]
        return [model(part, 16000).item() > 0.5 for part in parts]

    model, rng = load_silero_vad(onnx=True), np.random.default_rng(0)
    clips = (np.pad(x, 16000) for x in list(np.load(folder / "sentences.npz").values())[:8])
    return speaking, [np.float32(x + rng.normal(0, 0.004, x.size)) for x in clips]


def fastembed(folder: Path) -> Any:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import snapshot_download

    name = "Xenova/all-MiniLM-L6-v2"
    root = snapshot_download(name, allow_patterns=["*.json", "onnx/model.onnx"])
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    model = TextEmbedding(name, specific_model_path=root, cache_dir=str(folder / "cache"))

    def neighbours(texts: list[str]) -> list[int]:
        vectors = np.array(list(model.embed(texts, batch_size=16)))
        return (vectors @ vectors.T - 2 * np.eye(len(texts))).argmax(axis=1).tolist()

    return neighbours, [sentences(256)[i::8] for i in range(8)]


APPS = {app.__name__: app for app in (rapidocr, magika, silero, fastembed)}


def serve(folder: Path, name: str, task: str) -> None:
    """Do a job in this process, on whatever `onnxruntime` is here."""
    from onnxruntime import InferenceSession

    run, seconds = InferenceSession.run, [0.0]

    def timed(*arguments: Any, **keywords: Any) -> Any:
        start = time.perf_counter()
        outputs = run(*arguments, **keywords)
        seconds[-1] += time.perf_counter() - start
        return outputs

    InferenceSession.run = timed
    job, inputs = APPS[name](folder)
    for _ in range(1 if task == "record" else 3):
        seconds.append(0.0)
        answers = [job(item) for item in inputs[task != "record" :: 2]]
    (folder / "answers.pickle").write_bytes(pickle.dumps((answers, min(seconds[1:]))))


def compare(folder: Path, name: str) -> str:
    def ask(task: str, *switch: Any) -> Any:
        command = [*switch, "-m", __spec__.name, folder, name, "--task", task]
        subprocess.run([sys.executable, *command], check=True)
        return pickle.loads((folder / "answers.pickle").read_bytes())

    shutil.rmtree(models := folder / f"{name}-recorded", ignore_errors=True)
    ask("record", "-m", "octavo", "exec", "--record", models)
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "octavo", "quantize", models], check=True)
    taken = time.perf_counter() - start
    theirs, before = ask("test")
    ours, after = ask("test", "-m", "octavo", "exec", "--models", models)
    same = total = 0
    for a, b in zip(ours, theirs, strict=True):
        blocks = difflib.SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks()
        same += max(sum(x == y for x, y in zip(a, b, strict=False)), sum(x.size for x in blocks))
        total += max(len(a), len(b))
    return f"{name:12}speed {before / after:.2f}  agreement {same / total:.3f}  {taken:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps recordings and generated inputs")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(APPS))
    parser.add_argument("--task", help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if args.task:
        serve(args.folder, args.names[0], args.task)
        return
    from benchmarks.quantized_speech import inputs_of

    args.folder.mkdir(parents=True, exist_ok=True)
    inputs_of(args.folder, "wav2vec2")
    print(*[compare(args.folder, name) for name in args.names or APPS], sep="\n")


if __name__ == "__main__":
    main()
