"""What reading a whole file has shown, kept in the code cache for as long as its stamp stays."""

import hashlib
import io
import threading
import time
from contextlib import suppress
from typing import BinaryIO

from octavo.files import FilePath, Stamp, stamp_of
from octavo.jit import cache

# Two writes within one tick of the file system's clock leave the same stamp. It ticks at least
# every 16 ms, or every 2 s where it keeps whole seconds.
_TICK, _SLOW_TICK = 20_000_000, 2_000_000_000


def settled_stamp(path: FilePath | int) -> Stamp | None:
    """Return a file's stamp if any later write will change it, after waiting one short tick if
    that makes it so. Only what is read after this may be remembered."""
    try:
        stamp = stamp_of(path)
    except (OSError, ValueError):  # Opening the file will say why.
        return None
    tick = _TICK if stamp.changed % 10**9 else _SLOW_TICK
    # Windows gives the time of creation for `changed`. A time far ahead was set by a program.
    now = time.time_ns()
    latest = max(stamp.changed, stamp.modified if stamp.modified < now + _SLOW_TICK else 0)
    if 0 < (wait := latest + tick - now) <= _TICK:
        time.sleep(wait / 1e9)
    return stamp if wait <= _TICK else None


def file_digest(file: BinaryIO) -> str:
    """Return the SHA-256 of a file that is at its start. It is hashed only once."""
    if isinstance(file, io.BytesIO):
        return hashlib.sha256(file.getvalue()).hexdigest()
    stamp = settled_stamp(file.fileno())
    if stamp and (known := recall("digest", stamp)):
        return known.decode()
    digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    if stamp:
        remember("digest", stamp, digest.encode())
    return digest


class DigestInProgress:
    """Hashes a file on another thread during a `with` block, and otherwise when it is asked."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._digest, self._lock = file, "", threading.Lock()

    def result(self) -> str:
        with self._lock:
            if not self._digest:
                self._file.seek(0)
                self._digest = file_digest(self._file)
        return self._digest

    def __enter__(self) -> None:
        with suppress(RuntimeError):  # The system has no more threads.
            threading.Thread(target=self._try, name="octavo hasher").start()

    def __exit__(self, *error: object) -> None:
        self._try()

    def _try(self) -> None:
        with suppress(OSError, MemoryError):  # Asking for the result will meet it again.
            self.result()


def recall(question: str, stamp: Stamp) -> bytes | None:
    return cache.read(_key(question, stamp))


def remember(question: str, stamp: Stamp, answer: bytes) -> None:
    cache.write(_key(question, stamp), answer)


def _key(question: str, stamp: Stamp) -> str:
    return hashlib.sha256(repr((question, *stamp)).encode()).hexdigest()[:32]
