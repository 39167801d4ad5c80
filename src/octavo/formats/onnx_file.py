"""Parse an ONNX file without letting protobuf copy its weights.

Protobuf would hold the file's bytes, the parsed message and each array at once. So the wire format
is walked down to the initializers' `raw_data`, and each large one is read into a buffer of its own.
"""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from octavo.dtypes.elements import Array
from octavo.errors import InvalidModelError, UnsupportedError
from octavo.files import refuse_pointer
from octavo.formats.onnx_external import ModelFiles, Place, read_bytes
from octavo.formats.onnx_protobuf import GraphProto, ModelProto, TensorProto
from octavo.formats.onnx_wire import DELIMITED, FIXED_WIDTHS, VARINT

LARGE_BYTES = 1024
_ORT_IDENTIFIER = b"ORTM"  # A FlatBuffers file has it after the offset of its root.
_MODEL_FIELDS = ModelProto.DESCRIPTOR.fields_by_number


def parse(source: Path | bytes, files: ModelFiles) -> tuple[ModelProto, dict[int, Array]]:
    """Return the model, and by position the bytes that were taken out of its initializers."""
    if isinstance(source, bytes):
        return _Splitter(io.BytesIO(source), "the model", files).split()
    with files.opened(source, "the model file") as file:
        return _Splitter(file, f'"{source}"', files).split()


def locate(source: Path | bytes, files: ModelFiles) -> ModelProto:
    """Return the model. Large initializers in a file are not read: they name it as external
    data."""
    if isinstance(source, bytes):
        model, weights = parse(source, files)
        for position in list(weights):
            model.graph.initializer[position].raw_data = weights.pop(position).tobytes()
        return model
    with files.opened(source, "the model file") as file:
        locator = _Locator(file, f'"{source}"', files)
        model, _ = locator.split()
    for position, (offset, length) in locator.places.items():
        tensor = model.graph.initializer[position]
        if tensor.data_location != TensorProto.EXTERNAL:
            place_externally(tensor, source.name, offset, length)
    return model


def place_externally(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    """Say where a tensor's bytes are. onnx's own function wants them in the message first."""
    tensor.data_location = TensorProto.EXTERNAL
    for key, entry in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(entry))


def field_header(number: int, length: int) -> bytes:
    """Return what comes before the contents of a field of bytes, or of a message."""
    return _encoded(number * 8 + DELIMITED) + _encoded(length)


class _Splitter:
    def __init__(self, file: BinaryIO, label: str, files: ModelFiles) -> None:
        self.file, self.files = file, files
        self.label = label
        self.size = file.seek(0, os.SEEK_END)
        self.weights: dict[int, Array] = {}
        self.position = -1

    def split(self) -> tuple[ModelProto, dict[int, Array]]:
        if not self.size:
            raise InvalidModelError(f"{self.label} is empty")
        refuse_pointer(self.file, self.label)
        self.file.seek(0)
        start = self.file.read(8)
        if start[4:] == _ORT_IDENTIFIER:
            raise UnsupportedError(
                f"{self.label} is in ONNX Runtime's own .ort format, which octavo does not read; "
                "open the .onnx file that it was converted from"
            )
        if (key := start[0]) < 0x80 and key >> 3 not in _MODEL_FIELDS:
            raise self.malformed()
        self.file.seek(0)
        try:
            rest = self.rewrite(self.size, ModelProto.GRAPH_FIELD_NUMBER, self.graph)
            model = ModelProto.FromString(rest)
        except DecodeError as error:
            raise self.malformed(f" ({error})") from error
        if not model.HasField("graph"):
            raise self.malformed(" (it has no graph)")
        return model, self.weights

    def graph(self, end: int) -> bytes:
        return self.rewrite(end, GraphProto.INITIALIZER_FIELD_NUMBER, self.initializer)

    def initializer(self, end: int) -> bytes:
        self.position += 1
        if (length := end - self.file.tell()) < LARGE_BYTES:
            return self.file.read(length)
        return self.rewrite(end, TensorProto.RAW_DATA_FIELD_NUMBER, self.raw_data)

    def raw_data(self, end: int) -> bytes:
        place = Place(None, self.file.tell(), end - self.file.tell())
        self.weights[self.position] = read_bytes(self.file, place.length, self.label)
        self.files.trace(self.weights[self.position], place)
        return b""

    def rewrite(self, end: int, number: int, replace: Callable[[int], bytes]) -> bytes:
        """Copy a message, with `replace` giving the contents of each field that has this number."""
        parts = []
        while self.file.tell() < end:
            key = self.varint()
            parts.append(_encoded(key))
            field, kind = divmod(key, 8)
            if kind == VARINT:
                parts.append(_encoded(self.varint()))
                continue
            if kind != DELIMITED and kind not in FIXED_WIDTHS:
                raise self.malformed()
            length = self.varint() if kind == DELIMITED else FIXED_WIDTHS[kind]
            stop = self.file.tell() + length
            if stop > end:
                raise self.truncated() if replace == self.graph else self.malformed()
            wanted = kind == DELIMITED and field == number
            contents = replace(stop) if wanted else self.file.read(length)
            parts += [_encoded(len(contents)), contents] if kind == DELIMITED else [contents]
        if self.file.tell() != end:
            raise self.malformed()
        return b"".join(parts)

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            if not (byte := self.file.read(1)):
                raise self.truncated()
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise self.malformed()

    def truncated(self) -> InvalidModelError:
        return InvalidModelError(
            f"{self.label} is truncated, or is not an ONNX model: it ends in the middle of a "
            f"field after {self.size:,} bytes; download or copy it again"
        )

    def malformed(self, detail: str = "") -> InvalidModelError:
        return InvalidModelError(f"{self.label} is not an ONNX model, or is damaged{detail}")


class _Locator(_Splitter):
    def __init__(self, file: BinaryIO, label: str, files: ModelFiles) -> None:
        super().__init__(file, label, files)
        self.places: dict[int, tuple[int, int]] = {}

    def raw_data(self, end: int) -> bytes:
        self.places[self.position] = self.file.tell(), end - self.file.tell()
        self.file.seek(end)
        return b""


def _encoded(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)
