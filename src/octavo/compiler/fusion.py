"""Fusion nodes: several nodes of a graph that are meant to become one step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from octavo.graph.nodes import Node, Value
from octavo.ops.core.table import Trait, lookup


class Chain(NamedTuple):
    """A node, the Map that is its epilogue, the LookUp that the epilogue's bytes go through, and
    the node that observes the result's range."""

    anchor: Node
    epilogue: Node | None = None
    table: Node | None = None
    observer: Node | None = None

    @property
    def members(self) -> list[Node]:
        return [node for node in self if node is not None]

    @property
    def result(self) -> Value:
        return (self.table or self.epilogue or self.anchor).outputs[0]


class Fusion(Node):
    """Takes the place of its chains' nodes, as the producer of their results. There are several
    chains if matrix products share their left operand. The members keep their own inputs and
    outputs, so lowering can still take them one by one."""

    def __init__(self, chains: Sequence[Chain]) -> None:
        self.chains = chains
        self.members = [node for chain in chains for node in chain.members]
        inner = {value for node in self.members for value in node.outputs}
        inputs = dict.fromkeys(v for node in self.members for v in node.operands if v not in inner)
        results = [chain.result for chain in chains]
        ranges = [chain.observer.outputs[0] for chain in chains if chain.observer]
        super().__init__("octavo.Fusion", [*inputs], [*results, *ranges], name=self.members[0].name)


def chains_of(node: Node) -> Sequence[Chain]:
    return node.chains if isinstance(node, Fusion) else [Chain(node)]


def without_fusions(nodes: Iterable[Node]) -> list[Node]:
    return [member for node in nodes for chain in chains_of(node) for member in chain.members]


def has_trait(node: Node | None, traits: Trait) -> bool:
    """Whether there is a node, and its operator has any of these traits."""
    return (
        node is not None and not isinstance(node, Fusion) and bool(lookup(node.op).traits & traits)
    )
