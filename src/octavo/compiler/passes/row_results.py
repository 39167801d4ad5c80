"""Let one pass over rows give several results.

A merged Map has one result, so a layer norm, the range of its rows and their quantized form would
be a step each. Here the Maps that continue from a row reduction join it, while the row is in cache.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from octavo.compiler.passes.merging import composed, domain_of, expression_of, is_product, reduces
from octavo.compiler.rewriting import Uses
from octavo.graph import expression
from octavo.graph.dims import Shape
from octavo.graph.nodes import Graph, Node, Value
from octavo.graph.primitives import ROW_REDUCTIONS
from octavo.jit.targets.target import Target
from octavo.kernels.elementwise.expressions import cost, obstacle
from octavo.ops.core.build import expression_shapes

_MAX_COST = 160


@dataclass(eq=False)
class _Group:
    """Maps over one domain. All that they need from outside is known at `position`."""

    position: int
    domain: Shape
    cost: int = 0
    nodes: list[Node] = field(default_factory=list)


def join_row_maps(graph: Graph, target: Target) -> None:
    nodes = graph.nodes()
    uses = Uses(graph, nodes)
    known_at: dict[Value, int] = {}
    groups: dict[Value, _Group] = {}

    def accepts(group: _Group, node: Node) -> bool:
        outside = [value for value in node.operands if groups.get(value) is not group]
        return (
            _fits_rows(node, group.domain)
            and group.cost + cost(expression_of(node)) <= _MAX_COST
            and all(known_at.get(value, -1) < group.position for value in outside)
            # A Map that reads a product is better off as its epilogue.
            and not any(is_product(value) for value in outside)
        )

    def leads(node: Node) -> bool:
        """Whether a Map reduces rows, or would take a step only to make the rows for one that
        does."""
        if reduces(expression_of(node)):
            return True
        (value,) = node.outputs
        return not any(map(is_product, node.operands)) and any(
            reader
            and reader.op == "octavo.Map"
            and reduces(expression_of(reader))
            and domain_of(reader) == value.shape
            for reader in uses.readers[value]
        )

    for position, node in enumerate(nodes):
        if node.op == "octavo.Sizes":
            continue
        known_at |= dict.fromkeys(node.outputs, position)
        if node.op != "octavo.Map" or obstacle(expression_of(node), target):
            continue
        group = next((g for v in node.operands if (g := groups.get(v)) and accepts(g, node)), None)
        if not group and leads(node) and _fits_rows(node, domain_of(node)):
            group = _Group(position, domain_of(node))
        if group:
            group.nodes.append(node)
            group.cost += cost(expression_of(node))
            groups[node.outputs[0]], known_at[node.outputs[0]] = group, group.position

    for group in dict.fromkeys(groups.values()):
        if len(group.nodes) > 1 and any(reduces(expression_of(node)) for node in group.nodes):
            values = [node.outputs[0] for node in group.nodes]
            results = [v for v in values if not all(r in group.nodes for r in uses.readers[v])]
            operands, known = composed(group.nodes)
            expressions = tuple(known[value] for value in results)
            Node(
                "octavo.Map",
                [*operands],
                results,
                {"expressions": expressions},
                group.nodes[0].name,
            )


def _fits_rows(node: Node, domain: Shape) -> bool:
    """Whether a Map gives a value for each element or each row, and reduces only whole rows."""
    shapes = expression_shapes([expression_of(node)], [value.shape for value in node.operands])
    reduced = [e.arguments[0] for e in expression.walk(shapes) if e.op in ROW_REDUCTIONS]
    whole = all(shapes[argument] == domain for argument in reduced)
    return whole and node.outputs[0].shape in (domain, (*domain[:-1], 1))
