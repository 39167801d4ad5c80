"""Map a file that someone may write to while it is in use.

A mapping shows whatever is written to its file, and reading past the end of a file that has been
truncated, as `cp` does first, raises SIGBUS. So each use of a mapping is bracketed by checks of the
file's stamp, and a handler for SIGBUS swaps a truncated mapping for zeros. The use then runs to its
end, and the second check turns its result into an error.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, BinaryIO, NoReturn

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import FileAccessError
from octavo.files import Stamp, stamp_of

# A smaller file is copied. Its model may run in less time than two checks of a stamp take.
SMALLEST_MAPPED = 1 << 20

_MAP_FIXED = 0x10  # On Linux, macOS and the BSDs.
_SIGACTION_BYTES = 512  # More than `struct sigaction` takes on any of them.

_mapped: weakref.WeakValueDictionary[int, MappedFile] = weakref.WeakValueDictionary()


class MappedFile:
    """The file is unmapped and closed once nothing refers to this object or to `contents`.

    `is_intact` says whether the contents are still right. It is asked when a new stamp leaves that
    open, as after `touch` or `chmod`.
    """

    def __init__(self, file: BinaryIO, label: str) -> None:
        self._label, self._descriptor = label, os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.stamp = stamp_of(self._descriptor)
        self.contents = memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))
        self.is_intact: Callable[[memoryview], bool] = lambda contents: False
        self._is_lost = False
        self._rescued: set[int] = set()
        if sys.platform != "win32":  # Windows does not let a mapped file be truncated.
            _handle_bus_errors()
            _mapped[id(self)] = self

    def begin(self) -> Stamp:
        """Raise if the contents have changed, or else return what `end` takes."""
        stamp = stamp_of(self._descriptor)
        if stamp != self.stamp or self._is_lost:
            self._accept(stamp)
        return stamp

    def end(self, before: Stamp) -> None:
        """Raise unless the contents have been the same ever since `begin`."""
        stamp = stamp_of(self._descriptor)
        if stamp != before or self._is_lost:
            if stamp.shows_write_since(before):
                self._refuse()
            self._accept(stamp)

    def _accept(self, stamp: Stamp) -> None:
        if self._is_lost or stamp.size != self.stamp.size:
            self._refuse()
        # Renaming another file over this one changes its count of links, and so its stamp.
        relinked = stamp.links != self.stamp.links and not stamp.shows_write_since(self.stamp)
        if stamp != self.stamp and not relinked and not self.is_intact(self.contents):
            self._refuse()
        self.stamp = stamp

    def _refuse(self) -> NoReturn:
        self._is_lost = True
        raise FileAccessError(
            f"{self._label} was overwritten while it was in use; open it again. To replace a file "
            "that is in use, write a new one beside it and rename that"
        )

    def rescue(self) -> bool:
        """Swap the mapping for zeros if it can explain this thread's SIGBUS, and say if so."""
        thread = threading.get_ident()
        if thread in self._rescued:
            return False
        if not stamp_of(self._descriptor).shows_write_since(self.stamp):
            return False
        self._is_lost = True
        self._rescued.add(thread)
        address = np.frombuffer(self.contents, np.uint8).ctypes.data
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        return address == _libc().mmap(address, len(self.contents), mmap.PROT_READ, flags, -1, 0)


def contents_of(file: BinaryIO, label: str) -> tuple[memoryview, MappedFile | None]:
    """Return a file's bytes, from a 64-byte boundary, and its mapping unless they are a copy."""
    if (size := file.seek(0, os.SEEK_END)) >= SMALLEST_MAPPED:
        mapped = MappedFile(file, label)
        return mapped.contents, mapped
    allocation: Array = np.empty(size + 64, np.uint8)
    copy = allocation[-allocation.ctypes.data % 64 :][:size]
    file.seek(0)
    return copy[: file.readinto(copy)].data.toreadonly(), None  # type: ignore[attr-defined]


@contextmanager
def unchanged(file: MappedFile | None) -> Iterator[None]:
    """Bracket a use of a mapping. A change explains any other error, and so replaces it."""
    if file is None:
        yield
        return
    stamp = file.begin()
    try:
        yield
    finally:
        file.end(stamp)


@cache
def _libc() -> ctypes.CDLL:
    libc, pointer, integer = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_int
    libc.mmap.argtypes = pointer, ctypes.c_size_t, integer, integer, integer, ctypes.c_int64
    libc.mmap.restype = pointer
    return libc


@cache
def _handle_bus_errors() -> Any:
    """Install the handler, and return it so that it stays alive.

    Python's own handlers run only after the faulting code has gone on, which it cannot. This one
    runs at once, on the faulting thread. That thread was reading weights, so it holds no lock of
    the allocator or the interpreter but perhaps the GIL, and may call Python.
    """
    libc, previous = _libc(), ctypes.create_string_buffer(_SIGACTION_BYTES)

    def handle(number: int) -> None:
        files = [reference() for reference in _mapped.valuerefs()]
        if not [file for file in files if file and file.rescue()]:
            libc.sigaction(number, previous, None)
            libc["raise"](number)

    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(handle)
    libc.sigaction(int(signal.SIGBUS), None, previous)
    libc.signal(int(signal.SIGBUS), handler)
    return handler
