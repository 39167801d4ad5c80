"""Give a graph types for inputs of given types, as far as they do not depend on data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from octavo.compiler.rewriting import inherit
from octavo.graph.assumptions import resolve
from octavo.graph.nodes import Graph, Node, TensorType, Value, topological_order
from octavo.ops.core.build import build
from octavo.ops.core.interpreter import blaming


@dataclass
class Stage:
    """A graph cut in three.

    A plan computes the values `results` from the `arguments`. Then the `dynamic` nodes run on
    arrays, since only that reveals their outputs' types. What needs those is the `rest`, which is
    None if nothing does.
    """

    arguments: list[Value]
    results: list[Value]
    dynamic: list[Node]
    rest: Graph | None
    rest_types: list[TensorType | None]


def infer(graph: Graph, input_types: Sequence[TensorType | None]) -> tuple[Stage, Graph]:
    """Return the first stage, and a new graph with types that gives its results."""
    typed = {
        value: Value(value.name, known)
        for value, known in zip(graph.inputs, input_types, strict=True)
        if known and not known.dtype.hasobject
    }
    arguments, read = list(typed), set[Value]()
    at_hand, dynamic = set(graph.inputs), []
    for node in topological_order(graph.outputs, at_hand):
        if not all(value in at_hand or value.is_constant for value in node.operands):
            continue
        read.update(node.operands)  # Even a dynamic node may have made assumptions about them.
        if outputs := _typed_outputs(node, typed):
            typed.update(zip(node.outputs, outputs, strict=True))
            at_hand.update(node.outputs)
        else:
            dynamic.append(node)

    results, rest = graph.outputs, None
    if dynamic or not all(value in typed or _is_numeric(value) for value in results):
        # Sizes and constants are computed again in the rest, where they would otherwise be data.
        passed = {v for v in at_hand if v not in typed or not _is_known(typed[v])}
        passed.update(value for node in dynamic for value in node.outputs)
        later = topological_order(graph.outputs, passed)
        needed = [*(value for node in later for value in node.operands), *graph.outputs]
        rest = Graph(list(dict.fromkeys(v for v in needed if v in passed)), graph.outputs)
        wanted = [*(value for node in dynamic for value in node.operands), *rest.inputs]
        results = [v for v in dict.fromkeys(wanted) if v in typed and v not in arguments]
        # A plan would copy an argument that is not contiguous, such as a cache for the rest.
        arguments = [value for value in arguments if value in read]
    inputs = [typed[value] for value in arguments]
    first = Graph(inputs, [typed.get(value, value) for value in results])
    for value in {*inputs, *(value for node in first.nodes() for value in node.outputs)}:
        if value.type:
            value.type = TensorType(value.dtype, tuple(map(resolve, value.shape)))
    rest_types = [typed[v].type if v in typed else None for v in rest.inputs] if rest else []
    return Stage(arguments, results, dynamic, rest, rest_types), first


def _typed_outputs(node: Node, typed: dict[Value, Value]) -> list[Value] | None:
    inputs = [value and typed.get(value, value) for value in node.inputs]
    if not all(value is None or _is_numeric(value) for value in inputs):
        return None
    with blaming(node):
        outputs = build(node.op, inputs, node.attributes, len(node.outputs))
    for new, old in zip(outputs, node.outputs, strict=True):
        if old.name and not _is_numeric(new):
            return None
        inherit(new, old, node)
    inner = topological_order(outputs, {value for value in inputs if value})
    for part in inner:
        part.name = part.name or node.name
    return outputs if all(_is_numeric(value) for part in inner for value in part.outputs) else None


def _is_numeric(value: Value) -> bool:
    return value.type is not None and not value.dtype.hasobject


def _is_known(value: Value) -> bool:
    return value.is_constant or value.symbolic is not None
