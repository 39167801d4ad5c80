"""Named tensors in a safetensors file. docs/file-format.md has the specification."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from octavo.dtypes.dtype import DTYPES
from octavo.dtypes.elements import Array
from octavo.dtypes.quantization import checked, checked_integer, quantized_form
from octavo.errors import (
    InvalidModelError,
    InvalidTypeError,
    InvalidValueError,
    OctavoError,
    UnsupportedError,
)
from octavo.files import FilePath
from octavo.formats.container import Entry, compact_json, opened_container, write_container
from octavo.tensors.core.conversion import as_tensor
from octavo.tensors.core.nibbles import Nibbles
from octavo.tensors.core.tensor import Tensor, elements_of, make, stored, values_of
from octavo.tensors.interop.state_dict import flattened

VERSION = 1
_METADATA = "octavo.tensors"
_PARAMETERS = ("__scales__.", "__zero_points__.")


def save(tensors: Mapping[str, Any], path: FilePath) -> None:
    """Write tensors, or anything that makes one, bit for bit and atomically.

    Nested dicts, and the packed parameters in a PyTorch `state_dict`, get dotted names.
    """
    if not isinstance(tensors, Mapping):
        raise InvalidTypeError('save takes a dict from names to tensors, such as {"weight": t}')
    arrays: dict[str, Array] = {}
    quantized = {}
    for name, given in flattened(tensors):
        if name.startswith(_PARAMETERS):
            raise InvalidValueError(f"the name {name!r} is reserved; choose another")
        if name in arrays:
            raise InvalidValueError(f"two entries would both be saved as {name!r}; rename one")
        try:
            x = as_tensor(given)
        except OctavoError as error:
            kind = type(given).__name__
            raise type(error)(f"{name!r}, a {kind}, cannot be saved: {error}") from error
        arrays[name] = elements_of(x).astype(x._dtype.numpy, copy=False)
        if parameters := x._quantization:
            quantized[name] = {"axis": parameters.axis, "block_size": parameters.block_size}
            names = (prefix + name for prefix in _PARAMETERS)
            arrays.update(zip(names, (parameters.given, parameters.zero_points), strict=True))
    described = compact_json({"version": VERSION, "quantized": quantized})
    write_container(path, arrays, {_METADATA: described})


def load(path: FilePath) -> dict[str, Tensor]:
    """Read what `save` wrote, or any safetensors file. The tensors do not depend on the file."""
    with opened_container(path) as container:
        tensors = {name: _copied(name, entry) for name, entry in container.entries.items()}
    if _METADATA not in container.metadata:
        return tensors
    label = "the file" if isinstance(path, bytes) else f'the file "{path}"'
    try:
        described = json.loads(container.metadata[_METADATA])
        if checked_integer(described["version"], "the version", min_value=1) > VERSION:
            raise UnsupportedError(
                f"{label} has format version {described['version']}, but this Octavo reads up to "
                f"{VERSION}; upgrade it"
            )
        for name, layout in described["quantized"].items():
            scales, zero_points = (tensors.pop(prefix + name) for prefix in _PARAMETERS)
            tensors[name] = _quantized(tensors[name], scales, zero_points, **layout)
    except KeyError as error:
        raise InvalidModelError(f"{label} is damaged: it lacks {error}") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidModelError(f"{label} is damaged: {error}") from error
    return tensors


def _quantized(
    integers: Tensor, scales: Tensor, zero_points: Tensor, axis: int | None, block_size: int
) -> Tensor:
    dtype, layout = quantized_form(integers._dtype), (integers.shape, axis, block_size)
    parameters = checked(values_of(scales), values_of(zero_points), dtype, *layout, restoring=True)
    return make(integers._data, dtype, parameters)


def _copied(name: str, entry: Entry) -> Tensor:
    if (dtype := DTYPES.get(entry.dtype)) is None:
        raise UnsupportedError(f"tensor {name!r} is {entry.dtype}, which no Octavo tensor holds")
    if entry.bits < 8:
        packed = np.frombuffer(entry.data, np.uint8).copy()
        return make(Nibbles.over(packed, dtype.working, entry.shape), dtype)
    return stored(entry.array().astype(dtype.working if dtype.bits < 8 else dtype.numpy), dtype)
