"""Work out what each input and output of a decoder is for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from octavo.errors import UnsupportedError
from octavo.formats.onnx_lengths import is_data
from octavo.graph.model import Model, Port
from octavo.graph.nodes import Node, Value

GROUP_QUERY = "com.microsoft.GroupQueryAttention"
# The inputs that are not state, by a part of the names that `transformers` gives them.
_ROLES_BY_NAME = {
    "cache_position": "cache_position",
    "position": "position_ids",
    "mask": "attention_mask",
    "token_type": "token_type_ids",
    "use_cache": "use_cache_branch",
    "logits_to_keep": "logits_to_keep",
    "input_ids": "input_ids",
}
# An exporter that loses the names keeps the order of the arguments of `forward`.
_ROLES_BY_ORDER = ("input_ids", "attention_mask", "position_ids")


@dataclass(frozen=True)
class State:
    """An input that an output of the previous step feeds. A KV cache has an axis of tokens; a
    recurrent or convolution state has none."""

    past: Value
    present: Value
    port: Port
    batch_axis: int
    token_axis: int | None


@dataclass(frozen=True)
class Signature:
    """`controls` are the inputs that are not state, by their role.

    `padding` says on which side a batch pads its shorter sequences, or is None if the model cannot
    take a batch. `rotary_length` is how many positions its tables have. Past `switch_length` the
    model changes its rotary embedding, which outdates a cache from before.
    """

    controls: dict[str, tuple[Value, Port]]
    states: list[State]
    logits: Value
    logits_rank: int
    padding: str | None
    rotary_length: int | None
    switch_length: int | None


def read_signature(model: Model, configured: Mapping[str, Any]) -> Signature:
    """`configured` maps roles to the names of inputs and outputs, as genai_config.json does."""
    nodes, ports = model.graph.nodes(), dict(zip(model.graph.inputs, model.inputs, strict=True))
    controls = _controls(ports, configured)
    logits, logits_port = _logits(model, configured)
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in nodes:
        for value in node.operands:
            readers[value].append(node)

    tokens = controls["input_ids"][1]
    assert tokens.shape
    states, free = [], [value for value in model.graph.outputs if value is not logits]
    for past in (value for value in ports if all(value is not v for v, _ in controls.values())):
        present = _nearest(past, free, readers)
        if present is None or not ports[past].shape:
            _refuse(f'no output of a declared shape continues its input "{ports[past].name}"')
        free.remove(present)
        states.append(_state(past, present, ports[past], tokens.shape[0]))
    mask = controls.get("attention_mask", (None, tokens))[1]
    if tokens.shape[1] != 1 and isinstance(tokens.shape[1], int):
        _refuse(f'its input "{tokens.name}" has a fixed length')
    if mask is not tokens and (len(mask.shape or ()) != 2 or isinstance(mask.shape[1], int)):  # type: ignore[index]
        _refuse(f'its input "{mask.name}" is not [batch, total length] with a free length')

    group_queries = [node for node in nodes if node.op == GROUP_QUERY]
    padding = None
    if "attention_mask" in controls and states and not isinstance(tokens.shape[0], int):
        if group_queries:  # It takes each length, if the model counts those in the mask.
            padding = "right" if is_data(group_queries[0].inputs[5] or logits) else None
        elif "position_ids" in controls:
            padding = "left"
    tables = (node.input(7) for node in group_queries)
    return Signature(
        controls,
        states,
        logits,
        len(logits_port.shape or "BSV"),
        padding,
        min((int(t.shape[0]) for t in tables if t and t.is_constant and t.ndim), default=None),
        _switch_length(nodes),
    )


def _refuse(reason: str) -> NoReturn:
    raise UnsupportedError(
        f"the model is not a decoder that can generate text: {reason}; export it for text "
        "generation with a KV cache and dynamic axes"
    )


def _controls(
    ports: Mapping[Value, Port], configured: Mapping[str, Any]
) -> dict[str, tuple[Value, Port]]:
    controls, unnamed = {}, []
    for value, port in ports.items():
        roles = [role for role in _ROLES_BY_ORDER if configured.get(role) == port.name]
        roles += [role for part, role in _ROLES_BY_NAME.items() if part in port.name.lower()]
        if roles:
            controls[roles[0]] = value, port
        elif port.dtype in ("int32", "int64", "bool") and len(port.shape or ()) == 2:
            unnamed.append((value, port))
    controls |= zip(
        [role for role in _ROLES_BY_ORDER if role not in controls], unnamed, strict=False
    )
    if "input_ids" not in controls or len(controls["input_ids"][1].shape or ()) != 2:
        _refuse("it has no integer input of tokens, [batch, length]")
    return controls


def _logits(model: Model, configured: Mapping[str, Any]) -> tuple[Value, Port]:
    outputs = list(zip(model.graph.outputs, model.outputs, strict=True))
    named = [pair for pair in outputs if pair[1].name == configured.get("logits", "logits")]
    likely = [pair for pair in outputs if pair[1].shape is None or len(pair[1].shape) == 3]
    if not (found := named or [pair for pair in likely if "hidden" not in pair[1].name]):
        _refuse("it has no output of logits, [batch, length, vocabulary]")
    return found[0]


def _nearest(
    past: Value, outputs: list[Value], readers: Mapping[Value, list[Node]]
) -> Value | None:
    """Return the output that the fewest nodes lead to, and of several, the first."""
    reached, front = {past}, [past]
    while front:
        if found := next((value for value in outputs if value in reached), None):
            return found
        following = {v for value in front for node in readers[value] for v in node.outputs}
        front = list(following - reached)
        reached |= following
    return None


def _state(past: Value, present: Value, port: Port, batch: int | str | None) -> State:
    """The axes get the same names in every state, so that the compiler knows them to be equal."""
    shape = list(port.shape or ())
    batch_axis = shape.index(batch) if isinstance(batch, str) and batch in shape else 0
    free = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    token_axis = next(
        (axis for axis in (len(shape) - 2, *free) if axis in free and axis != batch_axis), None
    )
    if token_axis is not None:
        shape[token_axis] = "past tokens"
    return State(past, present, replace(port, shape=shape), batch_axis, token_axis)


def _switch_length(nodes: list[Node]) -> int | None:
    """Find `If(length > limit)`, by which LongRoPE models choose between two rotary tables."""
    for node in nodes:
        test = node.operands[0].producer if node.op == "If" else None
        if test and test.op == "Greater" and test.operands[1].is_constant:
            limit = test.operands[1].constant
            if limit.size == 1 and limit.dtype.kind == "i" and limit.item() > 1:
                return limit.item()
    return None
