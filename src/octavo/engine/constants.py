"""Load a plan's constants, so that each weight is in memory once."""

from __future__ import annotations

import hashlib
import heapq
from collections.abc import Collection, Hashable, MutableMapping, Sequence
from typing import Any

from octavo.compiler.rewriting import frozen
from octavo.dtypes.elements import Array, name_of
from octavo.formats.packed_weights import (
    EXACT_CASTS,
    NIBBLE_PANELS,
    RECOVERABLE,
    Move,
    Packed,
    Packing,
    Source,
)
from octavo.graph.dims import product, typical
from octavo.graph.nodes import Value, topological_order
from octavo.ops.core.interpreter import blaming
from octavo.runtime.executor import contiguous

Shared = MutableMapping[Hashable, Array]

# Looking for an equal array would take longer than computing one that is smaller than this.
_SHARED_ELEMENTS = 4096


def load_constants(values: Sequence[Value], shared: Shared, *, owned: bool) -> list[Array]:
    """Return the arrays. Plans share those with equal recipes.

    If the model's constants are `owned`, each weight gives way to its packed form once that exists.
    """
    packings = packings_among(values) if owned else {}
    kept = read_directly(values, packings) if packings else set()
    # A weight is in memory twice while it is packed, so the largest goes before the others.
    largest = heapq.nlargest(1, packings, key=lambda value: typical(product(value.shape)))
    with blaming("the model's constants"):
        arrays = {value: _load(value, shared) for value in values if value not in packings}
        for value in dict.fromkeys([*largest, *packings]):
            arrays[value] = load_packed(value, packings[value], shared, kept)
    return [arrays[value] for value in values]


def packings_among(values: Sequence[Value]) -> dict[Value, Packing]:
    """Return the constants that are the model's weights in another order, with nothing lost."""
    packings = {}
    for value in values:
        if (node := value.producer) and node.op in ("octavo.PackPanels", "octavo.PackNibbles"):
            sources, first = tuple(map(_source, node.operands)), node.operands[0]
            if 0 not in first.shape and not any(source.value.producer for source in sources):
                attributes = dict(node.attributes)
                layout = attributes.pop("layout", NIBBLE_PANELS)
                packings[value] = Packing(layout, attributes, sources)
    return packings


def read_directly(values: Sequence[Value], packings: Collection[Value]) -> set[Value]:
    """Return all that lies behind the constants that are not packings."""
    others = [value for value in values if value not in packings]
    nodes = topological_order(others, through_constants=True)
    return {*others, *(value for node in nodes for value in node.operands)}


def load_packed(value: Value, packing: Packing, shared: Shared, kept: Collection[Value]) -> Array:
    """Return a packed weight, which from now on stands for its sources, but for those `kept`."""
    if isinstance(held := packing.sources[0].value.load, Packed):
        same = held.position == 0 and held.packing == packing and held.array.shape == value.shape
        return contiguous(held.array) if same else _load(value, shared)
    array = value.constant
    for position, (source, _) in enumerate(packing.sources[:RECOVERABLE]):
        if not isinstance(source.load, Packed):
            source.load = Packed(packing, array, position, source.load if source in kept else None)
    return array


def _source(value: Value) -> Source:
    """Follow a constant back through the steps that can be undone."""
    moves: list[Move] = []
    while (node := value.producer) and node.operands and (x := node.operands[0]).type:
        cast = (name_of(x.dtype), name_of(value.dtype))
        if node.op in ("Reshape", "Identity"):
            moves += [("reshape", value.shape)] * (x.shape != value.shape)
        elif node.op == "Transpose":
            moves.append(("transpose", tuple(node.attributes["perm"] or range(x.ndim)[::-1])))
        elif node.op == "octavo.PackFields" and cast[0].endswith(f"int{node.attributes['bits']}"):
            moves.append(("fields", (node.attributes["bits"], node.attributes["multiple"])))
        elif node.op == "octavo.Map" and cast in EXACT_CASTS and _only_casts(node.attributes):
            moves.append(("cast", cast[1]))
        else:
            break
        value = x
    return Source(value, tuple(reversed(moves)))


def _only_casts(attributes: dict[str, Any]) -> bool:
    expr, *others = attributes["expressions"]
    if others or expr.op != "cast":
        return False
    return expr.arguments[0].op == "operand" and expr.arguments[0].payload == 0


def _load(value: Value, shared: Shared) -> Array:
    if product(value.shape) < _SHARED_ELEMENTS:
        return contiguous(value.constant)
    if (array := shared.get(key := _recipe(value))) is None:
        array = shared[key] = contiguous(value.constant)
    return array


def _recipe(last: Value) -> Hashable:
    """Return a key that is equal only for constants that are computed alike."""
    steps: dict[Value, bytes] = {}
    large: dict[Value, int] = {}

    def key(value: Value) -> Hashable:
        if value in steps:
            return steps[value]
        if value.type and product(value.shape) <= 64 and not value.dtype.hasobject:
            return frozen(value.constant)
        return large.setdefault(value, len(large))

    for node in topological_order([last], through_constants=True):
        step = repr((node.op, frozen(node.attributes), [v and key(v) for v in node.inputs]))
        for position, value in enumerate(node.outputs):
            steps[value] = hashlib.sha256(f"{position} {step}".encode()).digest()
    return key(last), *large
