"""Memory for packed weights. Each thread streams through them once a run, and with small pages a
good part of that time goes into walking page tables. Most weights are smaller than a huge page, so
they are placed side by side in slabs. The originals get memory that is easy to give back."""

from __future__ import annotations

import ctypes
import mmap
import sys
import threading
import weakref
from contextlib import suppress

import numpy as np

from octavo.dtypes.elements import Array
from octavo.graph.dims import round_up
from octavo.runtime.pool import aligned

# Smaller arrays would waste too much of their last page. NumPy gives larger ones huge pages itself.
_SMALLEST, _LARGEST, _SLAB_BYTES = 2**16, 2**23, 2**26


class _Slab(threading.local):
    """What is left of a thread's slab. Only the pages that are written take memory."""

    memory: mmap.mmap
    used = _SLAB_BYTES


_slab = _Slab()


def weight_memory(size: int) -> Array:
    """Return zeroed bytes that start on a cache line."""
    if hasattr(mmap, "MADV_HUGEPAGE") and _SMALLEST <= size <= _LARGEST:
        with suppress(OSError):  # Linux may be built without huge pages.
            return _from_slab(size)
    return aligned(size, np.zeros)


def _from_slab(size: int) -> Array:
    length = round_up(size, mmap.PAGESIZE)
    if _slab.used + length > _SLAB_BYTES:
        memory = mmap.mmap(-1, _SLAB_BYTES, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        _slab.memory, _slab.used = memory, 0
    memory, start = _slab.memory, _slab.used
    _slab.used += length
    array = np.frombuffer(memory, np.uint8, size, start)
    # Its pages go back to the system while other arrays keep the slab, but not at exit, when
    # daemon threads may still be running.
    weakref.finalize(array, memory.madvise, mmap.MADV_DONTNEED, start, length).atexit = False
    return array


def returnable_memory(size: int) -> Array:
    """Return bytes that go back to the system once they are dropped. The C library would keep those
    of a model's original weights, while their packed forms take as much again."""
    if size < _SMALLEST:
        return np.empty(size, np.uint8)
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"this process cannot get {size:,} bytes of memory") from error
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def discard(array: Array) -> None:
    """Give back the whole pages of a contiguous array whose contents are no longer wanted."""
    start = round_up(array.ctypes.data, mmap.PAGESIZE)
    length = (array.ctypes.data + array.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and length > 0:
        place = ctypes.c_void_p(start), ctypes.c_size_t(length)
        ctypes.CDLL(None).madvise(*place, mmap.MADV_DONTNEED)
