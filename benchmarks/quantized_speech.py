"""Default quantization of wav2vec2, Whisper and Piper, judged by word error rate.

Piper reads sentences from Python's reference manual (Python Software Foundation licence). The even
ones calibrate and the odd ones test. The recognizers are judged on its float speech, and Piper by
what float wav2vec2 hears. Speeds count only time in the runtime, against the float models in ONNX
Runtime. This needs `piper-tts` besides the `bench` extra.
"""

import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly
from tokenizers import Tokenizer

from benchmarks.arguments import parser_for
from benchmarks.engines import Arrays, Engine, Run, octavo, onnxruntime
from benchmarks.models.manual import sentences
from octavo import quantize_model

WAV2VEC2, WHISPER, VOICES = (
    "facebook/wav2vec2-base-960h",
    "Xenova/whisper-tiny",
    "rhasspy/piper-voices",
)
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCES, CALIBRATED = sentences(64), 20
# A job takes the runs of its models and one input, and gives a transcript or a sound.
Job = Callable[[Sequence[Run], Any], Any]


@cache
def voice() -> Any:
    from piper import PiperVoice

    return PiperVoice.load(*(hf_hub_download(VOICES, VOICE + end) for end in ("", ".json")))


def speak(runs: Sequence[Run], text: str) -> np.ndarray:
    """Return speech at 16 kHz. The voice's noise is off, so that only quantizing changes it."""
    phonemes = [phoneme for sentence in voice().phonemize(text) for phoneme in sentence]
    ids = np.array([voice().phonemes_to_ids(phonemes)])
    feeds = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, 1, 0])}
    return resample_poly(np.pad(runs[0](feeds)["output"].ravel(), 4410), 320, 441)


@cache
def stored(repo: str, name: str) -> bytes:
    return Path(hf_hub_download(repo, name)).read_bytes()


def hear_with_wav2vec2(runs: Sequence[Run], sound: np.ndarray) -> str:
    letters = {code: x for x, code in json.loads(stored(WAV2VEC2, "vocab.json")).items()}
    feeds = {"input_values": np.float32((sound - sound.mean()) / sound.std())[None]}
    codes = runs[0](feeds)["logits"][0].argmax(axis=1)
    changes = codes[np.diff(codes, prepend=0) != 0]
    return "".join(letters[code] for code in changes if code).replace("|", " ")


@cache
def whisper_parts() -> tuple[Any, Tokenizer]:
    from transformers import WhisperFeatureExtractor

    return WhisperFeatureExtractor(), Tokenizer.from_buffer(stored(WHISPER, "tokenizer.json"))


def hear_with_whisper(runs: Sequence[Run], sound: np.ndarray) -> str:
    """Decode greedily. The decoder's first run gives the caches of its attention to the sound."""
    (encode, decode), (extractor, tokenizer) = runs, whisper_parts()
    features = extractor(sound, sampling_rate=16000, return_tensors="np").input_features
    states = encode({"input_features": features})["last_hidden_state"]
    marks = ("startoftranscript", "en", "transcribe", "notimestamps", "endoftext")
    *new, end = (tokenizer.token_to_id(f"<|{mark}|>") for mark in marks)
    parts = [f"{side}.{kind}" for side in ("decoder", "encoder") for kind in ("key", "value")]
    past = {f"{i}.{part}": np.zeros((1, 6, 0, 64), np.float32) for i in range(4) for part in parts}
    heard: list[int] = []
    while new != [end] and len(heard) < 64:
        feeds = {"input_ids": np.array([new]), "use_cache_branch": np.array([bool(heard)])}
        feeds |= {f"past_key_values.{name}": x for name, x in past.items()}
        outputs = decode(feeds | {"encoder_hidden_states": states})
        past |= {x: outputs[f"present.{x}"] for x in past if not heard or "decoder" in x}
        heard += (new := [int(outputs["logits"][0, -1].argmax())])
    return tokenizer.decode(heard)


JOBS: dict[str, Job] = {
    "wav2vec2": hear_with_wav2vec2,
    "whisper": hear_with_whisper,
    "piper": speak,
}


def without_attention_maps(folder: Path, file: str) -> Path:
    """The published files also give every softmax's result, which only timestamps need."""
    if not (path := folder / f"whisper-{file}").exists():
        model = onnx.load(hf_hub_download(WHISPER, f"onnx/{file}"))
        kept = sum("attentions" not in output.name for output in model.graph.output)
        del model.graph.output[kept:]
        for branch in (node for node in model.graph.node if node.op_type == "If"):
            del branch.output[kept:]
            for body in branch.attribute:
                del body.g.output[kept:]
        onnx.save(model, path)
    return path


