"""Edits of a decoder's graph for text generation. The graph is as a file gives it, with no types.

They are in this layer because cached plans are keyed by its source.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from octavo.errors import UnsupportedError
from octavo.graph.nodes import Node, Value, constant, untyped

_GROUP_QUERY = "com.microsoft.GroupQueryAttention"
# The positions of a past and its scales among that operator's inputs, and of theirs in its outputs.
_CACHE_POSITIONS = ((3, 12, 1, 4), (4, 13, 2, 5))


def last_positions(logits: Value, tokens: Value, scored: Value | None) -> Value:
    """Return the logits of as many of the last tokens as `scored` has columns, or else of one. The
    compiler then multiplies only those rows by the vocabulary."""
    start, stop, axis = (constant(np.array([n], np.int64)) for n in (-1, 2**63 - 1, 1))
    if scored:
        start = untyped("Sub", *(untyped("Shape", x, start=1) for x in (tokens, scored)))
    return untyped("Slice", logits, start, stop, axis)


def let_caches_grow(nodes: list[Node]) -> None:
    """Keep the tokens that leave a sliding window. Attention still reads only the window, but a
    step appends in place, and a conversation can go back to any earlier point."""
    for node in nodes:
        if node.op == _GROUP_QUERY:
            node.attributes = {**node.attributes, "sliding_window_cache": 0}


def quantize_caches(
    nodes: list[Node], caches: Collection[tuple[Value, Value]]
) -> list[tuple[Value, Value, Value]]:
    """Make each past int8, with a scale for each token and head in a cache of its own.

    Return for each pair of a past and a present the int8 present, and the scales' past and present.
    """
    scales = {past: Value() for past, _ in caches}
    integers: dict[Value, Value] = {}
    presents = {present for _, present in caches}
    for node in nodes:
        node.inputs = [
            _copied(value) if _copied(value) in scales else value for value in node.inputs
        ]
        if node.op == _GROUP_QUERY and node.input(3) in scales and node.input(4) in scales:
            _quantize_group_query(node, scales)
            integers |= {present: present for present in node.outputs[1:3]}
        elif _appends(node) and node.outputs[0] in presents and node.operands[0] in scales:
            integers[node.outputs[0]] = _quantize_concat(node, scales)
    for past, present in caches:
        if present not in integers:
            raise UnsupportedError(
                f'kv_cache="int8" needs caches that GroupQueryAttention or Concat extends, but '
                f'"{past.name}" is not one; leave kv_cache out for this model'
            )
    return [(integers[present], scales[past], scales[present]) for past, present in caches]


def _copied(value: Value | None) -> Value | None:
    """Return what a value is a mere copy of, if anything."""
    node = value and value.producer
    is_copy = node and node.op in ("Identity", "Concat") and len(node.inputs) == 1
    return node.inputs[0] if node and is_copy else None


def _appends(node: Node) -> bool:
    return node.op == "Concat" and len(node.inputs) == 2 and node.attributes["axis"] in (2, -2)


def _quantize_group_query(node: Node, scales: dict[Value, Value]) -> None:
    inputs = [*node.inputs, *[None] * (14 - len(node.inputs))]
    outputs = [*node.outputs, *(Value() for _ in range(6 - len(node.outputs)))]
    for past, past_scales, present, present_scales in _CACHE_POSITIONS:
        inputs[past_scales] = scales[inputs[past]]  # type: ignore[index]
        scales[outputs[present]] = outputs[present_scales]
    formats = {"k_quant_type": "PER_TOKEN", "v_quant_type": "PER_TOKEN", "kv_cache_bit_width": 8}
    Node(node.op, inputs, outputs, node.attributes | formats, node.name)


def _quantize_concat(node: Node, scales: dict[Value, Value]) -> Value:
    """Return the int8 present. The readers of the old one get it dequantized."""
    (past, new), (present,) = node.operands, node.outputs
    new_integers, new_scales = Node("octavo.QuantizeRows", [new], [Value(), Value()]).outputs
    integers = untyped("Concat", past, new_integers, axis=2)
    scales[present] = untyped("Concat", scales[past], new_scales, axis=2)
    Node("octavo.DequantizeRows", [integers, scales[present], new], [present], name=node.name)
    return integers
