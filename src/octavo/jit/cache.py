"""Machine code and plans by key: from this process, from the user's cache folder, or else compiled.

An entry is a file with a checksum, replaced atomically, so any number of processes may share the
folder. One that is damaged, or that another user could have written, counts as missing.
"""

from __future__ import annotations

import hashlib
import os
import stat
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite

from octavo.errors import FileAccessError
from octavo.files import replacing
from octavo.jit.compile import Generator, compile_object, link
from octavo.jit.targets import host_architecture
from octavo.jit.targets.target import Target

# The layers whose source decides what a kernel is, and those that also decide what a plan is.
GENERATORS = ("dtypes", "graph", "jit", "runtime", "kernels")
COMPILER = (*GENERATORS, "ops", "formats", "compiler", "engine")

LIMIT_BYTES = 256 << 20
_SUFFIX = ".octavo-entry"
_CHECKSUM_BYTES = 32
_BLOCK_BYTES = 4096
_HOUR = 3600

_loaded: dict[str, Any] = {}
_bytes_until_sweep = 0

# Held by whoever compiles. A fork waits for it, so that no child inherits work that is half done.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )

# How many functions this process has had to compile.
compilations = 0


def folder() -> Path:
    if chosen := os.environ.get("OCTAVO_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    with suppress(RuntimeError):
        if (usual := Path(platformdirs.user_cache_dir("octavo"))).is_absolute():
            return usual
    raise FileNotFoundError("there is no home folder")


def writable_folder() -> Path:
    """Return the folder, for a caller to whom it matters that entries are kept."""
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        if not os.access(folder(), os.W_OK):
            raise PermissionError(f'"{folder()}" is read-only')
    except OSError as error:
        raise FileAccessError(
            f"the code cache cannot be written ({error}); set OCTAVO_CACHE_DIR to another folder"
        ) from error
    return folder()


def key_of(description: str, target: Target, layers: Sequence[str] = GENERATORS) -> str:
    """Name what a description generates. Any change to these layers or to LLVM changes it."""
    machine = (target.name, target.architecture or host_architecture(), sys.platform)
    parts = (description, *machine, llvmlite.__version__, *map(_source_digest, layers))
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]


def load(key: str, names: Sequence[str], generator: Generator, target: Target) -> Any:
    """Return the addresses of the named functions, compiling them only if no cache has them."""
    global compilations
    with lock:
        if not restore(key, target, names):
            image = compile_object(generator, target)
            compilations += 1
            write(key, image)
            _link(key, image, names, target)
        return _loaded.get(key)


def restore(key: str, target: Target, names: Sequence[str] = ("kernel",)) -> bool:
    """Load code that has been compiled before, and return whether there is any."""
    with lock:
        if key not in _loaded:
            if (image := read(key)) is None:
                return False
            _link(key, image, names, target)
        return True


def address(key: str) -> int:
    """Return the entry point of a kernel that has been loaded."""
    return _loaded[key]["kernel"]


def read(key: str) -> bytes | None:
    """Return an entry, unless it is missing, damaged or open to other users."""
    try:
        path = folder() / f"{key}{_SUFFIX}"
        if not _is_trusted(path.lstat()):
            return None
        with path.open("rb", buffering=0) as file:
            if not _is_trusted(status := os.fstat(file.fileno())):
                return None
            entry = file.read()
    except OSError:
        return None
    if status.st_mtime < time.time() - _HOUR:
        with suppress(OSError):
            os.utime(path)  # A sweep removes what has gone unused the longest.
    checksum, contents = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return contents if checksum == _checksum(key, contents) else None


def write(key: str, contents: bytes) -> None:
    """Store an entry. A cache that cannot be written only costs time."""
    global _bytes_until_sweep
    with suppress(OSError):
        with replacing(writable_folder() / f"{key}{_SUFFIX}", private=True, sync=False) as file:
            file.write(_checksum(key, contents) + contents)
        _bytes_until_sweep -= len(contents) + _BLOCK_BYTES
        if _bytes_until_sweep < 0:
            _bytes_until_sweep = LIMIT_BYTES // 16
            _sweep(LIMIT_BYTES - _bytes_until_sweep)


def _link(key: str, image: bytes, names: Sequence[str], target: Target) -> None:
    """Code for another architecture is only being cached, for a machine that can run it."""
    if target.architecture in ("", host_architecture()):
        _loaded[key] = link(image, names)


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def _is_trusted(status: os.stat_result) -> bool:
    """Entries are machine code, so only this user or the administrator may have written one."""
    if not stat.S_ISREG(status.st_mode):
        return False
    if sys.platform == "win32":  # The folder's access list protects it.
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _sweep(limit: int) -> None:
    """Remove the oldest entries and abandoned drafts. The folder may hold other files too."""
    entries = []
    for path in folder().glob(f"*{_SUFFIX}*"):
        with suppress(OSError):
            status = path.lstat()
            entries.append((status.st_mtime, status.st_size + _BLOCK_BYTES, path))
    total = 0
    for used, size, path in sorted(entries, reverse=True):
        total += size
        if total > limit or (path.suffix != _SUFFIX and used < time.time() - _HOUR):
            with suppress(OSError):
                path.unlink()


@cache
def _source_digest(layer: str) -> str:
    digest = hashlib.sha256()
    for parent, folders, files in os.walk(Path(__file__).parent.parent / layer):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(name for name in files if name.endswith(".py")):
            with open(f"{parent}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 (for speed)
                digest.update(file.read())
    return digest.hexdigest()
