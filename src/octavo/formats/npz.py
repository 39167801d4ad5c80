"""A model's inputs and outputs in NumPy's files. Nothing is pickled, so reading runs no code."""

import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from octavo.dtypes.elements import Array, element, is_float, is_integer
from octavo.errors import InvalidValueError, OctavoError, TooLargeError
from octavo.files import has_extension, opened, replacing
from octavo.graph.model import Port

_ARCHIVE, _ONE_ARRAY = b"PK", b"\x93N"


def read_feeds(
    path: Path, inputs: Sequence[Port], overridable: Sequence[Port] = ()
) -> dict[str, Array]:
    """Read an .npz or .npy file as feeds for these inputs.

    Arrays go by name, or by position if they were saved without names. They are converted to the
    inputs' types where that loses nothing but a float's last digits.
    """
    ports = [*inputs, *overridable]
    with _streams(path) as streams:
        return _converted_all(_whole(_by_input(streams, path, inputs, ports)), ports)


def read_feed_rows(
    path: Path, inputs: Sequence[Port], is_stacked: Callable[[Mapping[str, Array]], bool]
) -> Iterator[dict[str, Array]]:
    """Yield a file's feeds whole or, if `is_stacked` says so of arrays with their shapes, in slices
    of length 1 along the first axis. Only one slice is in memory at a time."""
    with _streams(path) as streams:
        streams = _by_input(streams, path, inputs, inputs)
        headers = {name: _header(stream) for name, stream in streams.items()}
        outlines = {name: outline for name, (outline, _) in headers.items()}
        if all(in_rows for _, in_rows in headers.values()) and is_stacked(outlines):
            for _ in range(min(map(len, outlines.values()))):
                rows = {name: _next_like(x[:1], streams[name]) for name, x in outlines.items()}
                yield _converted_all(rows, inputs)
            _require_end(streams)
        else:
            yield _converted_all(_whole(streams), inputs)


def _whole(streams: Mapping[str, IO[bytes]]) -> dict[str, Array]:
    for stream in streams.values():
        stream.seek(0)
    arrays = {name: np.lib.format.read_array(stream) for name, stream in streams.items()}
    _require_end(streams)
    return arrays


def _require_end(streams: Mapping[str, IO[bytes]]) -> None:
    """`np.save` can append to an open file, and NumPy then reads only the first array."""
    if any(stream.read(len(_ONE_ARRAY)) == _ONE_ARRAY for stream in streams.values()):
        raise ValueError("it holds several arrays one after another, which must be stacked")


def _next_like(outline: Array, stream: IO[bytes]) -> Array:
    return np.frombuffer(stream.read(outline.nbytes), outline.dtype).reshape(outline.shape)


def _header(stream: IO[bytes]) -> tuple[Array, bool]:
    """Return an array of zeros like the one that follows, and whether that is stored row by row."""
    short = np.lib.format.read_magic(stream) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0
    shape, transposed, dtype = read(stream)
    return np.broadcast_to(np.zeros((), dtype), shape), not transposed and not dtype.hasobject


def _by_input(
    arrays: dict[str, IO[bytes]], path: Path, inputs: Sequence[Port], allowed: Sequence[Port]
) -> dict[str, IO[bytes]]:
    names = [port.name for port in inputs]
    positional = [f"arr_{i}" for i in range(len(inputs))]
    if arrays.keys() != set(names) and arrays.keys() == set(positional):
        arrays = {name: arrays[key] for name, key in zip(names, positional, strict=True)}
    elif len(arrays) == len(names) == 1:
        arrays = dict(zip(names, arrays.values(), strict=True))
    required = [port.name for port in inputs if not port.type.startswith("optional")]
    if missing := [name for name in required if name not in arrays]:
        raise InvalidValueError(
            f"{path} has no array for {_listed(missing)}; it holds {_listed(list(arrays))}. "
            "Save one for each input with np.savez(file, **feeds)"
        )
    ports = {port.name: port for port in allowed}
    if unused := [name for name in arrays if name not in ports]:
        warnings.warn(f"{path}: the model does not take {_listed(unused)}", stacklevel=2)
    return {name: arrays[name] for name in ports if name in arrays}


