"""Write an ONNX file, holding one constant in memory at a time."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from octavo.dtypes.bit_fields import BITS, pack_bits
from octavo.dtypes.elements import name_of, to_onnx
from octavo.files import refuse_overwrite, replacing
from octavo.formats.container import stored_bytes
from octavo.formats.onnx_document import Document
from octavo.formats.onnx_file import LARGE_BYTES, field_header, place_externally
from octavo.formats.onnx_messages import model_message
from octavo.formats.onnx_tensors import stored_size
from octavo.graph.nodes import Value

# Protobuf cannot parse a message of 2 GiB.
LARGEST_MESSAGE = 2**31 - 2**20
# Data that starts on a page boundary can be mapped.
_ALIGNMENT = 4096


def write_onnx(document: Document, path: Path) -> list[Path]:
    """Return the files written: `path`, and `path.data` if the model is too large for one."""
    proto, constants = model_message(document.model, document.opsets)
    large = {name: value for name, value in constants.items() if _is_large(value)}
    proto.graph.initializer.extend(
        numpy_helper.from_array(value.constant, name)
        for name, value in constants.items()
        if name not in large
    )
    tensors = {
        name: TensorProto(name=name, dims=map(int, value.shape), data_type=to_onnx(value.dtype))
        for name, value in large.items()
    }
    headers = {name: _inline_header(tensors[name], _size(value)) for name, value in large.items()}
    inline_bytes = sum(len(headers[name]) + _size(value) for name, value in large.items())
    data_path = path.with_name(f"{path.name}.data")
    refuse_overwrite(path, document.files)
    with ExitStack() as stack:
        file = stack.enter_context(replacing(path))
        if proto.ByteSize() + inline_bytes > LARGEST_MESSAGE:
            refuse_overwrite(data_path, document.files)
            data = stack.enter_context(replacing(data_path))
            for name, value in large.items():
                data.write(bytes(-data.tell() % _ALIGNMENT))
                place_externally(tensors[name], data_path.name, data.tell(), _size(value))
                data.write(_contents(value))
            proto.graph.initializer.extend(tensors.values())
            file.write(proto.SerializeToString())
            return [path, data_path]
        file.writelines(_opening(proto, inline_bytes))
        for name, value in large.items():
            file.write(headers[name])
            file.write(_contents(value))
    return [path]


def _opening(proto: ModelProto, inline_bytes: int) -> Iterator[bytes]:
    """Yield the model with its graph last, and with room at the end of that for more fields."""
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    yield proto.SerializeToString()
    yield field_header(ModelProto.GRAPH_FIELD_NUMBER, len(graph) + inline_bytes)
    yield graph


def _inline_header(tensor: TensorProto, size: int) -> bytes:
    """Return all of a graph's initializer field that comes before the raw data."""
    start = tensor.SerializeToString() + field_header(TensorProto.RAW_DATA_FIELD_NUMBER, size)
    return field_header(GraphProto.INITIALIZER_FIELD_NUMBER, len(start) + size) + start


def _size(value: Value) -> int:
    return stored_size(value.dtype, math.prod(map(int, value.shape)))


def _is_large(value: Value) -> bool:
    return not value.dtype.hasobject and _size(value) >= LARGE_BYTES


def _contents(value: Value) -> memoryview:
    stored, bits = stored_bytes(value.constant), BITS[name_of(value.dtype)]
    return (pack_bits(stored, bits) if bits < 8 else stored).data
