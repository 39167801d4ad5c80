"""Merge neighbouring Maps, so that a chain of arithmetic is one pass over memory.

Row reductions are primitives too, so a layer norm or a softmax merges however it is spelled.
"""

from __future__ import annotations

import heapq

from octavo.compiler.fusion import has_trait
from octavo.compiler.rewriting import Uses, made_by
from octavo.graph import expression
from octavo.graph.assumptions import broadcast
from octavo.graph.dims import Shape, product
from octavo.graph.expression import Expr
from octavo.graph.memoizing import memoized
from octavo.graph.nodes import Graph, Node, Value
from octavo.graph.primitives import ROW_REDUCTIONS
from octavo.jit.targets.target import Target
from octavo.kernels.elementwise.expressions import cost, obstacle
from octavo.ops.core.table import Trait

# Past these, a kernel would spend its time moving values in and out of registers.
_MAX_COST, _MAX_OPERANDS = 160, 32


def expression_of(node: Node) -> Expr:
    return node.attributes["expressions"][0]


@memoized
def reduces(expr: Expr) -> bool:
    return any(part.op in ROW_REDUCTIONS for part in expression.walk([expr]))


def domain_of(node: Node) -> Shape:
    """The shape that a Map iterates over, which for a reduction is larger than its result."""
    operands, used = node.operands, expression.operands_used(*node.attributes["expressions"])
    return broadcast(*[operands[i].shape for i in used])


def merge_maps(graph: Graph, target: Target) -> None:
    nodes = graph.nodes()
    uses = Uses(graph, nodes)
    maps = {
        node: position
        for position, node in enumerate(nodes)
        if node.op == "octavo.Map" and not obstacle(expression_of(node), target)
    }
    needed, merged = set(graph.outputs), {}
    for node in reversed(nodes):
        if needed.isdisjoint(node.outputs):
            continue
        if node in maps:
            operands, known = composed(_group(node, maps, uses)[::-1])
            merged[node] = operands, known[node.outputs[0]]
        needed.update(merged[node][0] if node in merged else node.operands)
    for node, (operands, expr) in merged.items():
        node.inputs, node.attributes = [*operands], {"expressions": (expr,)}


def _group(root: Node, maps: dict[Node, int], uses: Uses) -> list[Node]:
    """Return the root and the Maps to compute inside it, readers first."""
    group, owned = [root], {root}
    domain, has_reduction, follows_product = domain_of(root), reduces(expression_of(root)), False
    total, operands = cost(expression_of(root)), set(root.operands)
    waiting: list[tuple[int, Node]] = []
    offered: set[Node] = set()

    def offer(reader: Node) -> None:
        for node in (value.producer for value in reader.operands):
            if node in maps and node not in offered:
                offered.add(node)
                heapq.heappush(waiting, (-maps[node], node))

    offer(root)
    while waiting:
        node = heapq.heappop(waiting)[1]
        value, expr = node.outputs[0], expression_of(node)
        private = all(reader in owned for reader in uses.readers[value])
        if total + cost(expr) > _MAX_COST or len(operands.union(node.operands)) > _MAX_OPERANDS:
            continue
        if reduces(expr):
            own = domain_of(node)
            if not private or not (
                own == domain or (domain == value.shape == (*own[:-1], 1) and not has_reduction)
            ):
                continue
            domain, has_reduction = own, True
        elif not (_is_as_small(value, domain, expr) if private else _is_cheap_to_repeat(node)):
            continue
        elif value.dtype.itemsize == 1 and _follows_product(value, uses):
            # Only one product can have this group as its epilogue. Any other should store bytes.
            if follows_product or has_reduction or value.shape != domain:
                continue
            follows_product = True
        group.append(node)
        if private:
            owned.add(node)
        total += cost(expr)
        operands = operands.union(node.operands) - {value}
        offer(node)
    return group


def _is_as_small(value: Value, domain: Shape, expr: Expr) -> bool:
    """Whether computing a value inside a larger loop costs about what computing it apart would."""
    per_row = value.shape == (*domain[:-1], 1)
    return product(value.shape) in (1, product(domain)) or per_row or cost(expr) <= 2


def widens(node: Node) -> bool:
    """Whether a Map does little but convert one tensor to a wider type."""
    value = node.outputs[0]
    large = [x for x in node.operands if product(x.shape) == product(value.shape)]
    is_wider = len(large) == 1 and large[0].dtype.itemsize < value.dtype.itemsize
    return is_wider and cost(expression_of(node)) <= 6


def _is_cheap_to_repeat(node: Node) -> bool:
    """Whether each reader should compute this itself."""
    return widens(node) or (product(node.outputs[0].shape) == 1 and cost(expression_of(node)) <= 12)


def is_product(value: Value) -> bool:
    """Whether a matrix product or a convolution computes a value on each run."""
    return not value.is_constant and has_trait(
        value.producer, Trait.MATRIX_PRODUCT | Trait.CONVOLUTION
    )


def _follows_product(value: Value, uses: Uses) -> bool:
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if is_product(value):
            return True
        if node := made_by(value, "octavo.Map"):
            waiting += [x for x in node.operands if x.shape == value.shape and uses.is_private(x)]
    return False


def composed(group: list[Node]) -> tuple[list[Value], dict[Value, Expr]]:
    """Return the operands that Maps read, producers first, and each value's expression over
    them."""
    operands: list[Value] = []
    known: dict[Value, Expr] = {}
    for node in group:
        used = expression.operands_used(expression_of(node))
        for value in (value for i, value in enumerate(node.operands) if i in used):
            if value not in known:
                known[value] = expression.operand(len(operands), value.dtype)
                operands.append(value)
        arguments = [known.get(value, expression_of(node)) for value in node.operands]
        (known[node.outputs[0]],) = expression.with_operands([expression_of(node)], arguments)
    return operands, known
