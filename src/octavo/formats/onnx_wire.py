"""Find the tensors in an ONNX file, going by protobuf's wire format."""

import os
from collections.abc import Container, Iterator
from typing import BinaryIO

VARINT, DELIMITED = 0, 2
FIXED_WIDTHS = {1: 8, 5: 4}

# For each message, the numbers of the fields that lead to the elements of tensors. A tensor's are
# float_data, raw_data and double_data, all of which hold little-endian elements side by side.
_ROUTES = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {4: "", 9: "", 10: ""},
}


def tensor_contents(file: BinaryIO, skipped: Container[int]) -> dict[bytes, int]:
    """Return the elements of each tensor with their offset, but for those at `skipped` offsets.

    The file has been parsed before, so this does not check it.
    """
    found = {}
    waiting = [("model", 0, file.seek(0, os.SEEK_END))]
    while waiting:
        message, start, end = waiting.pop()
        if message:
            routes = _ROUTES[message]
            waiting += [(routes[n], a, b) for n, a, b in _fields(file, start, end) if n in routes]
        elif start not in skipped:
            file.seek(start)
            found[file.read(end - start)] = start
    return found


def _fields(file: BinaryIO, position: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Yield the number, start and end of each delimited field of a message."""
    while position < end:
        file.seek(position)
        head = file.read(20)  # Two varints.
        key, size = _varint(head, 0)
        if (kind := key & 7) in FIXED_WIDTHS:
            position += size + FIXED_WIDTHS[kind]
            continue
        value, size = _varint(head, size)
        position += size
        if kind == DELIMITED and position + value <= end:
            yield key >> 3, position, position + value
            position += value
        elif kind != VARINT or not size:
            return


def _varint(head: bytes, position: int) -> tuple[int, int]:
    """Return a varint, and the position after it."""
    value = shift = 0
    for byte in head[position:]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            break
    return value, position + shift // 7