def float_models(folder: Path, name: str) -> list[Path]:
    if name == "piper":
        return [Path(hf_hub_download(VOICES, VOICE))]
    if name == "whisper":
        parts = ("encoder_model", "decoder_model_merged")
        return [without_attention_maps(folder, f"{part}.onnx") for part in parts]
    if not (path := folder / name / "float.onnx").exists():
        from benchmarks.models.export import BATCH_SEQUENCE, export_single, pretrained

        path.parent.mkdir(parents=True, exist_ok=True)
        example = {"input_values": np.zeros((1, 8000), np.float32)}
        model = pretrained("Wav2Vec2ForCTC", WAV2VEC2)
        export_single(model, path.parent, example, "logits", BATCH_SEQUENCE)
    return [path]


def inputs_of(folder: Path, name: str) -> list[Any]:
    if name == "piper":
        return SENTENCES
    if not (path := folder / "sentences.npz").exists():
        runs = [onnxruntime(model, 0) for model in float_models(folder, "piper")]
        np.savez(path, *(speak(runs, text).astype(np.float32) for text in SENTENCES))
    return list(np.load(path).values())


def word_errors(heard: str, text: str) -> int:
    """Return the edit distance in words."""
    ours, theirs = (re.findall(r"[a-z']+", x.lower()) for x in (heard, text))
    row = list(range(len(theirs) + 1))
    for word in ours:
        above, row = row, [row[0] + 1]
        for i, wanted in enumerate(theirs):
            row.append(min(above[i] + (word != wanted), above[i + 1] + 1, row[i] + 1))
    return row[-1]


def quantize(folder: Path, name: str, threads: int) -> None:
    """Each model is calibrated on the feeds that the float job gives it."""
    models, samples = float_models(folder, name), defaultdict(list)

    def recording(model: Path) -> Run:
        run = onnxruntime(model, threads)
        return lambda feeds: samples[model].append(feeds) or run(feeds)

    runs = list(map(recording, models))
    for item in inputs_of(folder, name)[::2][:CALIBRATED]:
        JOBS[name](runs, item)
    for number, model in enumerate(models):
        start, feeds = time.perf_counter(), samples[model][:: 1 + len(samples[model]) // 64]
        report = quantize_model(model, folder / f"{name}-{number}.onnx", samples=feeds)
        print(report, f"Quantized in {time.perf_counter() - start:.0f} s", sep="\n", flush=True)


def timed_job(
    name: str, inputs: Sequence[Any], engine: Engine, models: Sequence[Path], threads: int
) -> tuple[list[Any], list[float]]:
    """Return the answers, and each model's seconds after a run to warm it."""
    seconds = np.zeros(len(models))

    def timed(number: int) -> Run:
        run = engine(models[number], threads)

        def call(feeds: Arrays) -> Arrays:
            start = time.perf_counter()
            outputs = run(feeds)
            seconds[number] += time.perf_counter() - start
            return outputs

        return call

    runs = list(map(timed, range(len(models))))
    JOBS[name](runs, inputs[0])
    seconds[:] = 0
    return [JOBS[name](runs, item) for item in inputs], seconds.tolist()


def compare(folder: Path, name: str, threads: int) -> None:
    texts, inputs = SENTENCES[1::2], inputs_of(folder, name)[1::2]
    originals = float_models(folder, name)
    quantized = [folder / f"{name}-{number}.onnx" for number in range(len(originals))]
    results = {
        "float in onnxruntime": timed_job(name, inputs, onnxruntime, originals, threads),
        "quantized in octavo": timed_job(name, inputs, octavo, quantized, threads),
    }
    words, reference = sum(len(text.split()) for text in texts), None
    for label, (answers, seconds) in results.items():
        if name == "piper":
            listener = float_models(folder, "wav2vec2")
            answers, _ = timed_job("wav2vec2", answers, onnxruntime, listener, threads)
        errors, reference = sum(map(word_errors, answers, texts)), reference or sum(seconds)
        print(
            f"{name:10}{label:22}{errors} errors in {words} words ({errors / words:.1%})  "
            f"{' + '.join(f'{x:.2f}' for x in seconds)} s  speed {reference / sum(seconds):.2f}",
            flush=True,
        )


def main() -> None:
    parser = parser_for(__doc__, list(JOBS))
    parser.add_argument("--only", choices=["quantize", "compare"], help="do one step")
    args = parser.parse_args()
    if unknown := set(args.patterns) - JOBS.keys():
        parser.error(f"there is no model {min(unknown)}; choose from {', '.join(JOBS)}")
    args.models.mkdir(parents=True, exist_ok=True)
    for name in args.patterns:
        for step in (quantize, compare):
            if args.only in (None, step.__name__):
                step(args.models, name, args.threads)


if __name__ == "__main__":
    main()
