"""A library's `.octavo` file: the model, and its plans' constants as the kernels read them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from octavo.dtypes.elements import Array
from octavo.export.glue.checksum import checksum_of
from octavo.formats.container import dump_container, read_container
from octavo.formats.octavo_file import dump_octavo
from octavo.graph.model import Model

_DIGEST_KEY = "octavo.sha256"


class WeightsFile(NamedTuple):
    """`offsets` has the position in the file of each plan's constants."""

    size: int
    checksum: list[int]
    offsets: list[list[int]]


def write_weights(model: Model, constants: Sequence[Sequence[Array]], path: Path) -> WeightsFile:
    """Most constants are the model's own entries, since loading them has packed its weights. Those
    that were folded, or are packed in a second way, are further entries that a session ignores."""
    plain = path.with_suffix(".plain")
    with plain.open("wb") as file:
        dump_octavo(model, file)
    names = _add_entries(plain, constants, path)
    plain.unlink()
    container = read_container(path)
    entries, start = json.loads(container.header), 8 + len(container.header)
    offsets = [[start + entries[name]["data_offsets"][0] for name in each] for each in names]
    contents = np.memmap(path, np.uint8, "r")
    return WeightsFile(contents.size, checksum_of(contents), offsets)


def raw_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _add_entries(source: Path, constants: Sequence[Sequence[Array]], path: Path) -> list[list[str]]:
    """Copy a model's file with the constants that it lacks, and return each constant's entry."""
    container = read_container(source)
    arrays = {name: entry.array() for name, entry in container.entries.items()}
    holders, digest = {}, hashlib.sha256()
    for name, entry in container.entries.items():
        holders[hashlib.sha256(entry.data).digest()] = name
        digest.update(entry.data)
    names: dict[int, str] = {}
    for array in {id(array): array for each in constants for array in each}.values():
        contents = raw_bytes(array)
        name = holders.setdefault(hashlib.sha256(contents.data).digest(), f"c{len(arrays)}")
        if name not in arrays:
            arrays[name] = contents
            digest.update(contents.data)
        names[id(array)] = name
    with path.open("wb") as file:
        metadata = container.metadata | {_DIGEST_KEY: digest.hexdigest()}
        dump_container(file, arrays, metadata, packed=False)
    return [[names[id(array)] for array in each] for each in constants]
