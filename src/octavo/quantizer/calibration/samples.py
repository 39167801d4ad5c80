"""Feeds that can be walked many times, with only one of them in memory."""

from __future__ import annotations

import os
import pickle
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from octavo.errors import InvalidTypeError, InvalidValueError
from octavo.files import FilePath
from octavo.formats.npz import read_feed_rows
from octavo.graph.model import Port
from octavo.ops.core.interpreter import blaming
from octavo.quantizer.calibration.tokens import as_batches, completed, needed_ports, token_port
from octavo.quantizer.running import Feeds
from octavo.session.feeds import accepted, check_names

# A model is measured on batches as they are given, up to this size.
LARGEST_BATCH = 32

SampleSource: TypeAlias = (
    "FilePath | Feeds | Iterable[Feeds | FilePath | np.ndarray[Any, Any] | list[int]]"
)


class Spool(Sequence[Any]):
    """A list that is kept in a nameless temporary file, which goes when `stack` closes."""

    def __init__(self, stack: ExitStack, items: Iterable[Any] = ()) -> None:
        self._file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._offsets: list[int] = []
        for item in items:
            self.append(item)

    def append(self, item: Any) -> None:
        self._offsets.append(self._file.seek(0, os.SEEK_END))
        pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, position: Any) -> Any:
        self._file.seek(self._offsets[position])
        return pickle.load(self._file)


class Selection(Sequence[Feeds]):
    def __init__(self, samples: Sequence[Feeds], positions: Sequence[int]) -> None:
        self._samples, self._positions = samples, positions

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, position: Any) -> Any:
        return self._samples[self._positions[position]]


def spread(samples: Sequence[Feeds], max_count: int) -> Selection:
    """Return up to this many samples, evenly spaced."""
    count = min(max_count, len(samples))
    return Selection(samples, [i * len(samples) // count for i in range(count)])


def hold_out(samples: Sequence[Feeds]) -> tuple[Sequence[Feeds], Sequence[Feeds] | None]:
    """Return samples to calibrate on, and others to measure on if there are enough for both."""
    if len(samples) < 16:
        return samples, None
    # Samples often repeat in some order, so a fixed stride could hold out a whole kind of them.
    order = np.random.default_rng(0).permutation(len(samples)).tolist()
    count = min(64, max(4, len(samples) // 5))
    return Selection(samples, sorted(order[count:])), Selection(samples, sorted(order[:count]))


def read_samples(
    source: SampleSource | None, ports: Sequence[Port], stack: ExitStack, batch: int
) -> Sequence[Feeds]:
    """Check every sample against the model's inputs, and cut up any larger than `batch`."""
    if source is None:
        return []

    def in_file(path: Path) -> Iterator[Feeds]:
        names = _names_in(path)
        held = ports if len(names) >= len(ports) else needed_ports(ports, names)

        def is_stacked(feeds: Feeds) -> bool:
            pieces = _pieces(feeds, held, batch)
            is_text = all(np.ndim(x) == 1 for x in feeds.values()) and token_port(held)
            return bool(pieces) and len(pieces) == len(feeds[held[0].name]) and not is_text

        return read_feed_rows(path, held, is_stacked)

    def checked(source: SampleSource) -> Iterator[Feeds]:
        for number, item in enumerate(_items(source)):
            label = f"sample {number}"
            parts: Iterable[Any] = [item]
            if isinstance(item, str | os.PathLike):
                label, parts = str(item), in_file(Path(item))
            elif isinstance(item, np.ndarray | list) and len(needed := needed_ports(ports)) == 1:
                parts = [{needed[0].name: item}]
            for part in parts:
                with blaming(label):
                    given = part if isinstance(part, Mapping) else ()
                    held = needed_ports(ports, given)
                    check_names(part, held, ports)
                    batches = (
                        x for feeds in as_batches(part, ports) for x in split(feeds, held, batch)
                    )
                    for one in (completed(feeds, ports) for feeds in batches):
                        check_names(one, ports, ())
                        yield {port.name: accepted(one.get(port.name), port) for port in ports}

    if not (samples := Spool(stack, checked(source))):
        raise InvalidValueError("there are no samples; give at least one")
    return samples


def split(feeds: Feeds, ports: Sequence[Port], batch: int) -> Iterator[Feeds]:
    """Yield the samples that are stacked in some feeds, in batches of at most this many."""
    for piece in _pieces(feeds, ports, batch) or [None]:
        yield feeds if piece is None else {name: x[piece] for name, x in feeds.items()}


def sample_files(source: SampleSource | None) -> list[FilePath]:
    """Return the files that samples are read from, as far as that does not use up an iterator."""
    items = _items(source) if isinstance(source, str | os.PathLike | list | tuple) else ()
    return [item for item in items if isinstance(item, str | os.PathLike)]


def _names_in(path: Path) -> list[str]:
    """Return the names of an `.npz` file's arrays. Reading the file reports any fault in it."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]
    return []


def _items(source: SampleSource) -> Iterable[Any]:
    if isinstance(source, str | os.PathLike) and Path(source).is_dir():
        # macOS leaves a hidden `._` twin of each file in archives and on foreign disks.
        if files := sorted(Path(source).glob("[!.]*.[nN][pP][zZyY]")):
            return files
        raise InvalidValueError(f'the folder "{source}" has no .npz or .npy files')
    if isinstance(source, str | os.PathLike | Mapping | np.ndarray):
        return [source]
    if isinstance(source, list) and source and isinstance(source[0], int):  # One text's ids.
        return [source]
    if hasattr(source, "get_next"):  # ONNX Runtime's CalibrationDataReader.
        return iter(source.get_next, None)
    if not isinstance(source, Iterable):
        raise InvalidTypeError(
            f"samples are feeds, an .npz file or a folder of them, not {type(source).__name__}"
        )
    return source


def _pieces(feeds: Feeds, ports: Sequence[Port], batch: int) -> list[Any]:
    """Return the index of each sample, if several are stacked along a first axis: one that the
    model lacks, one where it takes only 1, or one that it calls a batch."""
    shapes = [getattr(feeds.get(port.name), "shape", ()) for port in ports]
    counts = {shape[:1] for shape in shapes}
    if len(counts) != 1 or () in counts or any(port.shape is None for port in ports):
        return []
    count, declared = min(counts.pop()), [port.shape or [] for port in ports]
    if all(len(shape) == len(sizes) + 1 for shape, sizes in zip(shapes, declared, strict=True)):
        return list(range(count))
    firsts = [sizes[0] if sizes else None for sizes in declared]
    if all(size == 1 or "batch" in str(size).lower() for size in firsts):
        step = 1 if 1 in firsts else batch
        return [slice(i, i + step) for i in range(0, count, step)]
    return []
