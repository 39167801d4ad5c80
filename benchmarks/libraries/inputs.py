"""Text, pictures and speech for the jobs, made without any data set."""

import re
from pathlib import Path

import numpy as np

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE = 16000


def sentences(count: int) -> list[str]:
    """Return plain sentences from Python's reference manual."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics.values()).split())
    found = re.findall(r"(?<=\. )[A-Z][a-z]+(?: [a-z]+,?){6,16}\.", text)
    return list(dict.fromkeys(found))[:count]


def printed(lines: list[str], width: int, size: int = 22):
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (width, 2 * size * len(lines)), "white")
    for row, line in enumerate(lines):
        corner = size // 2, 2 * size * row + size // 3
        ImageDraw.Draw(image).text(corner, line, "black", ImageFont.load_default(size))
    return image


def page() -> np.ndarray:
    return np.asarray(printed([" ".join(line.split()[:7]) for line in sentences(8)], 720))


def voice():
    """Return a function from text to samples at 22,050 Hz, which are the same each time."""
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    files = (hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json"))
    model, steady = PiperVoice.load(*files), SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    return lambda text: np.concatenate(
        [part.audio_float_array for part in model.synthesize(text, steady)]
    )


def speech(folder: Path) -> np.ndarray:
    """Return a sentence between two pauses. It is kept, so that every runtime hears the same."""
    if not (path := folder / "speech.npy").exists():
        wave = np.pad(voice()("The quick brown fox jumps over the lazy dog."), 22050) / 2
        wave = np.interp(np.arange(0, wave.size - 1, 22050 / RATE), np.arange(wave.size), wave)
        wave += np.random.default_rng(0).normal(0, 0.001, wave.size)
        np.save(path, wave[: wave.size // 2560 * 2560].astype(np.float32))
    return np.load(path)


def loudness(wave: np.ndarray) -> np.ndarray:
    """Return the level of each 2,048 samples, in decibels down to -60."""
    return 20 * np.log10(wave[: wave.size // 2048 * 2048].reshape(-1, 2048).std(axis=1) + 1e-3)
