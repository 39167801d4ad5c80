"""A model that was read from ONNX in order to be changed and written again.

Large constants stay in the file and are read on each use, so memory does not grow with the model.
"""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from onnx import ModelProto, TensorProto

from octavo.dtypes.elements import from_onnx
from octavo.formats.onnx_external import ModelFiles
from octavo.formats.onnx_file import locate, parse
from octavo.formats.onnx_reader import Source, checked_source, files_for, read_parsed
from octavo.formats.onnx_tensors import external_fields, read_tensor
from octavo.graph.model import Model
from octavo.graph.nodes import TensorType, Value


@dataclass(frozen=True)
class Document:
    """`opsets` has the version of each domain that the source imports, with "" for ONNX's own.
    `files` are those that the model comes from, and `bytes` is its size there or in memory."""

    model: Model
    opsets: Mapping[str, int]
    files: tuple[Path, ...]
    bytes: int


def read_document(source: Source) -> Document:
    """Read a model from a path, from bytes or from a message, which is left as it was."""
    source = checked_source(source)
    files = files_for(source)
    if isinstance(source, Path):
        proto = locate(source, files)
        lazy, paths = _take_external(proto, files)
        model = read_parsed(proto, {}, files, lazy)
        paths = {source.resolve(), *paths, *files.stamps}
        size = sum(path.stat().st_size for path in paths)
    else:
        proto, weights = (source, {}) if isinstance(source, ModelProto) else parse(source, files)
        parts = *proto.graph.initializer, *proto.graph.node
        size = len(source) if isinstance(source, bytes) else sum(x.ByteSize() for x in parts)
        model, paths = read_parsed(proto, weights, files, {}), set()
    opsets = {
        "" if entry.domain == "ai.onnx" else entry.domain: entry.version
        for importer in (*proto.functions, proto)
        for entry in importer.opset_import
    }
    return Document(model, opsets, tuple(sorted(paths)), size)


def _take_external(proto: ModelProto, files: ModelFiles) -> tuple[dict[str, Value], set[Path]]:
    """Remove the initializers whose data is in a file. Return constants for them, and the files."""
    values: dict[str, Value] = {}
    paths: set[Path] = set()
    tensors, later = proto.graph.initializer, set[str]()
    for position in reversed(range(len(tensors))):
        tensor = tensors[position]
        if tensor.name in later:  # The last of one name counts.
            del tensors[position]
            continue
        later.add(tensor.name)
        if tensor.data_location == TensorProto.EXTERNAL:
            known = TensorType(from_onnx(tensor.data_type), tuple(tensor.dims))
            load = partial(read_tensor, deepcopy(tensor), files)
            values[tensor.name] = Value(tensor.name, known, load)
            paths.add(path := files.find(external_fields(tensor), tensor.name))
            if not path.is_file():
                load()  # This says what is missing.
            del tensors[position]
    return values, paths
