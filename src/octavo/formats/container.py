"""The safetensors container: named arrays of any dtype, each on a 64-byte boundary, and metadata.

The safetensors library reorders entries and aligns them to 8 bytes, so it cannot write these files.
It reads them. docs/file-format.md has the specification.
"""

from __future__ import annotations

import io
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from octavo.dtypes.bit_fields import BITS, pack_bits, packed_size, unpack_bits
from octavo.dtypes.elements import ANY, MAX_AXES, Array, element, name_of
from octavo.errors import InvalidModelError, InvalidTypeError, InvalidValueError, UnsupportedError
from octavo.files import FilePath, Stamp, opened, refuse_pointer, replacing, stamp_of
from octavo.formats.mapping import MappedFile, contents_of, unchanged

ALIGNMENT = 64
HEADER_LIMIT = 100_000_000  # The safetensors library's.

_PADDING = "__padding__"
_TYPES = "octavo.types"

# The types that every reader of safetensors knows. Any other is written as U8.
_WRITTEN = {
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{"bool": "BOOL", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
}
_READ = {code: name for name, code in _WRITTEN.items()} | {
    **{"C64": "complex64", "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
    **{"F6_E2M3": "float6_e2m3fn", "F6_E3M2": "float6_e3m2fn"},
}


class Entry(NamedTuple):
    """A stored tensor. `data` is its bytes in the mapping, with `bits` for each element."""

    dtype: str
    shape: tuple[int, ...]
    bits: int
    data: memoryview

    def array(self) -> Array:
        """Return a read-only view of the mapping, or a copy for strings and packed bits."""
        dtype, count = element(self.dtype), math.prod(self.shape)
        if dtype.hasobject:
            array = _strings(self.data, count)
        elif self.bits < 8:
            array = unpack_bits(np.frombuffer(self.data, np.uint8), self.bits)[:count].view(dtype)
        elif BITS[self.dtype] < 8 or dtype.kind == "b":
            codes = np.frombuffer(self.data, np.uint8)
            if codes.max(initial=0) >> (1 if dtype.kind == "b" else BITS[self.dtype]):
                raise InvalidModelError(
                    f"a stored tensor of {dtype} has bytes that are not {dtype}"
                )
            array = codes.view(dtype)
        else:
            array = np.frombuffer(self.data, dtype)
            array = array if array.flags.aligned else array.copy()
        array.flags.writeable = False
        return array.reshape(self.shape)


class Container(NamedTuple):
    """`header` is the file's JSON text, and `data` is all that follows it.

    Unless `mapped` is None, the entries are views of it, and each use of them must be bracketed.
    """

    entries: dict[str, Entry]
    metadata: dict[str, str]
    header: bytes
    data: memoryview
    mapped: MappedFile | None = None
    stamp: Stamp | None = None


def write_container(
    path: FilePath, arrays: Mapping[str, Array], metadata: Mapping[str, str]
) -> None:
    """Write a file atomically."""
    with replacing(path) as file:
        dump_container(file, arrays, metadata)


def dump_container(
    file: BinaryIO,
    arrays: Mapping[str, Array],
    metadata: Mapping[str, str],
    *,
    packed: bool = True,
) -> None:
    """Unless `packed`, a narrow element takes a byte, so that it can be used from a mapping."""
    entries: dict[str, Any] = {}
    types: dict[str, Any] = {}
    chunks: list[Array] = []
    end = 0

    def add(name: str, code: str, shape: tuple[int, ...], chunk: Array) -> None:
        nonlocal end
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": (end, end + chunk.nbytes)}
        chunks.append(chunk)
        end += chunk.nbytes

    for name, array in arrays.items():
        _check_entry(name, array)
        if gap := -end % ALIGNMENT:
            add(f"{_PADDING}{len(entries)}", "U8", (gap,), np.zeros(gap, np.uint8))
        if (dtype := name_of(array.dtype)) in _WRITTEN:
            add(name, _WRITTEN[dtype], array.shape, array)
        else:
            bits = BITS[dtype] if packed else max(8, BITS[dtype])
            types[name] = {"dtype": dtype, "shape": array.shape, "bits": bits}
            chunk = stored_bytes(array)
            chunk = pack_bits(chunk, bits) if bits < 8 else chunk
            add(name, "U8", chunk.shape, chunk)
    described = {**metadata, **({_TYPES: compact_json(types)} if types else {})}
    header = compact_json({"__metadata__": described, **entries}).encode()
    header += b" " * (-(8 + len(header)) % ALIGNMENT)
    if len(header) > HEADER_LIMIT:
        raise UnsupportedError(f"the header would take more than {HEADER_LIMIT:,} bytes")
    file.write(len(header).to_bytes(8, "little") + header)
    for chunk in chunks:
        file.write(stored_bytes(chunk).data)


def stored_bytes(array: Array) -> Array:
    """Return the little-endian bytes of the elements in order, with unused bits cleared."""
    if array.dtype.hasobject:
        return np.frombuffer(compact_json(array.reshape(-1).tolist()).encode(), np.uint8)
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if array.dtype.kind == "b":
        return np.minimum(flat, 1)
    return flat & (2**bits - 1) if (bits := BITS[name_of(array.dtype)]) < 8 else flat


def compact_json(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"), default=_text)


def read_container(source: FilePath | bytes | memoryview, role: str = "the file") -> Container:
    """Map a file, or take its contents, and check that the entries cover its data exactly."""
    if isinstance(source, bytes | memoryview):
        return _parse(role, memoryview(source))
    with opened(source, role) as file:
        label = f'{role} "{source}"'
        contents, mapped = contents_of(file, label)
        return _parse(label, contents)._replace(mapped=mapped, stamp=stamp_of(file.fileno()))


@contextmanager
def opened_container(source: FilePath | bytes) -> Iterator[Container]:
    """Yield a container to copy from, and raise afterwards if its file changed meanwhile."""
    container = read_container(source)
    with unchanged(container.mapped):
        yield container


def is_container(start: bytes) -> bool:
    """Whether a file's first nine bytes are those of a container. No ONNX model's are."""
    return start[4:9] == b"\0\0\0\0{"


def is_shape(sizes: Any) -> bool:
    """Whether something read from a file is a list of sizes that NumPy could give an array."""
    if type(sizes) is not list or len(sizes) > MAX_AXES:
        return False
    total = 1
    for size in sizes:
        if type(size) is not int or size < 0:
            return False
        total *= size or 1
    return total < 2**59


def _parse(label: str, contents: memoryview) -> Container:
    refuse_pointer(io.BytesIO(contents[:64]), label)
    if not is_container(bytes(contents[:9])):
        raise InvalidModelError(f"{label} is {'not a safetensors file' if contents else 'empty'}")
    if (length := int.from_bytes(contents[:8], "little")) > HEADER_LIMIT:
        raise InvalidModelError(f"{label} has a header of more than {HEADER_LIMIT:,} bytes")
    header, data = bytes(contents[8 : 8 + length]), contents[8 + length :]
    try:
        if len(header) < length:
            raise EOFError
        listed = json.loads(header.decode(), object_pairs_hook=_unique)
        metadata = listed.pop("__metadata__", None) or {}
        if type(metadata) is not dict or any(type(text) is not str for text in metadata.values()):
            raise ValueError("its metadata is not a map of strings")
        entries = _entries(listed, json.loads(metadata.pop(_TYPES, "{}")), data)
    except EOFError:
        raise InvalidModelError(
            f"{label} is truncated after {len(contents):,} bytes; download or copy it again"
        ) from None
    except KeyError as error:
        raise InvalidModelError(f"{label} is damaged: an entry lacks {error}") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidModelError(f"{label} is damaged: {error}") from error
    return Container(entries, metadata, header, data)


def _entries(listed: dict[str, Any], types: Any, data: memoryview) -> dict[str, Entry]:
    entries, spans = {}, []
    for name, fields in listed.items():
        start, end = fields["data_offsets"]
        if type(start) is not int or type(end) is not int or not 0 <= start <= end:
            raise ValueError(f"tensor {name!r} has offsets {start!r} and {end!r}")
        if (dtype := _READ.get(fields["dtype"])) is None:
            raise UnsupportedError(f"tensor {name!r} has the unknown dtype {fields['dtype']!r}")
        bits, shape = BITS[dtype], fields["shape"]
        _check_size(name, shape, bits, end - start)
        if name in types:
            dtype, shape, bits = (types[name][field] for field in ("dtype", "shape", "bits"))
            if dtype not in ANY or type(bits) is not int:
                raise ValueError(f"tensor {name!r} has the unknown dtype {dtype!r}")
            if bits not in (BITS[dtype], max(8, BITS[dtype])):
                raise ValueError(f"tensor {name!r} has {bits} bits for each {dtype}")
            _check_size(name, shape, bits, None if dtype == "object" else end - start)
        spans.append((start, end))
        if not name.startswith(_PADDING):
            entries[name] = Entry(dtype, tuple(shape), bits, data[start:end])
    covered = 0
    for start, end in sorted(spans):
        if start != covered:
            raise ValueError(f"its tensors overlap or leave a hole at byte {covered:,} of the data")
        covered = end
    if covered > len(data):
        raise EOFError
    if covered < len(data):
        raise ValueError(f"it has {len(data) - covered:,} bytes after its last tensor")
    return entries


def _check_size(name: str, shape: Any, bits: int, size: int | None) -> None:
    if not is_shape(shape):
        raise ValueError(f"tensor {name!r} has an impossible shape")
    if size is not None and size != (needed := packed_size(math.prod(shape), bits)):
        raise ValueError(f"tensor {name!r} holds {size:,} bytes, but its shape takes {needed:,}")


def _check_entry(name: str, array: Array) -> None:
    if not isinstance(name, str):
        raise InvalidTypeError(f"a tensor's name must be a str, not {type(name).__name__}")
    if name == "__metadata__" or name.startswith(_PADDING):
        raise InvalidValueError(f"the name {name!r} is reserved; choose another")
    if name != name.encode(errors="replace").decode():
        raise InvalidValueError(f"the name {name!r} is not valid Unicode")
    strings = array.dtype.hasobject and all(isinstance(item, str) for item in array.flat)
    if name_of(array.dtype) not in ANY or array.dtype.hasobject != strings:
        raise InvalidTypeError(f"tensor {name!r} is {array.dtype}, which cannot be saved")


def _text(item: Any) -> str:
    """Protobuf gives bytes for a name or a comment that is not UTF-8."""
    if not isinstance(item, bytes):
        raise UnsupportedError(f"{type(item).__name__} cannot be stored")
    return item.decode(errors="backslashreplace")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) != len(pairs):
        raise ValueError("its header has a name twice")
    return fields


def _strings(data: memoryview, count: int) -> Array:
    try:
        texts = json.loads(bytes(data))
    except (ValueError, RecursionError) as error:
        raise InvalidModelError(f"a stored tensor of strings is damaged: {error}") from error
    if type(texts) is not list or len(texts) != count or any(type(x) is not str for x in texts):
        raise InvalidModelError(f"a stored tensor of strings does not list {count:,} strings")
    return np.array(texts, object)
