"""Read an ONNX model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from octavo.dtypes.elements import Array
from octavo.errors import InvalidModelError, InvalidTypeError
from octavo.formats.onnx_external import ModelFiles
from octavo.formats.onnx_file import parse
from octavo.formats.onnx_graph import GraphReader
from octavo.formats.onnx_ports import read_port
from octavo.formats.onnx_protobuf import ModelProto
from octavo.graph.model import Model, Provenance
from octavo.graph.nodes import Value

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto


def checked_source(source: Source) -> Path | bytes | ModelProto:
    if isinstance(source, str | os.PathLike):
        return Path(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not isinstance(source, ModelProto):
        raise InvalidTypeError(
            f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}"
        )
    if not source.HasField("graph"):
        raise InvalidModelError("the model has no graph")
    return source


def files_for(source: Path | bytes | ModelProto) -> ModelFiles:
    return ModelFiles(source if isinstance(source, Path) else None)


def read_onnx(source: Source, files: ModelFiles | None = None) -> Model:
    """Read a model from a path, from bytes or from a message. It keeps no tie to its source."""
    source = checked_source(source)
    files = files or files_for(source)
    proto, weights = (source, {}) if isinstance(source, ModelProto) else parse(source, files)
    return read_parsed(proto, weights, files, {})


def read_parsed(
    proto: ModelProto, weights: dict[int, Array], files: ModelFiles, given: Mapping[str, Value]
) -> Model:
    """`weights` are the bytes taken out of initializers; `given` stand in for further ones."""
    reader = GraphReader(proto, files)
    graph = reader.read(weights, given)
    ports = {info.name: read_port(info) for info in proto.graph.input}
    return Model(
        graph,
        inputs=[ports[value.name] for value in graph.inputs],
        outputs=[read_port(info) for info in proto.graph.output],
        overridable={value: ports[name] for value, name in reader.overridable.items()},
        metadata={entry.key: entry.value for entry in proto.metadata_props},
        provenance=Provenance(
            producer_name=proto.producer_name,
            graph_name=proto.graph.name,
            graph_description=proto.graph.doc_string,
            domain=proto.domain,
            description=proto.doc_string,
            version=proto.model_version,
        ),
    )
