"""Open a model of either format, and pickle one."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from octavo.errors import ClosedError, InvalidModelError
from octavo.files import FilePath, opened
from octavo.formats.container import is_container
from octavo.formats.mapping import unchanged
from octavo.formats.octavo_file import Identity, dump_octavo, identify, read_octavo
from octavo.formats.onnx_external import ModelFiles
from octavo.formats.onnx_outline import open_onnx
from octavo.graph.model import Model
from octavo.graph.nodes import Value

if TYPE_CHECKING:
    from octavo.formats.onnx_reader import Source


class Reference(NamedTuple):
    """A `.octavo` file as it was when it was opened."""

    path: Path
    digest: str


class Loaded(NamedTuple):
    model: Model
    identity: Identity
    reference: Reference | None = None
    files: tuple[Path, ...] = ()

    def portable(self) -> Reference | bytes:
        """Return what loads this model in another process, which shares a file that is mapped."""
        if self.reference:
            return self.reference
        self.identity.confirm()
        contents = io.BytesIO()
        dump_octavo(self.model, contents)
        return contents.getvalue()


def model_files(source: object, data_folder: FilePath | None = None) -> ModelFiles:
    """A model in memory has its external data in `data_folder`."""
    if isinstance(source, str | os.PathLike):
        return ModelFiles(Path(source))
    return ModelFiles(folder=Path(data_folder) if data_folder else None)


def load(source: Source | Reference, files: ModelFiles | None = None) -> Loaded:
    """The format is told by the contents, whatever the file is called."""
    if isinstance(source, Reference):
        if (loaded := load(source.path)).identity.digest != source.digest:
            raise InvalidModelError(
                f'"{source.path}" has changed since the pickled session opened it; open it anew'
            )
        return loaded
    files = files or model_files(source)
    if isinstance(source, str | os.PathLike):
        with opened(source, "the model file") as file:
            start = file.read(9)
        if is_container(start):
            (model, identity), path = read_octavo(source), Path(source).absolute()
            return Loaded(model, identity, Reference(path, identity.digest), (path,))
        model, identity = open_onnx(None, files)
    elif isinstance(source, bytes | bytearray | memoryview):
        if is_container((contents := bytes(source))[:9]):
            return Loaded(*read_octavo(contents))
        model, identity = open_onnx(contents, files)
    else:
        from octavo.formats.onnx_reader import read_onnx

        identity = identify(model := read_onnx(source, files))
    return Loaded(model, identity, None, tuple(files.stamps))


@contextmanager
def loading(source: Source | Reference, files: ModelFiles | None = None) -> Iterator[Loaded]:
    """Load a model for a block that compiles it. Only afterwards is it free of an ONNX file."""
    with (files := files or model_files(source)).reading_on_demand():
        loaded = load(source, files)
        with unchanged(loaded.identity.mapped):
            yield loaded


def release(values: Iterable[Value]) -> None:
    """Free the weights now. A graph is full of cycles, and would hold them until a collection."""
    for value in values:
        value.load = value.load and refuse_closed


def refuse_closed() -> NoReturn:
    raise ClosedError("the session is closed; open a new one")
