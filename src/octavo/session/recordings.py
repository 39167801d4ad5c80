"""The folder that `octavo exec --record` fills, `quantize` works on and `exec --models` reads.

    FOLDER/NAME-DIGEST/           one for each model, which only its owner may enter
        recording.json            the model's file name, and the digests of its files
        original/                 a copy of the model, with its external data
        samples/*.npz             feeds of real runs
        quantized.onnx            what `quantize` writes

A model is known by the contents of its files, so it does not matter where a program finds it, or
whether it opens it by its path or from bytes.
"""

from __future__ import annotations

import glob
import hashlib
import io
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from octavo.errors import InvalidModelError, InvalidValueError, MissingFileError, UnsupportedError
from octavo.files import FilePath, opened, replacing
from octavo.formats.file_facts import file_digest
from octavo.formats.onnx_external import ModelFiles

_MANIFEST = "recording.json"
_VERSION = 1


@dataclass(frozen=True)
class Recording:
    """One model of a recorded folder. `external` has the digest of each external data file."""

    folder: Path
    file_name: str
    digest: str
    external: Mapping[str, str]

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def model(self) -> Path:
        return self.folder / "original" / self.file_name

    @property
    def samples(self) -> Path:
        """The folder of the sample files, which is empty if the model never ran."""
        return self.folder / "samples"

    @property
    def quantized(self) -> Path:
        """Where the quantized model goes. Without this file, programs run the original."""
        return self.folder / "quantized.onnx"

    def sample_names(self) -> list[str]:
        return sorted(glob.glob("*.npz", root_dir=self.samples))  # noqa: PTH207 - Paths are slow.

    def sample_files(self) -> list[Path]:
        return [self.samples / name for name in self.sample_names()]


def recordings_in(folder: FilePath) -> list[Recording]:
    """Return a folder's models, of which there must be some."""
    if not Path(folder).is_dir():
        raise MissingFileError(f'the folder "{folder}" does not exist')
    if not (found := list(_recordings(Path(folder)))):
        raise InvalidValueError(
            f'the folder "{folder}" has no recorded models; fill it with `octavo exec --record`'
        )
    return found


def find_recording(folder: Path, contents: bytes | None, files: ModelFiles) -> Recording | None:
    """Look for the ONNX model in `contents`, or else for the one at `files.path`."""
    digest = _model_digest(contents, files)
    for recording in _recordings(folder):
        locations = recording.external
        if recording.digest == digest and _external_digests(locations, files) == locations:
            return recording
    return None


def add_recording(folder: Path, contents: bytes | None, files: ModelFiles) -> Recording:
    """Copy in a model that has been read through `files`. Other processes may be doing the same."""
    if recording := find_recording(folder, contents, files):
        return recording
    if any(".." in Path(location).parts for location in files.found):
        raise UnsupportedError('the location of its external data has ".." in it')
    file_name = files.path.name if files.path else "model.onnx"
    file_name = f"_{file_name}" if file_name in files.found and not files.path else file_name
    digest, external = _model_digest(contents, files), _external_digests(files.found, files)
    manifest = {"version": _VERSION, "file": file_name, "sha256": digest, "external": external}
    whole = hashlib.sha256(repr((digest, sorted(external.items()))).encode()).hexdigest()
    stem = re.sub(r"[^\w.-]", "_", Path(file_name).stem).lstrip(".")[:40]
    target = folder / f"{stem}-{whole[:12]}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", folder) as scratch:
        draft = Recording(Path(scratch, "draft"), file_name, digest, external)
        for part in (draft.folder, draft.model.parent, draft.samples):
            part.mkdir(mode=0o700)
        with _model_file(contents, files) as file:
            _copy(file, draft.model)
        for location, path in files.found.items():
            with files.opened(path, "the external data file") as file:
                _copy(file, draft.model.parent / location)
        _copy(io.BytesIO(json.dumps(manifest, indent=2).encode()), draft.folder / _MANIFEST)
        try:
            draft.folder.rename(target)
        except OSError:
            if not (target / _MANIFEST).exists():
                raise
    return _read_manifest(target / _MANIFEST)


def _recordings(folder: Path) -> Iterator[Recording]:
    return map(_read_manifest, sorted(folder.glob(f"[!.]*/{_MANIFEST}")))


def _read_manifest(path: Path) -> Recording:
    with opened(path, "the recording") as file:
        text = file.read()
    try:
        fields = json.loads(text)
        if fields["version"] > _VERSION:
            raise UnsupportedError(f'"{path}" was recorded by a newer octavo; upgrade this one')
        if Path(name := fields["file"]).name != name:
            raise ValueError("the model's name is a path")
        return Recording(path.parent, name, fields["sha256"], dict(fields["external"]))
    except (ValueError, TypeError, KeyError) as error:
        raise InvalidModelError(
            f'"{path}" is damaged ({error}); delete its folder and record again'
        ) from error


@contextmanager
def _model_file(contents: bytes | None, files: ModelFiles) -> Iterator[BinaryIO]:
    if files.path is None:
        yield io.BytesIO(contents or b"")
    else:
        with files.opened(files.path, "the model file") as file:
            yield file


def _model_digest(contents: bytes | None, files: ModelFiles) -> str:
    with _model_file(contents, files) as file:
        return file_digest(file)


def _external_digests(locations: Mapping[str, object], files: ModelFiles) -> dict[str, str]:
    """A file that cannot be read is left out."""
    digests = {}
    for location in list(locations):
        try:
            with files.opened(files.find({"location": location}, ""), "the data file") as file:
                digests[location] = file_digest(file)
        except (InvalidModelError, OSError):
            continue
    return digests


def _copy(source: BinaryIO, path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(path, private=True, sync=False) as file:
        shutil.copyfileobj(source, file)
