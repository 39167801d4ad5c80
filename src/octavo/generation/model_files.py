"""Find a model, its tokenizer and their configuration: on disk, or on the Hugging Face Hub."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from octavo.errors import (
    InvalidModelError,
    UnsupportedError,
)
from octavo.files import FilePath, opened
from octavo.session.hub import find_model_file, located

_SIDE_FILES = (
    *("config.json", "generation_config.json", "genai_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)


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
            found = {} if (text := self.text(name)) is None else json.loads(text)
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
    path = find_model_file(source, _SIDE_FILES)
    # A repository keeps its ONNX files in a folder, and the others above it.
    above = [path.parent.parent] if path.absolute().parent.name == "onnx" else []
    return path, SideFiles(path.parent, *above)


def find_tokenizer(source: FilePath) -> tuple[Path, SideFiles]:
    path = located(source, "tokenizer", _SIDE_FILES, with_model=False)
    path = path / "tokenizer.json" if path.is_dir() else path
    return path, SideFiles(path.parent)