def _converted_all(arrays: Mapping[str, Array], ports: Sequence[Port]) -> dict[str, Array]:
    return {p.name: _converted(arrays[p.name], p) for p in ports if p.name in arrays}


def write_outputs(path: Path, outputs: Mapping[str, Any], *, private: bool = False) -> None:
    """Write an .npz file, or an .npy file if it is named so, that `np.load` opens as it is."""
    draft = replacing(path, private=private, sync=not private)
    arrays = {name: _portable(array) for name, array in flattened(outputs)}
    if has_extension(path, ".npy"):
        if len(arrays) != 1:
            raise InvalidValueError(
                f"{path} can hold one array, but there are {len(arrays)}; name an .npz file"
            )
        with draft as file:
            np.save(file, next(iter(arrays.values())), allow_pickle=False)
        return
    # np.savez takes names as keywords, so it cannot save an output that is called "file".
    with draft as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Array]]:
    """Yield each tensor with its name. Those inside sequences and maps are `name.key`."""
    for key, value in values.items():
        if isinstance(value, list | dict):
            inner = value if isinstance(value, dict) else dict(enumerate(value))
            yield from flattened(inner, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", np.asarray(value)


def _is_array(member: str) -> bool:
    """macOS adds a twin of each file to the archives that it makes."""
    return member.lower().endswith(".npy") and not member.startswith("__MACOSX/")


@contextmanager
def _streams(path: Path) -> Iterator[dict[str, IO[bytes]]]:
    """Open each array's .npy contents. What goes wrong in reading them is blamed on the file."""
    try:
        with opened(path, "the input file") as file, ExitStack() as stack:
            signature = file.read(2)
            file.seek(0)
            if signature == _ONE_ARRAY:
                yield {"arr_0": file}
            elif signature == _ARCHIVE:
                archive = stack.enter_context(zipfile.ZipFile(file))
                members = filter(_is_array, archive.namelist())
                yield {name[:-4]: stack.enter_context(archive.open(name)) for name in members}
            else:
                raise ValueError("it is not an .npz or .npy file")
    except OctavoError:
        raise
    except MemoryError as error:
        raise TooLargeError(f"cannot read {path}: {error}") from error
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds pickled Python objects" if "allow_pickle" in str(error) else error
        raise InvalidValueError(
            f"cannot read {path}: {cause}; save plain arrays with np.savez(file, **feeds)"
        ) from error


def _converted(array: Array, port: Port) -> Array:
    """Return the array in the port's type if it can be; if not, the session will say why."""
    if port.dtype in ("", "object"):
        return array
    dtype = element(port.dtype)
    # NumPy saves the types of ml_dtypes as anonymous bytes.
    if array.dtype.kind == "V" and dtype.isbuiltin != 1 and array.itemsize == dtype.itemsize:
        return array.view(dtype)
    if array.dtype == dtype or array.dtype.kind not in "biuf":
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if array.dtype.kind == "f" and is_float(dtype):
        kept = np.isfinite(converted) == np.isfinite(array)
    else:
        kept = (converted.astype(array.dtype) == array) & ((converted < 0) == (array < 0))
    if not kept.all():
        raise InvalidValueError(
            f'input "{port.name}" takes {dtype}, which cannot hold the {array.dtype.name} '
            f"value {array[~kept].flat[0]}"
        )
    return converted


def _portable(array: Array) -> Array:
    """Widen the types that an .npy file cannot describe. No value changes."""
    if array.dtype.hasobject:
        return array.astype(str)
    if array.dtype.isbuiltin == 2:
        return array.astype(np.int8 if is_integer(array.dtype) else np.float32)
    return array


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(f'"{name}"' for name in names[:4]) + more or "nothing"
