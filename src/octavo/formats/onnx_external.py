"""The files that hold an ONNX model's external data."""

import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidModelError
from octavo.files import Stamp, opened, refuse_change, refuse_pointer, stamp_of
from octavo.formats.file_facts import settled_stamp
from octavo.runtime.huge_pages import returnable_memory

# huggingface_hub marks the folder in which all the repositories of a cache share their files.
_SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"


def read_bytes(file: BinaryIO, count: int, label: str, *, briefly: bool = False) -> Array:
    """Bytes that are needed only `briefly` take memory that the next ones can use again."""
    buffer = np.empty(count, np.uint8) if briefly else returnable_memory(count)
    if file.readinto(buffer) != count:  # type: ignore[attr-defined]
        raise InvalidModelError(f"{label} is truncated; download or copy it again")
    return buffer


class Place(NamedTuple):
    """Where a tensor's bytes are: in an external data file, or with no `location` in the model."""

    location: str | None
    offset: int
    length: int


class ModelFiles:
    """The files that one model is read from: its own, if it has a `path`, and its external data.

    A model in memory has external data only if it is given a `folder`. Each file must stay as it
    first was for as long as it is read from, so that no model is a mix of two versions.
    """

    def __init__(self, path: Path | None = None, folder: Path | None = None) -> None:
        self.path, self.folder = path, path.parent if path else folder
        self.stamps: dict[Path, Stamp] = {}
        self._by_name: dict[Path, Stamp] = {}  # A link may come to lead elsewhere.
        self.found: dict[str, Path] = {}
        self.is_settled = True  # Whether any change to the external data will change its stamps.
        self._places: dict[int, tuple[weakref.ref[Array], Place]] = {}
        # While this is set, weights may be read only when they are used. It ends with their files.
        self.on_demand: ExitStack | None = None

    @contextmanager
    def reading_on_demand(self) -> Iterator[None]:
        """Open a model and pack its weights in this block, so that the originals are never in
        memory all at once. Those that are still wanted at its end are read then."""
        try:
            with ExitStack() as self.on_demand:
                yield
        finally:
            self.on_demand = None

    def trace(self, array: Array, place: Place | None) -> None:
        """Note where an array was read from, without keeping it alive."""
        if place:
            self._places[id(array)] = weakref.ref(array), place

    def place_of(self, array: Array) -> Place | None:
        traced = self._places.get(id(array))
        return traced[1] if traced and traced[0]() is array else None

    @contextmanager
    def opened(self, path: Path, role: str) -> Iterator[BinaryIO]:
        with opened(path, role) as file:
            stamp = stamp_of(file.fileno())
            refuse_change(self.stamps.setdefault(path.resolve(), stamp), stamp, f'{role} "{path}"')
            self._by_name.setdefault(path, stamp)
            self.refuse_change(path, file, role)
            yield file

    def refuse_change(self, path: Path, file: BinaryIO, role: str) -> None:
        """Raise unless an open file is as it was when that path was first opened."""
        refuse_change(self._by_name[path], stamp_of(file.fileno()), f'{role} "{path}"')

    def read(self, fields: Mapping[str, str], needed: int, name: str) -> Array:
        """Return the bytes of the tensor `name`, whose `external_data` has these fields."""
        label = _label(fields, name)
        path = self.find(fields, name)
        try:
            offset, length = int(fields.get("offset", 0)), int(fields.get("length", needed))
        except (ValueError, TypeError) as error:
            raise InvalidModelError(f"{label} is refused: {error}") from error
        if offset < 0 or length not in (0, needed):
            raise InvalidModelError(
                f"{label} has offset {offset:,} and length {length:,}, "
                f"but the tensor takes {needed:,} bytes"
            )
        with self.opened(path, "the external data file") as file:
            refuse_pointer(file, label)
            if offset + needed > (size := file.seek(0, os.SEEK_END)):
                raise InvalidModelError(
                    f"{label} is truncated: the tensor ends at byte {offset + needed:,}, "
                    f"but the file has {size:,}; download or copy it again"
                )
            file.seek(offset)
            contents = read_bytes(file, needed, label)
        self.trace(contents, Place(fields.get("location", ""), offset, needed))
        return contents

    def find(self, fields: Mapping[str, str], name: str) -> Path:
        """Return the file that a tensor names, unless that lets a model read unrelated files."""
        if self.folder is None:
            raise InvalidModelError(
                f"{_label(fields, name)} cannot be found from a model in memory; "
                "open the model by its path"
            )
        if (location := fields.get("location", "")) not in self.found:
            try:
                self.found[location] = _inside(self.folder, self.path, Path(location))
            except (ValueError, TypeError, RuntimeError, OSError) as error:
                raise InvalidModelError(f"{_label(fields, name)} is refused: {error}") from error
            self.is_settled &= settled_stamp(self.found[location]) is not None
        return self.found[location]


def _label(fields: Mapping[str, str], name: str) -> str:
    return f'the external data "{fields.get("location", "")}" of tensor "{name}"'


def _inside(folder: Path, model: Path | None, location: Path) -> Path:
    """A link in the folder may also lead to where the model really is, or into its Hub cache."""
    folder = folder.resolve()
    named = folder / location
    path = named.resolve()
    linked_from_folder = named.parent.resolve().is_relative_to(folder) or ".." not in location.parts
    beside_model = model is not None and path.is_relative_to(model.resolve().parent)
    allowed = path.is_relative_to(folder) or (
        linked_from_folder and (beside_model or _is_hub_blob(named, path))
    )
    if location.anchor or not allowed:
        raise ValueError("it must be a relative path that stays inside the model's folder")
    if path.exists() and not path.is_file():
        raise ValueError("it is not a regular file")
    return path


def _is_hub_blob(link: Path, path: Path) -> bool:
    """Whether a link in CACHE/REPOSITORY/snapshots leads to a file in CACHE/REPOSITORY/blobs, or
    by way of a link there to one in CACHE/blobs/XX."""
    if not link.is_symlink():
        return False
    blobs = (link.parent / link.readlink()).parent.resolve()
    if blobs.name != "blobs" or blobs.with_name("snapshots") not in link.parent.resolve().parents:
        return False
    shared = blobs.parent.parent / "blobs"
    return path.parent == blobs or (
        path.parent.parent == shared and (shared / _SHARED_BLOBS_MARKER).is_file()
    )
