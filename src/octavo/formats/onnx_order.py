"""The structure of ONNX nodes before they are read: their order, bodies and nesting."""

from collections.abc import Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from octavo.errors import InvalidModelError, UnsupportedError
from octavo.formats.onnx_protobuf import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
)
from octavo.graph.model import check_depth

INLINED_NODES_LIMIT = 1_000_000

FunctionKey = tuple[str, str, str]


def bodies_of(node: NodeProto) -> Iterator[GraphProto]:
    return (a.g for a in node.attribute if a.type == AttributeProto.GRAPH)


def functions_of(model: ModelProto) -> dict[FunctionKey, FunctionProto]:
    return {(f.domain, f.name, f.overload): f for f in model.functions}


def in_order(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    """Return the nodes with producers first. The format asks for that, but not all tools obey."""
    producers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    needs = {
        i: [producers[name] for name in _names_used(node) if name in producers]
        for i, node in enumerate(nodes)
    }
    if all(source < i for i, sources in needs.items() for source in sources):
        return nodes
    try:
        return [nodes[i] for i in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        names = " -> ".join(f'"{next(filter(None, nodes[i].output))}"' for i in error.args[1][:8])
        raise InvalidModelError(f"the graph has a cycle: {names}") from None


def check_expansion(graph: GraphProto, functions: Mapping[FunctionKey, FunctionProto]) -> None:
    """Refuse a small file whose functions multiply into a huge graph, before doing that work."""
    sizes: dict[FunctionKey, int] = {}

    def size(nodes: Sequence[NodeProto], depth: int) -> int:
        check_depth(depth)
        total = len(nodes)
        for node in nodes:
            total += sum(size(body.node, depth + 1) for body in bodies_of(node))
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in sizes:
                    sizes[key] = size(functions[key].node, depth + 1)
                total += sizes[key]
        return total

    check_size(size(graph.node, 0))


def check_size(nodes: int) -> None:
    if nodes > INLINED_NODES_LIMIT:
        raise UnsupportedError(
            f"with its functions inlined the model has more than {INLINED_NODES_LIMIT:,} nodes"
        )


def _names_used(node: NodeProto, depth: int = 0) -> list[str]:
    names = list(node.input)
    for body in bodies_of(node):
        check_depth(depth + 1)
        own = {item.name for item in (*body.input, *body.initializer)}
        own.update(sparse.values.name for sparse in body.sparse_initializer)
        own.update(name for inner in body.node for name in inner.output)
        used = [name for inner in body.node for name in _names_used(inner, depth + 1)]
        names += [name for name in (*used, *(o.name for o in body.output)) if name not in own]
    return names
