"""The last passes, which gather the nodes that one kernel can do into a `Fusion`."""

from __future__ import annotations

from collections.abc import Hashable

from octavo.compiler.fusion import Chain, Fusion, chains_of, has_trait
from octavo.compiler.passes.merging import reduces
from octavo.compiler.rewriting import Uses, frozen
from octavo.graph.nodes import Graph, Node
from octavo.jit.targets.target import Target
from octavo.kernels.elementwise.expressions import obstacle
from octavo.ops.core.table import Trait

_TAKES_EPILOGUE = Trait.MATRIX_PRODUCT | Trait.CONVOLUTION | Trait.POOL
# Each matrix's epilogue is code of its own.
_MAX_CHAINS = 4


def fuse_epilogues(graph: Graph, target: Target) -> None:
    """A Map becomes the epilogue of a GEMM, a convolution or a pool that only it reads."""
    nodes = graph.nodes()
    uses = Uses(graph, nodes)
    for node in nodes:
        if node.op != "octavo.Map" or len(node.outputs) > 1:
            continue
        for value in reversed(node.operands):
            anchor = None if value.is_constant else value.producer
            if anchor and has_trait(anchor, _TAKES_EPILOGUE) and len(anchor.outputs) == 1:
                (expression,) = node.attributes["expressions"]
                pointwise = not reduces(expression) and not obstacle(expression, target)
                if pointwise and uses.is_private(value) and value.shape == node.outputs[0].shape:
                    Fusion([Chain(anchor, node)])
                    break


def fuse_tables(graph: Graph, target: Target) -> None:
    """A product's epilogue looks its bytes up as it stores them, if nothing else reads them. With
    few registers, a step of its own is quicker."""
    if target.registers < 32:
        return
    nodes = graph.nodes()
    uses = Uses(graph, nodes)
    for node in (node for node in nodes if node.op == "octavo.LookUp"):
        value = node.operands[0]
        if isinstance(value.producer, Fusion) and uses.is_private(value):
            (chain,) = value.producer.chains
            if has_trait(chain.anchor, Trait.MATRIX_PRODUCT | Trait.CONVOLUTION):
                Fusion([chain._replace(table=node)])


def fuse_range_observers(graph: Graph) -> None:
    """The kernel that writes a value also finds its range, for dynamic quantization."""
    for node in graph.nodes():
        if node.op != "octavo.ObserveRange":
            continue
        (value,) = node.operands
        while value.producer and has_trait(value.producer, Trait.PERMUTATION):
            value = value.producer.operands[0]
        if value.is_constant or not value.producer or len(value.producer.outputs) > 1:
            continue
        (chain,) = chains_of(value.producer)
        if chain.anchor.op == "octavo.Map" or has_trait(
            chain.anchor, _TAKES_EPILOGUE | Trait.ATTENTION
        ):
            node.inputs = [value]
            Fusion([chain._replace(observer=node)])


def fuse_horizontally(graph: Graph) -> None:
    """Join matrix products of the same rows, such as those for queries, keys and values.

    The rows are then packed once, and the threads meet once. The weights stay apart, so they are
    still used from the model's file.
    """
    positions: dict[Node, int] = {}
    groups: list[tuple[int, list[Chain]]] = []
    open_groups: dict[Hashable, tuple[int, list[Chain]]] = {}
    for position, node in enumerate(graph.nodes()):
        positions[node] = position
        (chain,) = chains_of(node)
        if (key := _left_side(chain.anchor)) is None:
            continue
        start, chains = open_groups.get(key, (0, []))
        if 0 < len(chains) < _MAX_CHAINS and _can_join(node, chains, start, positions):
            chains.append(chain)
        else:
            groups.append((position, [chain]))
            open_groups[key] = groups[-1]
    for _, chains in groups:
        if len(chains) > 1:
            Fusion(chains)


def _left_side(node: Node) -> Hashable | None:
    """Return what products must have in common to be joined, if this one has a constant matrix."""
    if not has_trait(node, Trait.MATRIX_PRODUCT) or not node.operands[1].is_constant:
        return None
    inputs = [value and (value.dtype if value.is_constant else value) for value in node.inputs]
    attributes = {name: x for name, x in node.attributes.items() if name != "N"}
    return node.op, node.operands[0], *inputs[1:], frozen(attributes)


def _can_join(node: Node, chains: list[Chain], start: int, positions: dict[Node, int]) -> bool:
    """Whether all that a node reads is known where a group starts, but for the group's results,
    which its epilogue may read element by element."""
    (own,) = chains_of(node)
    in_place = {x.result for x in chains if x.result.shape == own.result.shape}
    in_place.difference_update(own.anchor.operands)
    return all(
        value in in_place
        or value.is_constant
        or not value.producer
        or positions[value.producer] < start
        for value in node.operands
    )
