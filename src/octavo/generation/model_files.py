"""Find a model, its tokenizer and their configuration: on disk, or on the Hugging Face Hub."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from octavo.errors import (
    FileAccessError,
    InvalidModelError,
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
    UnsupportedError,
)
from octavo.files import FilePath, has_extension, opened

_SIDE_FILES = (
    *("config.json", "generation_config.json", "genai_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)
# What exporters call a decoder that has a KV cache, among their other files. The best come first.
_USUAL_NAMES = ("model.octavo", "model.onnx", "decoder_model_merged.onnx")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+))?")


@contextmanager
def needing_extra() -> Iterator[None]:
    """Import the libraries that only text generation uses."""
    try:
        yield
    except ImportError as error:
        raise UnsupportedError(
            f"text generation needs the package {error.name}; "
            'install octavo with its "generation" extra, as in pip install ".[generation]"'
        ) from error


class SideFiles:
    """The files that come with a model, each from the first folder that has it."""

    def __init__(self, *folders: Path) -> None:
        self.folders = folders

    def path(self, name: str) -> Path | None:
        return next((f / name for f in self.folders if (f / name).is_file()), None)

    def text(self, name: str) -> str | None:
        path = self.path(name)
        return None if path is None else read_text(path)

    def settings(self, name: str, *sections: str) -> dict[str, Any]:
        """Return a JSON object, or a section of it. It is empty if there is none."""
        try:
            found = json.loads(self.text(name) or "{}")
        except (ValueError, RecursionError) as error:
            raise InvalidModelError(f'"{self.path(name)}" is not valid JSON: {error}') from None
        for section in sections:
            found = found.get(section) if isinstance(found, dict) else None
        return found if isinstance(found, dict) else {}


def read_text(path: Path) -> str:
    with opened(path, "the file") as file:
        contents = file.read()
    try:
        return contents.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidModelError(f'"{path}" is not UTF-8 text: {error}') from None


def find_model(source: FilePath) -> tuple[Path, SideFiles]:
    """`source` is a file, a folder, or `owner/name` on the Hub, which a path in it may follow."""
    path = _local(source, "model", with_model=True)
    if path.is_dir():
        found = (p for depth in ("*", "onnx/*") for p in path.glob(depth))
        path /= _chosen_model([p.relative_to(path).as_posix() for p in found], source)
    # A repository keeps its ONNX files in a folder, and the others above it.
    above = [path.parent.parent] if path.absolute().parent.name == "onnx" else []
    return path, SideFiles(path.parent, *above)


def find_tokenizer(source: FilePath) -> tuple[Path, SideFiles]:
    path = _local(source, "tokenizer", with_model=False)
    path = path / "tokenizer.json" if path.is_dir() else path
    return path, SideFiles(path.parent)


def _local(source: FilePath, role: str, *, with_model: bool) -> Path:
    if not isinstance(source, str | os.PathLike):
        kind = type(source).__name__
        raise InvalidTypeError(f"the {role} must be a file, a folder or a Hub name, not {kind}")
    if os.path.exists(source):  # noqa: PTH110 (it says no to any path that is not valid)
        return Path(source).resolve() if Path(source).is_dir() else Path(source).absolute()
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    # A mistyped path should not be sent to the Hub.
    if not name or Path(name[1]).parent.is_dir() or has_extension(name[1], ".onnx", ".octavo"):
        raise MissingFileError(f'the {role} "{source}" does not exist')
    return _download(name[1], name[2] or "", with_model=with_model)


def _download(repository: str, inside: str, *, with_model: bool) -> Path:
    """Fetch one model of a repository and the files beside it, unless they are cached."""
    with needing_extra():
        from huggingface_hub import snapshot_download

    def fetch(patterns: list[str]) -> Path:
        try:
            return Path(snapshot_download(repository, allow_patterns=patterns))
        except Exception as error:  # These come from the Hub's client, or its HTTP library.
            raise FileAccessError(
                f'"{repository}" is not a file or folder here, and cannot be fetched from the '
                f"Hugging Face Hub: {error}"
            ) from error

    place = PurePosixPath(inside)
    folders = {place, place.parent, PurePosixPath()}
    root = fetch([str(folder / name) for folder in folders for name in _SIDE_FILES])
    if not with_model:
        return root / place
    if not has_extension(inside, ".onnx", ".octavo"):
        names = [
            p.relative_to(place) for p in _listing(repository, root) if p.is_relative_to(place)
        ]
        near = [str(p) for p in names if p.parts[:-1] in ((), ("onnx",))]
        place /= _chosen_model(near, f"{repository}/{inside}".rstrip("/"))
    # External data is called model.onnx.data or model.onnx_data, and may be in several parts.
    return fetch([f"{place}*"]) / place


def _listing(repository: str, snapshot: Path) -> list[PurePosixPath]:
    """List a repository's files or, with no connection, those that have been downloaded."""
    from huggingface_hub import list_repo_files

    try:
        return [*map(PurePosixPath, list_repo_files(repository))]
    except Exception:
        return [PurePosixPath(p.relative_to(snapshot).as_posix()) for p in snapshot.rglob("*")]


def _chosen_model(names: Sequence[str], source: FilePath) -> str:
    models = sorted(name for name in names if has_extension(name, ".onnx", ".octavo"))
    usual = [name for best in _USUAL_NAMES for name in (best, f"onnx/{best}") if name in models]
    if usual or len(models) == 1:
        return (usual or models)[0]
    if models:
        raise InvalidValueError(
            f'"{source}" has several models ({", ".join(models)}); '
            f'name one, as in "{source}/{models[0]}"'
        )
    raise MissingFileError(
        f'"{source}" has no .onnx or .octavo file in itself or in a folder "onnx"; name the folder '
        "that has one, or export one with python -m onnxruntime_genai.models.builder or optimum-cli"
    )
