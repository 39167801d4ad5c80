"""Fill in what a model does not declare about its outputs, as far as inference shows it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import astuple

from octavo.dtypes.elements import name_of
from octavo.errors import OctavoError
from octavo.formats.container import compact_json
from octavo.formats.octavo_file import Identity
from octavo.graph.assumptions import Assumptions, resolve
from octavo.graph.dims import Dim, Size, Undecided
from octavo.graph.model import SPELLINGS, Model, Port
from octavo.graph.nodes import Graph, TensorType
from octavo.jit import cache, targets
from octavo.session.feeds import input_types

# Rules assume the ordinary case, such as a slice that ends inside its axis. Small inputs are what
# break that, so a size counts as fixed only if it holds for the first of these that fits.
_SMALL_SIZES = (1, 32)

Types = Sequence[TensorType | None]


def inferred_outputs(model: Model, inputs: Sequence[Port], identity: Identity) -> list[Port]:
    """`inputs` are the model's, perhaps with some sizes fixed. The result is kept in the cache."""
    question = repr(("outputs", identity.digest, list(map(astuple, inputs))))
    key = cache.key_of(question, targets.named("generic"), cache.COMPILER)
    if entry := cache.read(key):
        return [Port(*fields) for fields in json.loads(entry)]
    identity.confirm()
    with cache.lock:
        outputs = _infer_ports(model, inputs)
    identity.confirm()
    cache.write(key, compact_json(list(map(astuple, outputs))).encode())
    return outputs


def _infer_ports(model: Model, inputs: Sequence[Port]) -> list[Port]:
    types = input_types(inputs)
    if (found := _output_types(model.graph, types)) is None:
        return model.outputs
    general, is_assumed = found
    small = general
    for size in _SMALL_SIZES if is_assumed else ():
        if probed := _output_types(model.graph, [_with_size(known, size) for known in types]):
            small = probed[0]
            break
    names = {
        size: name
        for known, port in zip(types, inputs, strict=True)
        for size, name in zip(known.shape if known else (), port.shape or (), strict=True)
        if isinstance(size, Dim)
    }
    return [_merged(*parts, names) for parts in zip(model.outputs, general, small, strict=True)]


def _output_types(graph: Graph, types: Types) -> tuple[Types, bool] | None:
    """Return the types that do not depend on data, and whether anything was assumed for them."""
    from octavo.compiler.inference import infer

    try:
        with Assumptions().recording() as assumptions:
            stage, typed = infer(graph, types)
            known = {value: value.type for value in graph.outputs if value.is_constant}
            known |= dict(zip(stage.results, (value.type for value in typed.outputs), strict=True))
            if stage.rest:
                known |= dict(zip(stage.rest.inputs, stage.rest_types, strict=True))
            found = [known.get(value) for value in graph.outputs]
            resolved = [t and TensorType(t.dtype, tuple(map(resolve, t.shape))) for t in found]
    except (OctavoError, Undecided):
        return None
    return resolved, bool(assumptions.non_negative)


def _with_size(known: TensorType | None, size: int) -> TensorType | None:
    return known and TensorType(
        known.dtype, tuple(size if isinstance(n, Dim) else n for n in known.shape)
    )


def _merged(
    port: Port,
    known: TensorType | None,
    small: TensorType | None,
    names: dict[Dim, int | str | None],
) -> Port:
    """As in ONNX Runtime, a fixed size replaces a declared name, and a name fills only a gap."""
    if known is None or small is None or len(known.shape) != len(small.shape):
        return port
    declared = [None] * len(known.shape) if port.shape is None else port.shape
    if len(declared) != len(known.shape) or (port.type and not port.dtype):
        return port

    def size_of(stated: int | str | None, size: Size, probed: Size) -> int | str | None:
        if isinstance(size, Dim):
            return names.get(size) if stated is None else stated
        return int(size) if size == probed and not isinstance(stated, int) else stated

    dtype = port.dtype or name_of(known.dtype)
    shape = list(map(size_of, declared, known.shape, small.shape))
    return Port(port.name, f"tensor({SPELLINGS[dtype]})", shape, dtype)
