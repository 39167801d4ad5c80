"""Copy a graph, with some of its values replaced."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from octavo.graph.nodes import Graph, Node, Value, topological_order


def graphs_in(graph: Graph) -> Iterator[Graph]:
    """Yield a graph and then every body inside it."""
    yield graph
    for node in graph.nodes():
        for body in bodies_of(node):
            yield from graphs_in(body)


def all_nodes(graph: Graph) -> Iterator[Node]:
    """Yield the nodes in running order, with those of each body before the node that runs it."""
    for node in graph.nodes():
        for body in bodies_of(node):
            yield from all_nodes(body)
        yield node


def bodies_of(node: Node) -> list[Graph]:
    return [item for item in node.attributes.values() if isinstance(item, Graph)]


def captures_of(node: Node, body: Graph) -> dict[Value, Value]:
    """Return the inputs of a body that stand for values around it, and those values."""
    count = node.attributes["captured"]
    pairs = zip(body.inputs[::-1][:count], node.operands[::-1], strict=False)
    return dict(pairs)


def copy_graph(graph: Graph, replacements: Mapping[Value, Value]) -> Graph:
    """Return a graph with nodes of its own, in bodies too. It shares inputs and constants.

    A replacement is computed from the value that it replaces, or from any before that one, and
    takes its name. The graph and the replacements are left as they were.
    """
    copies = {value: value for value in graph.inputs}

    def copy(node: Node) -> None:
        inputs = [value and copies.get(value, value) for value in node.inputs]
        attributes = {
            name: copy_graph(item, replacements) if isinstance(item, Graph) else item
            for name, item in node.attributes.items()
        }
        outputs = [Value(value.name) for value in node.outputs]
        _drop_unused_captures(Node(node.op, inputs, outputs, attributes, node.name))
        copies.update(zip(node.outputs, outputs, strict=True))

    def replace(old: Value) -> None:
        if (new := replacements.get(old)) is None:
            return
        is_fresh = new not in copies and not new.is_constant
        for node in topological_order([new], copies):
            copy(node)
        copies[old] = copies.get(new, new)
        if is_fresh:
            copies[old].name = old.name

    for value in graph.inputs:
        replace(value)
    for node in graph.nodes():
        copy(node)
        for value in node.outputs:
            replace(value)
    return Graph(list(graph.inputs), [copies.get(value, value) for value in graph.outputs])


def _drop_unused_captures(node: Node) -> None:
    if not (count := node.attributes.get("captured")):
        return
    bodies = bodies_of(node)
    used = {value for body in bodies for inner in body.nodes() for value in inner.operands}
    used.update(value for body in bodies for value in body.outputs)
    kept = [i for i in range(-count, 0) if any(body.inputs[i] in used for body in bodies)]
    node.inputs[-count:] = [node.inputs[i] for i in kept]
    for body in bodies:
        body.inputs[-count:] = [body.inputs[i] for i in kept]
    node.attributes["captured"] = len(kept)
