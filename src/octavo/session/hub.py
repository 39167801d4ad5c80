"""Find a model by the name of its file, of its folder, or on the Hugging Face Hub."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from octavo.errors import (
    FileAccessError,
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
    UnsupportedError,
)
from octavo.files import FilePath, has_extension

# What exporters call a decoder that has a KV cache, among their other files. The best come first.
_USUAL_NAMES = ("model.octavo", "model.onnx", "decoder_model_merged.onnx")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+))?")


def find_model_file(source: FilePath, side_files: Sequence[str] = ("config.json",)) -> Path:
    """`source` is a file, a folder, or `owner/name` on the Hub, which a path in it may follow.
    `side_files` name the others to fetch from there."""
    path = located(source, "model", side_files, with_model=True)
    if path.is_dir():
        found = (p for depth in ("*", "onnx/*") for p in path.glob(depth))
        path /= _chosen_model([p.relative_to(path).as_posix() for p in found], source)
    return path


def located(source: FilePath, role: str, side_files: Sequence[str], *, with_model: bool) -> Path:
    if not isinstance(source, str | os.PathLike):
        kind = type(source).__name__
        raise InvalidTypeError(f"the {role} must be a file, a folder or a Hub name, not {kind}")
    if os.path.exists(source):  # noqa: PTH110 (it says no to any path that is not valid)
        return Path(source).resolve() if Path(source).is_dir() else Path(source).absolute()
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    # A mistyped path should not be sent to the Hub.
    if not name or Path(name[1]).parent.is_dir() or has_extension(name[1], ".onnx", ".octavo"):
        raise MissingFileError(f'the {role} "{source}" does not exist')
    return _download(name[1], name[2] or "", side_files, with_model=with_model)


def _download(repository: str, inside: str, side_files: Sequence[str], *, with_model: bool) -> Path:
    """Fetch one model of a repository and the files beside it, unless they are cached."""
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise UnsupportedError(
            f'"{repository}" is not a file or folder here, and fetching it from the Hugging Face '
            "Hub needs a package; run pip install huggingface_hub"
        ) from error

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
    root = fetch([str(folder / name) for folder in folders for name in side_files])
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
