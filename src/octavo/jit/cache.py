"""Machine code and plans by key: from this process, from the user's cache folder, or else compiled.

An entry is a file with a checksum, replaced atomically, so any number of processes may share the
folder. One that is damaged, or that another user could have written, counts as missing.
"""

from __future__ import annotations

import copy
import hashlib
import io
import json
import os
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import llvmlite

from octavo.errors import FileAccessError
from octavo.files import replacing
from octavo.jit.background import BackgroundCompiler, Compilation
from octavo.jit.compile import LLVM_VERSION, generate, link
from octavo.jit.targets import host_architecture
from octavo.jit.targets.target import Target

if TYPE_CHECKING:
    from octavo.jit.builder import Generator

# The layers whose source decides what a kernel is, and those that also decide what a plan is.
GENERATORS = ("dtypes", "graph", "jit", "runtime", "kernels")
COMPILER = (*GENERATORS, "ops", "formats", "compiler", "engine")

LIMIT_BYTES = 256 << 20
MODULES_KEPT = 256
_SUFFIX = ".octavo-entry"
_CHECKSUM_BYTES = 32
_BLOCK_BYTES = 4096
_HOUR = 3600


class Code(NamedTuple):
    """An object file, the functions that it defines, and the keys of the others that it calls."""

    names: list[str]
    imports: list[str]
    image: bytes


class _Pending(NamedTuple):
    names: list[str]
    imports: list[str]
    compilation: Compilation


class Linked:
    """A module in memory, which stays there as long as anything refers to this."""

    def __init__(self, key: str, code: Code) -> None:
        self._key, self._imports = key, [hold(other) for other in code.imports]
        called = {symbol(other._key): other.address() for other in self._imports}
        self._library = link(code.image, code.names, called)

    def address(self, name: str = "") -> int:
        return self._library[name or symbol(self._key)]


_loaded: WeakValueDictionary[str, Linked] = WeakValueDictionary()
# Besides what plans hold, these stay in memory: all that the current block of compiling has asked
# for, the latest modules of earlier blocks, and those whose bare address someone has.
_wanted: dict[Linked, None] = {}
_recent: deque[Linked] = deque(maxlen=MODULES_KEPT)
_permanent: set[Linked] = set()
_pending: dict[str, _Pending] = {}
_collected: dict[Target, dict[str, Generator]] = {}
_compiler: BackgroundCompiler | None = None
_bytes_until_sweep = 0

# Held by whoever compiles. A fork waits for it, so that no child inherits work that is half done.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )

# How many modules this process has had to compile.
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
    """Name what a description generates. A change to these layers, LLVM or Python changes it."""
    machine = (target.name, target.architecture or host_architecture(), sys.platform)
    python = (sys.implementation.cache_tag, object.__basicsize__)  # Larger if free-threaded.
    parts = (machine, python, llvmlite.__version__, LLVM_VERSION, *map(_source_digest, layers))
    return hashlib.sha256(f"{description}\n{parts}".encode()).hexdigest()[:32]


def symbol(key: str) -> str:
    """Return the name of the function of a module that has only one."""
    return f"octavo_{key}"


@contextmanager
def compiling() -> Iterator[BackgroundCompiler]:
    """Let what `load` asks for in this block compile in parallel. All is done when it ends."""
    global _compiler
    with lock:
        if _compiler:
            yield _compiler
            return
        _compiler = BackgroundCompiler()
        try:
            yield _compiler
            while _pending:
                _finish(next(iter(_pending)))
        finally:
            _pending.clear()
            _recent.extend(_wanted)
            _wanted.clear()
            compiler, _compiler = _compiler, None
            compiler.close()


@contextmanager
def collecting(target: Target, generators: dict[str, Generator]) -> Iterator[Target]:
    """Give a copy of a target, for which `load` only adds to `generators` and compiles nothing."""
    _collected[stand_in := copy.copy(target)] = generators
    try:
        yield stand_in
    finally:
        del _collected[stand_in]


def load(key: str, generator: Generator, target: Target) -> None:
    """Make a module and those that it calls available, compiling only what no cache has."""
    global compilations
    if target in _collected:
        _collected[target][key] = generator
        return
    with compiling() as compiler:
        if key in _pending or restore(key, target):
            return
        module = generate(generator, target)
        for other, its_generator in module.imports.items():
            load(other, its_generator, target)
        names = [function.name for function in module.functions]
        _pending[key] = _Pending(names, list(module.imports), compiler.submit(module))
        compilations += 1


def restore(key: str, target: Target) -> bool:
    """Load code that has been compiled before, and return whether there is any."""
    with lock:
        if linked := _loaded.get(key):
            _wanted[linked] = None
            return True
        code = stored_code(key)
        if code is None or not all(restore(other, target) for other in code.imports):
            return False
        _link(key, code, target)
        return True


def hold(key: str) -> Linked:
    """Return a module that `load` or `restore` has just been given."""
    if key not in _loaded:
        with lock:
            _finish(key)
    return _loaded[key]


def address(key: str, name: str = "") -> int:
    """Return the address of a function of a module that is to stay in memory for good."""
    _permanent.add(linked := hold(key))
    return linked.address(name)


def stored_code(key: str) -> Code | None:
    if (entry := read(key)) is None:
        return None
    heading, _, image = entry.partition(b"\n")
    names, imports = json.loads(heading)
    return Code(names, imports, image)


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


def _finish(key: str) -> None:
    """Wait for a module that is being compiled, and store and link it."""
    if key not in _pending:
        return
    names, imports, compilation = _pending[key]
    for other in imports:
        _finish(other)
    assert _compiler
    code = Code(names, imports, _compiler.result(compilation))
    write(key, json.dumps([names, imports]).encode() + b"\n" + code.image)
    _link(key, code, compilation.target)
    del _pending[key]


def _link(key: str, code: Code, target: Target) -> None:
    """Code for another architecture is only being cached, for a machine that can run it."""
    if target.architecture in ("", host_architecture()):
        _loaded[key] = linked = Linked(key, code)
        _wanted[linked] = None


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
    """Hash a layer's modules wherever they were imported from: a folder or a zip file, as source
    or as bytecode. A frozen program has no such files, and its executable stands for them."""
    package = resources.files("octavo") / layer
    modules = _modules(package) if package.is_dir() else ()
    digest, found = hashlib.sha256(), False
    for name, contents in modules:
        digest.update(name.encode() + contents)
        found = True
    return digest.hexdigest() if found else _executable_digest()


def _modules(package: Any) -> Iterator[tuple[str, bytes]]:
    """Every start reads hundreds of files here, and pathlib would double the time."""
    on_disk = isinstance(package, os.PathLike)
    entries: list[Any] = list(os.scandir(package) if on_disk else package.iterdir())
    for entry in sorted(entries, key=lambda x: x.name):
        if entry.name.endswith((".py", ".pyc")):
            with io.FileIO(entry) if on_disk else entry.open("rb") as file:
                yield entry.name, file.read()
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _modules(entry)


@cache
def _executable_digest() -> str:
    with Path(sys.executable).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
