"""Read the models that are quantized or compared."""

from __future__ import annotations

import os
from pathlib import Path

from octavo.errors import InvalidValueError
from octavo.files import opened
from octavo.formats.container import is_container
from octavo.formats.onnx_document import Document, read_document
from octavo.formats.onnx_reader import Source
from octavo.graph.model import Model
from octavo.session.hub import find_model_file
from octavo.session.sources import load


def read_float_model(source: Source) -> Document:
    if _is_packed(source := _found(source)):
        raise InvalidValueError(
            f"{name_of(source)} is a .octavo file; give the float model as the ONNX file that it "
            "was packed from"
        )
    return read_document(source)


def read_either(source: Source) -> tuple[Model, int]:
    """Return a model of either format, and its size."""
    if not _is_packed(source := _found(source)):
        document = read_document(source)
        return document.model, document.bytes
    size = len(source) if isinstance(source, bytes) else Path(str(source)).stat().st_size
    return load(source).model, size


def files_of(source: Source) -> tuple[Path, ...]:
    """Return all the files that a model of either format is read from."""
    source = _found(source)
    return (Path(str(source)),) if _is_packed(source) else read_document(source).files


def name_of(source: Source) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "a model in memory"


def _found(source: Source) -> Source:
    """A folder or a name on the Hub stands for the model in it."""
    return find_model_file(source) if isinstance(source, str | os.PathLike) else source


def _is_packed(source: Source) -> bool:
    if isinstance(source, str | os.PathLike):
        with opened(source, "the model file") as file:
            source = file.read(9)
    return isinstance(source, bytes) and is_container(source[:9])
