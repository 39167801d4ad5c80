"""Storage for 4-bit integers: two in each byte, the first in the low half, as in ONNX."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from octavo.dtypes.elements import Array, Element
from octavo.dtypes.propagation import Move, axes_indexed
from octavo.errors import InvalidValueError

_NOTHING = np.empty(1, np.dtype([]))
# Finding an element by its position costs about as much as unpacking this many in a row.
_SCATTERED_COST = 16


class Nibbles:
    """A strided view of packed bytes. Elements go in and come out as int8 or uint8.

    `geometry` is an array whose elements have no size, and whose strides count nibbles. So NumPy
    works out each view, and slices share memory just as those of wider types do.
    """

    __slots__ = ("dtype", "geometry", "offset", "packed")

    def __init__(self, packed: Array, dtype: Element, geometry: Array, offset: int) -> None:
        self.packed, self.dtype, self.geometry, self.offset = packed, dtype, geometry, offset

    @classmethod
    def over(cls, packed: Array, dtype: Element, shape: tuple[int, ...]) -> Nibbles:
        """View a vector of bytes."""
        return cls(packed, dtype, _dense_geometry(shape), 0)

    @classmethod
    def pack(cls, values: Array) -> Nibbles:
        """Keep the low four bits of each element."""
        return cls.over(_joined(values), values.dtype, values.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.geometry.shape

    @property
    def ndim(self) -> int:
        return self.geometry.ndim

    @property
    def size(self) -> int:
        return self.geometry.size

    @property
    def strides(self) -> tuple[int, ...]:
        return self.geometry.strides

    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, _dense_geometry(self.shape).strides, strict=True)
        return not self.size or all(n == 1 or own == dense for n, own, dense in steps)

    def byte_rows(self) -> Array | None:
        """Return the bytes, if they hold these elements in order and each row is whole bytes."""
        if not self.ndim or self.shape[-1] % 2 or self.offset % 2 or not self.is_contiguous():
            return None
        whole = self.packed[self.offset // 2 :][: self.size // 2]
        return whole.reshape(*self.shape[:-1], self.shape[-1] // 2)

    def transpose(self, order: Any) -> Nibbles:
        return Nibbles(self.packed, self.dtype, self.geometry.transpose(order), self.offset)

    def copy(self) -> Nibbles:
        if (rows := self.byte_rows()) is None:
            return Nibbles.pack(self.unpack())
        return Nibbles.over(rows.flatten(), self.dtype, self.shape)

    def unpack(self) -> Array:
        if not self.size:
            return np.empty(self.shape, self.dtype)
        span = self.span()
        if _is_sparse(self.size, span):
            return self._read(self._positions(lambda x: x))
        elements = self._within(span, self._extended(_split(self.packed[span])))
        return np.asarray(elements, order="C")

    def select(self, move: Move) -> Nibbles:
        """Apply a NumPy view or index. The result shares memory if NumPy's would."""
        moved = move(self.geometry)
        if view := self._view(moved):
            return view
        if moved.size * _SCATTERED_COST < self.size:
            return Nibbles.pack(self._read(self._positions(move)))
        return Nibbles.pack(np.asarray(move(self.unpack())))

    def __getitem__(self, key: Any) -> Nibbles:
        items = key if type(key) is tuple else (key,)
        if len(items) == self.ndim and all(isinstance(i, int | np.integer) for i in items):
            # One element is found as a view, and then copied as in NumPy.
            return self.select(lambda x: x[*items, ...]).copy()
        if self._lists_positions(key):
            return Nibbles.pack(self._read(self._listed(key)))
        picks_rows = np.ndarray in map(type, items) and axes_indexed(key) < self.ndim
        if picks_rows and (rows := self.byte_rows()) is not None:
            picked = rows[key]
            shape = (*picked.shape[:-1], self.shape[-1])
            return Nibbles.over(picked.ravel(), self.dtype, shape)
        return self.select(lambda x: x[key])

    def __setitem__(self, key: Any, values: Array) -> None:
        if not self.geometry.flags.writeable:
            raise InvalidValueError("this view is read-only; copy it first")
        if self._lists_positions(key):
            self._scatter(self._listed(key), values)
            return
        items = key if type(key) is tuple else (key,)
        # With an ellipsis, even one element is a view.
        chosen = self.geometry[key if any(item is ... for item in items) else (*items, ...)]
        target, key = (view, ...) if (view := self._view(chosen)) else (self, key)
        if not chosen.size or _is_sparse(chosen.size, span := target.span()):
            target._scatter(target._positions(lambda x: x[key]), values)
        else:
            halves = _split(self.packed[span])
            target._within(span, halves)[key] = values
            self.packed[span] = _joined(halves)

    def _lists_positions(self, key: Any) -> bool:
        """Whether an index is a few integers into a vector. `_positions` would count all of it."""
        few = type(key) is np.ndarray and key.size * _SCATTERED_COST < self.size
        return few and self.ndim == 1 and key.dtype.kind in "iu"

    def _listed(self, key: Array) -> Array:
        self.geometry[key]  # This refuses an index that is out of range.
        return np.asarray(self.offset + key.astype(np.intp) % self.size * self.strides[0])

    def _view(self, moved: Any) -> Nibbles | None:
        if not isinstance(moved, np.ndarray) or _root(moved) is not _root(self.geometry):
            return None
        offset = self.offset + moved.ctypes.data - self.geometry.ctypes.data
        return Nibbles(self.packed, self.dtype, moved, offset)

    def span(self) -> slice:
        """Return the bytes from the lowest that holds an element to the highest."""
        first = last = self.offset
        for length, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                first += (length - 1) * stride
            else:
                last += (length - 1) * stride
        return slice(first // 2, last // 2 + 1)

    def _within(self, span: slice, halves: Array) -> Array:
        """View these elements in an array that has a byte for each half of a span's bytes."""
        start = self.offset - 2 * span.start
        return np.ndarray(self.shape, self.dtype, halves, start, self.strides)

    def _scatter(self, positions: Array, values: Array) -> None:
        bits = np.empty(positions.shape, np.uint8)
        bits[...] = values.view(np.uint8) & 15
        for half, others in enumerate((0xF0, 0x0F)):
            chosen = positions & 1 == half
            places = positions[chosen] >> 1
            self.packed[places] = self.packed[places] & others | bits[chosen] << 4 * half

    def _positions(self, move: Move) -> Array:
        return element_addresses(self.offset, self.shape, self.strides, move)

    def _read(self, positions: Array) -> Array:
        halves = self.packed[positions >> 1] >> (positions << 2 & 4).astype(np.uint8)
        return self._extended(np.asarray(halves))

    def _extended(self, low_bits: Array) -> Array:
        """Turn the low half of each byte into its value, in place."""
        low_bits &= 15
        if self.dtype.kind == "i":
            low_bits ^= 8
            low_bits -= 8
        return low_bits.view(self.dtype)


def element_addresses(
    start: int, shape: tuple[int, ...], strides: tuple[int, ...], move: Move
) -> Array:
    """Return where in a strided array each element is that a view or an index picks."""
    addresses = np.array(move(np.broadcast_to(np.int64(start), shape)))
    for line, stride in zip(np.indices(shape, sparse=True), strides, strict=True):
        addresses += move(np.broadcast_to(line * stride, shape))
    return addresses


def _is_sparse(count: int, span: slice) -> bool:
    return count * _SCATTERED_COST < span.stop - span.start


def _split(packed: Array) -> Array:
    """Return a byte for each half, with that half in its low bits."""
    pairs = packed.astype("<u2")
    pairs |= pairs << 4
    return pairs.view(np.uint8)


def _joined(values: Array) -> Array:
    flat = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    pairs = (np.append(flat, np.uint8(0)) if flat.size % 2 else flat).view("<u2") & 0x0F0F
    pairs |= pairs >> 4
    return pairs.astype(np.uint8)


@lru_cache(maxsize=256)
def _dense_geometry(shape: tuple[int, ...]) -> Array:
    return as_strided(_NOTHING, shape, [math.prod(shape[a + 1 :]) for a in range(len(shape))])


def _root(geometry: Array) -> Array:
    return geometry.base if isinstance(geometry.base, np.ndarray) else geometry
