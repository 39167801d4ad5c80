"""Open an ONNX model that was seen before, without parsing it.

The code cache keeps its outline: the graph as a `.octavo` file describes it, and for each constant
the place in the model's files that has its bytes. So neither protobuf nor the operators are
imported. An outline is found by the digest of the model's file, and that by the file's stamp.
"""

from __future__ import annotations

import io
import json
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from octavo.dtypes.bit_fields import BITS, pack_bits
from octavo.dtypes.elements import Array, name_of
from octavo.errors import InvalidModelError, UnsupportedError
from octavo.formats.container import Entry, compact_json, stored_bytes
from octavo.formats.file_facts import DigestInProgress
from octavo.formats.octavo_file import Identity, Stored, build_model, describe, identity_of
from octavo.formats.onnx_external import ModelFiles, Place, read_bytes
from octavo.formats.onnx_wire import tensor_contents
from octavo.graph.model import Model
from octavo.jit import cache, targets

# A constant that the file spells in another way, as varints, is kept in the outline up to this
# size. A model with a larger one has no outline, since the cache holds no weights.
_MAX_KEPT_BYTES = 2048
_LARGEST_OUTLINE = cache.LIMIT_BYTES // 16


def open_onnx(source: bytes | None, files: ModelFiles) -> tuple[Model, Identity]:
    """Read the model in `source`, or else the one at `files.path`."""
    with ExitStack() as stack:
        file: BinaryIO = io.BytesIO(source or b"")
        if files.path:
            file = stack.enter_context(files.opened(files.path, "the model file"))
        # Another core hashes a file meanwhile, unless there may be an outline to look for.
        size_key, digest = (
            _key(f"outlined size {file.seek(0, io.SEEK_END)}"),
            DigestInProgress(file),
        )
        entry = cache.read(size_key) and cache.read(_key(digest.result()))
        if entry and (known := _follow(json.loads(entry), file, files, stack)):
            if files.on_demand:
                files.on_demand.enter_context(stack.pop_all())
            return known
        stack.enter_context(digest)
        from octavo.formats.onnx_reader import read_onnx

        model = read_onnx(files.path or source or b"", files)
        description, arrays, values = describe(model)
        has_other_files = bool(files.found)
        identity = (
            identity_of(description, arrays, values)
            if has_other_files
            else Identity(digest.result(), values)
        )
        digest.result()  # The file is not to be moved in while it is hashed.
        outline = None
        with suppress(UnsupportedError):
            outline = _outline(description, arrays, identity.digest, file, files)
    if outline and len(outline) <= _LARGEST_OUTLINE:  # Only now is the file known to be unchanged.
        cache.write(_key(digest.result()), outline)
        cache.write(size_key, b"yes")
    return model, identity


def _key(question: str) -> str:
    return cache.key_of(f"outline {question}", targets.named("generic"), cache.COMPILER)


def _outline(
    description: Any, arrays: Mapping[str, Array], digest: str, file: BinaryIO, files: ModelFiles
) -> bytes:
    if not files.is_settled:
        raise UnsupportedError("the external data may change without a new stamp")
    traced = {name: files.place_of(array) for name, array in arrays.items()}
    taken = {place.offset for place in traced.values() if place and place.location is None}
    has_lost_weights = any(x.nbytes > _MAX_KEPT_BYTES and not traced[n] for n, x in arrays.items())
    offsets = tensor_contents(file, taken) if has_lost_weights else {}
    tensors = {}
    for name, array in arrays.items():
        dtype, place = name_of(array.dtype), traced[name]
        if place is None:
            flat = stored_bytes(array)
            contents = (pack_bits(flat, BITS[dtype]) if BITS[dtype] < 8 else flat).tobytes()
            if contents in offsets:
                place = Place(None, offsets[contents], len(contents))
            elif len(contents) > _MAX_KEPT_BYTES:
                raise UnsupportedError("a weight is not in the file as it is in memory")
        tensors[name] = dtype, array.shape, place or contents.hex()
    external = {location: files.stamps[path] for location, path in files.found.items()}
    return compact_json([digest, external, tensors, description]).encode()


def _follow(
    outline: Any, file: BinaryIO, files: ModelFiles, stack: ExitStack
) -> tuple[Model, Identity] | None:
    """Return None if the external data is not what the outline was made from. The model is whole
    once `stack` has been closed."""
    digest, external, tensors, description = outline
    streams: dict[str | None, BinaryIO] = {None: file}
    paths: dict[str | None, Path | None] = {None: files.path}
    for location, stamp in external.items():
        try:
            path = paths[location] = files.find({"location": location}, "")
            streams[location] = stack.enter_context(files.opened(path, "the external data file"))
        except (InvalidModelError, OSError):  # Reading the model will say which tensor it is.
            return None
        if list(files.stamps[path]) != stamp:
            return None

    unread = stack.enter_context(_read_at_the_end())

    def read(place: Place, briefly: bool) -> Array:
        """A plan that is made from these bytes will be cached, so they must be the digest's."""
        stream, path = streams[place.location], paths[place.location]
        stream.seek(place.offset)
        try:
            return read_bytes(stream, place.length, "the model", briefly=briefly)
        finally:
            if path:
                files.refuse_change(path, stream, "the model file")

    def entry(dtype: str, shape: list[int], place: Any) -> Stored:
        if isinstance(place, str):
            return Entry(dtype, tuple(shape), BITS[dtype], memoryview(bytes.fromhex(place)))
        unread.add(weight := _Weight(dtype, tuple(shape), partial(read, Place(*place))))
        return weight

    model, values = build_model(description, {name: entry(*x) for name, x in tensors.items()})
    return model, Identity(digest, values)


class _Weight:
    """A constant that is read whenever it is used and not in memory, until it is told to `stay`."""

    def __init__(self, dtype: str, shape: tuple[int, ...], read: Callable[[bool], Array]) -> None:
        self.dtype, self.shape, self._read = dtype, shape, read
        self._in_memory: Callable[[], Array | None] = lambda: None

    def array(self) -> Array:
        data = self._contents(briefly=True).data
        return Entry(self.dtype, self.shape, BITS[self.dtype], data).array()

    def stay(self) -> None:
        contents = self._contents(briefly=False)
        self._read = lambda briefly: contents

    def _contents(self, *, briefly: bool) -> Array:
        if (contents := self._in_memory()) is None:
            self._in_memory = weakref.ref(contents := self._read(briefly))
        return contents


@contextmanager
def _read_at_the_end() -> Iterator[weakref.WeakSet[_Weight]]:
    """A weight that has given way to its packed form is gone from the set by then."""
    yield (weights := weakref.WeakSet[_Weight]())
    for weight in weights:
        weight.stay()
