"""Realistic inputs: running English text and photographs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image
from sklearn.datasets import load_sample_images
from tokenizers import Tokenizer

Feeds = dict[str, NDArray[Any]]

SEED = 0
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CENTRED = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
TEXT = (Path(__file__).parent / "sample.txt").read_text().splitlines()


def token_ids(repo: str, batch: int, length: int) -> NDArray[np.int64]:
    """Return rows of running English text, each starting at another sentence, unpadded."""
    tokenizer = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(length)
    rows = [" ".join(TEXT[2 * row :] + TEXT[: 2 * row]) for row in range(batch)]
    ids = np.array([tokenizer.encode(row).ids for row in rows], dtype=np.int64)
    if ids.shape != (batch, length):
        raise ValueError(f"the sample text is shorter than {length} tokens")
    return ids


def text_feeds(repo: str, batch: int, length: int, *, token_types: bool = True) -> Feeds:
    """Return the inputs of a BERT-like encoder."""
    ids = token_ids(repo, batch, length)
    feeds: Feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    if token_types:
        feeds["token_type_ids"] = np.zeros_like(ids)
    return feeds


def photos() -> list[Image.Image]:
    """Return the eight colour photographs that ship with scikit-image."""
    names = "chelsea coffee astronaut rocket hubble_deep_field immunohistochemistry retina"
    arrays = [getattr(skimage.data, name)() for name in names.split()]
    arrays.insert(2, skimage.data.stereo_motorcycle()[0])
    return [Image.fromarray(array) for array in arrays]


def other_photos() -> list[Image.Image]:
    """Return eight photographs that are not among `photos`, from scikit-learn and scikit-image."""
    names = ("camera", "coins", "moon", "clock", "brick", "grass")
    arrays = [*load_sample_images().images, *(getattr(skimage.data, name)() for name in names)]
    return [Image.fromarray(array).convert("RGB") for array in arrays]


def pixels(
    count: int,
    norm: tuple[Sequence[float], Sequence[float]] = IMAGENET,
    size: tuple[int, int] = (224, 224),
    *,
    augment: bool = False,
    sources: Sequence[Image.Image] = (),
) -> NDArray[np.float32]:
    """Return normalised NCHW centre crops, or seeded random crops and flips if `augment`."""
    rng = np.random.default_rng(SEED)
    sources = sources or photos()
    height, width = size
    crops = []
    for index in range(count):
        photo = sources[index % len(sources)]
        zoom, x, y = rng.uniform((0.4, 0, 0), 1, 3) if augment else (0.875, 0.5, 0.5)
        scale = zoom * min(photo.width / width, photo.height / height)
        left, top = x * (photo.width - scale * width), y * (photo.height - scale * height)
        box = (left, top, left + scale * width, top + scale * height)
        crop = np.asarray(photo.resize((width, height), Image.Resampling.BICUBIC, box))
        crops.append(crop[:, ::-1] if augment and rng.random() < 0.5 else crop)
    normalised = (np.stack(crops) / 255 - np.array(norm[0])) / np.array(norm[1])
    return np.ascontiguousarray(normalised.transpose(0, 3, 1, 2), dtype=np.float32)


def save_feeds(out: Path, label: str, feeds: Feeds) -> None:
    """Write one set of inputs."""
    np.savez(out / f"feeds_{label}.npz", allow_pickle=False, **feeds)
