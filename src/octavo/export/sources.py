"""The header, the C# classes and the examples.

Only the library's name and some numbers go into the templates. The model's own names are data in
the library, which the sources ask for as they run.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path

from octavo.dtypes.elements import Array, is_integer
from octavo.errors import InvalidValueError
from octavo.export.glue.language import MESSAGE_BYTES, Status
from octavo.export.scalar_types import SCALAR_TYPES

_TEMPLATES = resources.files("octavo.export") / "templates"
# The C# sources that are the same for every model.
_DOTNET = "Octavo.NET"
_LONGEST_NAME = 64
# A library or a header of these names would hide the system's, or define one of its functions.
_RESERVED = """
    c m dl rt gcc util pthread octavo kernel32 user32 ntdll msvcrt ucrtbase con prn aux nul
    assert complex ctype errno fenv float inttypes limits locale math setjmp signal stdarg stdbool
    stddef stdint stdio stdlib string strings time threads wchar wctype features unistd fcntl sched
    alloca endian memory malloc io process windows sem shm mq iconv
"""


def checked_name(name: str | None, folder: Path) -> str:
    """Return the prefix of the library's functions and files. By default it is the folder's."""
    if name is None:
        words = re.findall("[a-z0-9]+", folder.resolve().name.lower())
        name = "_".join(words)[: _LONGEST_NAME - len("model_")]
        return name if _is_usable(name) else f"model_{name}".rstrip("_")
    if not isinstance(name, str) or not _is_usable(name):
        raise InvalidValueError(
            f"{name!r} cannot name a library; use up to {_LONGEST_NAME} lower-case letters, digits "
            "and underscores that start with a letter, and that the C library does not use"
        )
    return name


def source_files(name: str) -> dict[str, str]:
    """Return the template of each file."""
    example = f"{name}-example"
    shared = sorted(f"{_DOTNET}/{file.name}" for file in (_TEMPLATES / _DOTNET).iterdir())
    return {
        f"{name}.h": "model.h",
        f"{_class_name(name)}.cs": "Class.cs",
        **{file: file for file in shared},
        **{f"{example}/{file}": file for file in ("example.c", "Example.cs", "Example.csproj")},
    }


def write_sources(name: str, library_file: str, feeds: Sequence[Array], folder: Path) -> None:
    """The examples use the shapes of the `feeds`, and the first element of those of integers."""
    shapes = [", ".join(map(str, x.shape)) for x in feeds]
    fills = [_first_integer(x) for x in feeds]
    rows = list(zip(feeds, shapes, fills, strict=True))
    fields = {
        "name": name,
        "NAME": name.upper(),
        "Class": _class_name(name),
        "library_file": library_file,
        "message_bytes": str(MESSAGE_BYTES),
        "c_statuses": _lines(f"OCTAVO_{status.name} = {status.value}" for status in Status),
        "c_types": _lines(f"OCTAVO_{n.upper()} = {t.code}" for n, t in SCALAR_TYPES.items()),
        "c_sizes": "\n".join(
            _size_cases({f"OCTAVO_{n.upper()}": t.size for n, t in SCALAR_TYPES.items()}, "    ")
        ),
        "c_samples": _lines(f"{{{x.ndim}, {{{s or 0}}}, {n}}}" for x, s, n in rows)
        or "    {0, {0}, 0}",
        "max_axes": str(max([1, *(x.ndim for x in feeds)])),
        "dotnet_statuses": _lines(
            f"{_pascal_case(status.name)} = {status.value}" for status in Status
        ),
        "dotnet_types": _lines(f"{known.dotnet} = {known.code}" for known in SCALAR_TYPES.values()),
        "dotnet_sizes": "\n".join(
            _size_cases({f"ScalarType.{t.dotnet}": t.size for t in SCALAR_TYPES.values()}, " " * 12)
        ),
        "dotnet_samples": _lines(f"([{s}], {n})" for _, s, n in rows),
    }
    for file, template in source_files(name).items():
        text = (_TEMPLATES / template).read_text("utf-8")
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(
            re.sub(r"@(\w+)@", lambda found: fields[found[1]], text), "utf-8"
        )


def _is_usable(name: str) -> bool:
    is_identifier = re.fullmatch("[a-z][a-z0-9_]*", name) and len(name) <= _LONGEST_NAME
    return bool(is_identifier) and name not in _RESERVED.split()


def _class_name(name: str) -> str:
    """Without an ending, a class could take the name of another, such as Tensor."""
    return f"{_pascal_case(name)}Model"


def _pascal_case(name: str) -> str:
    return "".join(word.capitalize() for word in name.split("_"))


def _first_integer(array: Array) -> int:
    """Return a number that is a plain literal in both languages."""
    first = (
        int(array.flat[0]) if array.size and (is_integer(array.dtype) or array.dtype == bool) else 0
    )
    return first if abs(first) < 2**31 else 0


def _lines(items: Iterable[str]) -> str:
    return ",\n".join(f"    {item}" for item in items)


def _size_cases(sizes: Mapping[str, int], indent: str) -> Iterable[str]:
    for size in sorted(set(sizes.values())):
        yield from (f"{indent}case {name}:" for name in sizes if sizes[name] == size)
        yield f"{indent}    return {size};"
