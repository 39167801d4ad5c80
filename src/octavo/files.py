"""Open files with clear errors, notice when they change, and replace them atomically."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

from octavo.errors import (
    FileAccessError,
    InvalidModelError,
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
    OctavoError,
)

FilePath: TypeAlias = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs"


class Stamp(NamedTuple):
    """What the file system says of one version of a file. Times are in nanoseconds.

    Programs can set `modified`, as `cp -p` does. On POSIX they cannot set `changed`, which also
    moves on when the file's name, links or permissions change.
    """

    device: int
    inode: int
    size: int
    modified: int
    changed: int
    links: int

    def shows_write_since(self, earlier: "Stamp") -> bool:
        return self[:4] != earlier[:4]


def stamp_of(file: int | FilePath) -> Stamp:
    s = os.stat(file)  # noqa: PTH116 (it takes a descriptor too)
    return Stamp(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_nlink)


def refuse_change(before: Stamp, after: Stamp, label: str) -> None:
    if after.shows_write_since(before):
        raise FileAccessError(f"{label} changed while it was being read; try again")


def has_extension(path: FilePath, *extensions: str) -> bool:
    """Whether a name ends in one of these lower-case extensions, in any letter case."""
    return Path(path).suffix.lower() in extensions


def refuse_overwrite(target: FilePath, sources: Iterable[FilePath | None]) -> None:
    """Raise if `target` is one of the files that a job reads, by any name or link."""
    path = _checked(target)
    for source in filter(None, sources):
        try:
            same = path.samefile(source)
        except OSError:  # One of them is missing, which reading or writing will report.
            continue
        if same:
            alias = "" if Path(source) == path else f', as "{source}"'
            raise InvalidValueError(
                f'"{target}" would be overwritten, but it is also read{alias}; name another file'
            )


@contextmanager
def opened(path: FilePath, role: str) -> Iterator[BinaryIO]:
    """Open a file for reading, where `role` says in errors what it is.

    If the file is written to meanwhile, what was read is not used.
    """
    try:
        with _checked(path).open("rb") as file:
            before, is_regular = stamp_of(file.fileno()), Path(path).is_file()
            try:
                yield file
            finally:
                if is_regular:
                    refuse_change(before, stamp_of(file.fileno()), f'{role} "{path}"')
    except OctavoError:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f'{role} "{path}" does not exist') from error
    except OSError as error:
        raise FileAccessError(f'{role} "{path}" cannot be read: {error.strerror}') from error


def refuse_pointer(file: BinaryIO, label: str) -> None:
    file.seek(0)
    if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
        raise InvalidModelError(
            f"{label} is a Git LFS pointer, not the data itself; fetch it with `git lfs pull`"
        )


@contextmanager
def replacing(path: FilePath, *, private: bool = False, sync: bool = True) -> Iterator[BinaryIO]:
    """Write a file that takes the place of `path` only once it is whole.

    Whoever has the old file open or mapped keeps it. The new one has the old one's permissions,
    unless it is `private`: then only its owner may use it, and a link at `path` is not followed.
    Without `sync` it is quicker, but may be damaged if the machine loses power.
    """
    target = _checked(path) if private else Path(os.path.realpath(_checked(path)))
    draft = target.parent / f".{target.name[:48]}.{os.urandom(6).hex()}.partial"
    mode = 0o600 if private else 0o666
    try:
        if target.exists() and not target.is_file():
            raise FileAccessError(f'"{path}" cannot be written: it is not a regular file')
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if target.exists() and not private:
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        draft.replace(target)
    except OctavoError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
        raise kind(f'"{path}" cannot be written: {error.strerror or error}') from error
    finally:
        with suppress(OSError):
            draft.unlink()


def _checked(path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"a path is a str or an os.PathLike, not {type(path).__name__}")
    if "\0" in str(path):
        raise FileAccessError(f"the path {str(path)!r} has a null character")
    return Path(path)
