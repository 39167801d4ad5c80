"""Apply a rule to every node of a graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from octavo.graph.dims import product
from octavo.graph.nodes import Graph, Node, Value
from octavo.ops.core.interpreter import blaming
from octavo.ops.core.table import lookup

# Returns the values that replace a node's outputs, or None to keep the node.
Rule = Callable[[Node, "Uses"], "Sequence[Value] | Value | None"]


class Uses:
    """The nodes that read each value, with None for the graph's outputs.

    Rules ask this whether a rewrite pays. Whether it is right never depends on it.
    """

    def __init__(self, graph: Graph, nodes: Sequence[Node]) -> None:
        self.readers: dict[Value, list[Node | None]] = defaultdict(list)
        for node in nodes:
            for value in dict.fromkeys(node.operands):
                self.readers[value].append(node)
        for value in graph.outputs:
            self.readers[value].append(None)

    def is_private(self, value: Value) -> bool:
        return len(self.readers[value]) <= 1


def rewrite(graph: Graph, *rules: Rule) -> bool:
    """Apply each rule in turn to the whole graph, and return whether the last changed anything."""
    is_stale = True
    for rule in rules:
        if is_stale:
            nodes = graph.nodes()
            uses = Uses(graph, nodes)
        is_stale = _apply(graph, rule, nodes, uses)
    return is_stale


def _apply(graph: Graph, rule: Rule, nodes: Sequence[Node], uses: Uses) -> bool:
    """Visit producers before their readers.

    A replacement means the same as what it replaces, so it takes that value's name if it has none.
    The step-by-step check finds a step's definition in the original graph by those names.
    """
    replaced: dict[Value, Value] = {}
    stale: set[Node | None] = set()
    for node in nodes:
        if node in stale:
            node.inputs = [value and replaced.get(value, value) for value in node.inputs]
        try:
            results = rule(node, uses)
        except Exception:
            with blaming(node):
                raise
        if results is not None:
            results = [results] if isinstance(results, Value) else results
            for old, new in zip(node.outputs, results, strict=True):
                replaced[old] = new
                stale.update(uses.readers[old])
                inherit(new, old, node)
                others = [reader for reader in uses.readers[new] if reader is not node]
                uses.readers[new] = others + uses.readers[old]
    graph.outputs = [replaced.get(value, value) for value in graph.outputs]
    return bool(replaced)


def inherit(new: Value, old: Value, node: Node) -> None:
    new.name = new.name or old.name
    if new.producer and not new.producer.name:
        new.producer.name = node.name


def made_by(value: Value | None, *operators: str) -> Node | None:
    """Return the value's producer if it is one of these operators."""
    node = value and value.producer
    return node if node and node.op in operators else None


def permutation_of(transpose: Node) -> tuple[int, ...]:
    return tuple(transpose.attributes["perm"] or reversed(range(transpose.outputs[0].ndim)))


def before_round_trip(x: Value, uses: Uses) -> Value:
    """Look through reshapes that end in the shape that they began with, and that nothing else
    reads."""
    inner = x
    while (move := made_by(inner, "Reshape")) and uses.is_private(inner := move.operands[0]):
        x = inner if inner.shape == x.shape else x
    return x


def common_subexpressions() -> Rule:
    """Return a rule that computes once what several nodes compute alike."""
    seen: dict[Hashable, Node] = {}

    def identity(value: Value | None) -> Hashable:
        if value and value.is_constant and value.type and product(value.shape) <= 16:
            return value.type, value.constant.tobytes()
        return value

    def rule(node: Node, _: Uses) -> Sequence[Value] | None:
        if not lookup(node.op).pure:
            return None
        key = (node.op, len(node.outputs), *map(identity, node.inputs), frozen(node.attributes))
        first = seen.setdefault(key, node)
        return None if first is node else first.outputs

    return rule


def frozen(attribute: Any) -> Hashable:
    """Return a key that is equal only for equal attributes."""
    if isinstance(attribute, dict):
        return tuple((name, frozen(attribute[name])) for name in sorted(attribute))
    if isinstance(attribute, list | tuple):
        return tuple(map(frozen, attribute))
    if hasattr(attribute, "tobytes"):
        return attribute.dtype, attribute.shape, attribute.tobytes()
    return attribute
