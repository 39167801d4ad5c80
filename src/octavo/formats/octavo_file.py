"""Read and write `.octavo` files, as docs/file-format.md specifies them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, partial
from typing import Any, BinaryIO, NamedTuple, Protocol

from octavo.dtypes.elements import Array, element, name_of
from octavo.errors import InvalidModelError, OctavoError, UnsupportedError
from octavo.files import FilePath, Stamp
from octavo.formats import file_facts
from octavo.formats.container import (
    Container,
    compact_json,
    dump_container,
    is_shape,
    read_container,
    stored_bytes,
)
from octavo.formats.graph_json import Decoder, Encoder
from octavo.formats.mapping import MappedFile, unchanged
from octavo.formats.packed_weights import RECOVERABLE, Packed, Packing, Source
from octavo.graph.model import SPELLINGS, Model, Port, Provenance
from octavo.graph.nodes import TensorType, Value

VERSION = 1
_VERSION_KEY, _MODEL_KEY, _DIGEST_KEY = "octavo.version", "octavo.model", "octavo.sha256"
# Equal tensors up to this size are stored once. Exporters repeat small constants by the hundred.
_SHARED_BYTES = 256


class Identity(NamedTuple):
    """What lets plans for a model be cached: a digest of its contents, and numbers for its values.

    `confirm` raises unless the model is sound and its weights are still those of the digest. It
    checks every node, so it is called only when no plan shows that this has been done before, and
    again before a plan is stored. Each use of weights that are `mapped` must be bracketed.
    """

    digest: str
    values: Sequence[Value]
    confirm: Callable[[], None] = lambda: None
    mapped: MappedFile | None = None


class Stored(Protocol):
    """A tensor in a file."""

    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def array(self) -> Array: ...


def identify(model: Model) -> Identity:
    """Return the identity of a model that did not come from one of these files."""
    return identity_of(*describe(model))


def identity_of(description: Any, arrays: Mapping[str, Array], values: list[Value]) -> Identity:
    types = [(name_of(array.dtype), array.shape) for array in arrays.values()]
    text = compact_json([description, types]).encode()
    return Identity(_digest([text, *map(stored_bytes, arrays.values())]), values)


def dump_octavo(model: Model, file: BinaryIO) -> None:
    """Write a model. Each weight that has been packed is stored that way."""
    from octavo.ops.upgrade.rewrites import NEWEST_OPSET

    description, arrays, _ = describe(model)
    metadata = {
        _VERSION_KEY: str(VERSION),
        _MODEL_KEY: compact_json({"opset": NEWEST_OPSET, **description}),
        _DIGEST_KEY: _digest(map(stored_bytes, arrays.values())),
    }
    dump_container(file, arrays, metadata, packed=False)


def read_octavo(source: FilePath | bytes) -> tuple[Model, Identity]:
    """Map a file and check its weights. Its graph is sound only once it is confirmed."""
    label = "the model" if isinstance(source, bytes) else f'"{source}"'
    settled = None if isinstance(source, bytes) else file_facts.settled_stamp(source)
    container = read_container(source, "the model file")
    stamp = settled if settled == container.stamp else None
    if _MODEL_KEY not in container.metadata:
        raise InvalidModelError(f"{label} holds tensors, not a model; open it with octavo.load")
    mapped, digest = container.mapped, _digest([container.header])
    with unchanged(mapped), _damaged(label):
        if (version := int(container.metadata[_VERSION_KEY])) > VERSION:
            raise UnsupportedError(
                f"{label} has format version {version}, but this octavo reads up to version "
                f"{VERSION}; upgrade octavo, or pack the ONNX model again"
            )
        if version < 1 or not _matches_checksum(container, digest, stamp):
            raise ValueError("it does not match its checksum; download or pack it again")
        description = container.metadata[_MODEL_KEY]
        model, values = build_model(json.loads(description), container.entries)
    if mapped:
        mapped.is_intact = partial(_is_intact, digest)

    @cache
    def check_graph() -> None:
        from octavo.formats.octavo_checks import check_model

        with _damaged(label):
            check_model(json.loads(description), values)

    def confirm() -> None:
        with unchanged(mapped):
            check_graph()

    return model, Identity(digest, values, confirm, mapped)


def _matches_checksum(container: Container, header_digest: str, stamp: Stamp | None) -> bool:
    """Hash the weights, unless a file with this settled stamp has passed before."""
    question = f"intact {header_digest}"
    if stamp and file_facts.recall(question, stamp):
        return True
    stored = (entry.data for entry in container.entries.values())
    matches = _digest(stored) == container.metadata[_DIGEST_KEY]
    if stamp and matches:
        file_facts.remember(question, stamp, b"yes")
    return matches


def _is_intact(header_digest: str, contents: memoryview) -> bool:
    try:
        container = read_container(contents)
    except OctavoError:
        return False
    same_header = _digest([container.header]) == header_digest
    return same_header and _matches_checksum(container, header_digest, None)


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


@contextmanager
def _damaged(label: str) -> Iterator[None]:
    """Report what goes wrong in following a description that has the wrong structure."""
    try:
        yield
    except KeyError as error:
        raise InvalidModelError(f"{label} is damaged: it lacks {error}") from error
    except (ValueError, TypeError, AttributeError, IndexError, ArithmeticError) as error:
        raise InvalidModelError(f"{label} is damaged: {error}") from error
    except RecursionError as error:
        raise InvalidModelError(f"{label} is damaged: it nests too deeply") from error


def describe(model: Model) -> tuple[dict[str, Any], dict[str, Array], list[Value]]:
    """Return a model as JSON, the arrays that it names, and the values that it numbers."""
    arrays: dict[str, Array] = {}
    names: dict[Any, str] = {}

    def store(array: Array) -> str:
        small = array.nbytes <= _SHARED_BYTES and not array.dtype.hasobject
        key = (array.dtype, array.shape, array.tobytes()) if small else id(array)
        name = names.setdefault(key, f"t{len(names)}")
        arrays[name] = array
        return name

    encoder = Encoder(store)
    graph, overridable = encoder.graph(model.graph), encoder.add(list(model.overridable))
    constants, packed = [], []
    for number, value in enumerate(encoder.values):
        load = value.load
        if isinstance(load, Packed):
            if load.position == 0:
                sources = [_source_record(source, encoder) for source in load.packing.sources]
                packed.append(
                    {**load.packing._asdict(), "sources": sources, "tensor": store(load.array)}
                )
            load = load.kept
        if load:
            constants.append([number, store(load())])
    description = {
        "values": [value.name for value in encoder.values],
        "constants": constants,
        "packed": packed,
        "nodes": encoder.nodes,
        "graph": graph,
        "inputs": list(map(vars, model.inputs)),
        "outputs": list(map(vars, model.outputs)),
        "overridable": list(zip(overridable, map(vars, model.overridable.values()), strict=True)),
        "metadata": list(model.metadata.items()),
        "provenance": asdict(model.provenance),
    }
    return description, arrays, encoder.values


def _source_record(source: Source, encoder: Encoder) -> dict[str, Any]:
    (number,), (dtype, shape) = encoder.add([source.value]), source.types()[0]
    return {"value": number, "dtype": dtype, "shape": shape, "moves": source.moves}


def build_model(
    description: dict[str, Any], entries: Mapping[str, Stored]
) -> tuple[Model, list[Value]]:
    """Undo `describe`."""
    values = list(map(Value, description["values"]))
    for number, name in description["constants"]:
        value, entry = values[number], entries[name]
        value.type = TensorType(element(entry.dtype), entry.shape)
        # Strings are parsed, and codes narrower than their bytes are checked, only once.
        plain = value.dtype.kind in "iuf" and value.dtype.isbuiltin == 1
        value.load = entry.array if plain else cache(entry.array)
    decoder = Decoder(values, lambda name: _detached(entries[name].array()))
    for record in description["packed"]:
        _attach(record, decoder, entries[record["tensor"]].array())
    decoder.nodes(description["nodes"])
    model = Model(
        decoder.graph(description["graph"]),
        inputs=list(map(_port, description["inputs"])),
        outputs=list(map(_port, description["outputs"])),
        overridable={values[number]: _port(port) for number, port in description["overridable"]},
        metadata=dict(description["metadata"]),
        provenance=Provenance(**description["provenance"]),
    )
    ends = (model.inputs, model.outputs, model.graph.inputs, model.graph.outputs)
    if list(map(len, ends[:2])) != list(map(len, ends[2:])):
        raise ValueError("its graph does not have the inputs and outputs that it declares")
    return model, values


def _detached(attribute: Array) -> Array:
    """Copy it, since nodes outlive the session that lets go of the mapping."""
    copy = attribute.copy()
    copy.flags.writeable = False
    return copy


def _attach(record: dict[str, Any], decoder: Decoder, array: Array) -> None:
    sources = []
    for source in record["sources"]:
        value = decoder.values[source["value"]]
        known = TensorType(element(source["dtype"]), tuple(source["shape"]))
        if not is_shape(source["shape"]) or (value.type or known) != known:
            raise ValueError(f"the packed weight {value.name!r} has a wrong type")
        value.type = known
        sources.append(Source(value, decoder.attribute(source["moves"])))
    packing = Packing(record["layout"], record["fields"], tuple(sources))
    for position, (value, _) in enumerate(sources[:RECOVERABLE]):
        if position == 0 or not value.load:
            value.load = Packed(packing, array, position, value.load)


def _port(record: dict[str, Any]) -> Port:
    port = Port(**record)
    sizes = [] if port.shape is None else port.shape
    fixed = [size for size in sizes if size is not None and type(size) is not str]
    if {type(port.name), type(port.type), type(port.dtype)} != {str} or type(sizes) is not list:
        raise ValueError("an input or output is malformed")
    if any(type(size) is not int or not 0 <= size < 2**63 for size in fixed):
        raise ValueError(f"{port.name!r} has an impossible shape")
    declared = f"tensor({SPELLINGS[port.dtype]})" if port.dtype else None
    if port.type != declared and (declared or port.type[:6] == "tensor" or not _is_type(port.type)):
        raise ValueError(f"{port.name!r} has an impossible type")
    return port


def _is_type(spelled: str) -> bool:
    kind, _, inner = spelled.removesuffix(")").partition("(")
    if kind == "map":
        key, _, inner = inner.partition(",")
        return key in SPELLINGS.values() and _is_type(inner)
    if kind in ("seq", "optional"):
        return _is_type(inner)
    return inner in SPELLINGS.values() if kind in ("tensor", "sparse_tensor") else not spelled
