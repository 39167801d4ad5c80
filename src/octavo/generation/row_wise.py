"""Decide whether a step of several tokens gives each the very bits that a step of its own would.

The kernels see to that for the operators here: no sum is ordered by the number of rows, and the
decode kernel divides a query's keys by their own number. Any other operator might let a step's
tokens affect one another, as a scale for a whole tensor does, or let the step's length affect them,
as LongRoPE does. So might attention that is spelled out, whose masked keys count toward the splits.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto

from octavo.generation.signature import GROUP_QUERY, Signature
from octavo.graph.nodes import Node, Value

_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sqrt", "Cast", "Identity"),
    *("Relu", "Sigmoid", "Tanh", "Erf", "Gelu"),
    *(f"com.microsoft.{name}Gelu" for name in ("", "Bias", "Fast", "Quick")),
    *(f"com.microsoft.Skip{name}LayerNormalization" for name in ("", "Simplified")),
}
_ALONG_AN_AXIS = {"LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization", "Split"}
_PRODUCTS = {"MatMul", "com.microsoft.MatMulNBits"}
_LOOKUPS = {"Gather", "com.microsoft.GatherBlockQuantized"}


class _Kind(Enum):
    CONSTANT = auto()
    INDICES = auto()  # The tokens or their positions.
    ROWS = auto()  # Its last axis belongs to one token, and is the same in any step.
    CACHE = auto()
    OTHER = auto()


def is_row_wise(signature: Signature, nodes: Sequence[Node]) -> bool:
    """`nodes` are in topological order."""
    controls = signature.controls
    kinds = {controls[x][0]: _Kind.INDICES for x in ("input_ids", "position_ids") if x in controls}
    kinds |= {state.past: _Kind.CACHE for state in signature.states}

    def kind_of(value: Value | None) -> _Kind:
        return _Kind.CONSTANT if not value or value.is_constant else kinds.get(value, _Kind.OTHER)

    for node in nodes:
        kind = _result(node, [*map(kind_of, node.inputs)])
        kinds |= dict.fromkeys(node.outputs, kind)
        if node.op == GROUP_QUERY and kind is _Kind.ROWS:
            kinds |= dict.fromkeys(node.outputs[1:], _Kind.CACHE)
    presents = {kind_of(state.present) for state in signature.states}
    return kind_of(signature.logits) is _Kind.ROWS and presents == {_Kind.CACHE}


def _result(node: Node, inputs: list[_Kind]) -> _Kind:
    varying: dict[int, _Kind] = {i: x for i, x in enumerate(inputs) if x is not _Kind.CONSTANT}
    if not varying:
        return _Kind.OTHER if node.op.startswith("Random") else _Kind.CONSTANT
    return _Kind.ROWS if _keeps_rows_apart(node, varying) else _Kind.OTHER


def _keeps_rows_apart(node: Node, varying: dict[int, _Kind]) -> bool:
    """`varying` has the kinds of the inputs that are not constants, by position."""
    attributes = node.attributes
    if node.op in _ELEMENTWISE:
        return {*varying.values()} == {_Kind.ROWS}
    if node.op in _LOOKUPS:
        axis = attributes.get("axis", attributes.get("gather_axis", 0))
        return varying == {1: _Kind.INDICES} and axis == 0
    if node.op == "com.microsoft.RotaryEmbedding":
        return varying == {0: _Kind.ROWS, 1: _Kind.INDICES}
    if node.op == GROUP_QUERY:
        allowed = dict.fromkeys((0, 1, 2), _Kind.ROWS) | dict.fromkeys((3, 4, 12, 13), _Kind.CACHE)
        allowed |= {5: _Kind.OTHER, 6: _Kind.OTHER, 9: _Kind.INDICES}  # Lengths, and positions.
        is_plain = attributes.get("causal", 1) and not attributes.get("qk_output")
        return bool(is_plain) and not node.input(10) and varying.items() <= allowed.items()
    if varying != {0: _Kind.ROWS}:
        return False
    if node.op == "Reshape":  # As around a norm of each head. It has to work for one token too.
        shape = node.operands[1]
        return shape.is_constant and shape.shape == (3,) and shape.integers()[-1] > 0
    if node.op in _ALONG_AN_AXIS:
        return attributes.get("axis", 0 if node.op == "Split" else -1) in (-1, 2)
    return node.op in _PRODUCTS
