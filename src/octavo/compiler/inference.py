"""Give a graph types for inputs of given types, as far as they do not depend on data."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from octavo.compiler.control_flow import ControlFlow, concatenated
from octavo.compiler.rewriting import inherit
from octavo.compiler.scalars import Scalars, is_known
from octavo.compiler.stage import Stage
from octavo.dtypes.elements import element
from octavo.graph.appending import stacked_sequences
from octavo.graph.assumptions import resolve
from octavo.graph.copying import graphs_in
from octavo.graph.dims import Undecided, symbol
from octavo.graph.examples import Example
from octavo.graph.nodes import Graph, Node, TensorType, Value, topological_order
from octavo.ops.core.build import build
from octavo.ops.core.interpreter import blaming


def infer(
    graph: Graph, input_types: Sequence[TensorType | None], example: Example | None = None
) -> tuple[Stage, Graph]:
    """Return the first stage, and a new graph with types that gives its results."""
    typed = {
        value: Value(value.name, known)
        for value, known in zip(graph.inputs, input_types, strict=True)
        if known and not known.dtype.hasobject
    }
    arguments, read = list(typed), set[Value]()
    at_hand, dynamic = set(graph.inputs), []
    scalars = Scalars({i: typed[graph.inputs[i]] for i in (example.scalars if example else ())})
    typer, nodes = _Typer(scalars, example), topological_order(graph.outputs, at_hand)
    stacked = stacked_sequences(graph, nodes)
    unmade = {node.outputs[0]: node for node in nodes if _is_unmade(node, stacked)}
    for node in nodes:
        ready = (
            value in at_hand or value.is_constant or value in unmade for value in node.operands
        )
        if _is_unmade(node, stacked) or not all(ready):
            continue
        read.update(node.operands)  # Even a dynamic node may have made assumptions about them.
        if outputs := typer.outputs(node, typed, stacked):
            for old, new in zip(node.outputs, outputs, strict=True):
                typed.setdefault(old, new)  # An earlier stage may have given some of them.
            at_hand.update(node.outputs)
        else:
            dynamic += [*(unmade[value] for value in node.operands if value in unmade), node]

    results, rest = graph.outputs, None
    if dynamic or not all(value in typed or _is_numeric(value) for value in results):
        # Sizes and constants are computed again in the rest, where they would otherwise be data.
        passed = {v for v in at_hand if v not in typed or not is_known(typed[v])}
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
    for part in graphs_in(first):
        for value in {*part.inputs, *(value for node in part.nodes() for value in node.outputs)}:
            if value.type:
                value.type = TensorType(value.dtype, tuple(map(resolve, value.shape)))
    types = {value: known.type for value, known in typed.items()}
    for i, node in enumerate(dynamic):
        if node.op == "NonZero" and (mask := types.get(node.operands[0])):
            # Only its count is data. The gathers and scatters that follow need its other size.
            count = symbol(f"nonzero_{len(nodes)}_{i}")
            types[node.outputs[0]] = TensorType(element("int64"), (len(mask.shape), count))
    rest_types = list(map(types.get, rest.inputs)) if rest else []
    used, inlined = sorted(scalars.used), typer.flow.inlined
    return Stage(arguments, results, dynamic, rest, rest_types, used, inlined), first


class _Typer:
    def __init__(self, scalars: Scalars, example: Example | None) -> None:
        self._scalars, self.flow = scalars, ControlFlow(self._body, scalars, example)

    def outputs(
        self, node: Node, typed: Mapping[Value, Value | None], stacked: Container[Value]
    ) -> list[Value] | None:
        """Return a node's typed outputs, or None if only running it shows their types."""
        inputs = [x and typed.get(x, None if x in stacked else x) for x in node.inputs]
        if not all(value is None or _is_numeric(value) for value in inputs):
            return None
        with blaming(node):
            if node.op in ControlFlow.OPERATORS:
                if (outputs := self.flow.outputs(node, inputs, stacked)) is None:
                    return None
            elif node.input(0) in stacked and inputs[0]:
                outputs = [concatenated(inputs[0], **node.attributes)]
            elif node.op == "Slice" and (window := self._scalars.sliding_window(inputs)):
                outputs = [window]
            else:
                outputs = build(node.op, inputs, node.attributes, len(node.outputs))
        for new, old in zip(outputs, node.outputs, strict=True):
            if old.name and not _is_numeric(new):
                return None
            if old not in stacked:
                inherit(new, old, node)
        inner = topological_order(outputs, {value for value in inputs if value})
        for part in inner:
            part.name = part.name or node.name
        if not all(_is_numeric(value) for part in inner for value in part.outputs):
            return None
        if len(outputs) == 1:
            self._scalars.follow(node, inputs, outputs[0])
        return outputs

    def _body(self, body: Graph, inputs: Sequence[Value | None]) -> list[Value]:
        if len(inputs) != len(body.inputs):
            raise Undecided("the inputs of a body")
        typed, nodes = dict(zip(body.inputs, inputs, strict=True)), body.nodes()
        stacked = stacked_sequences(body, nodes)
        for node in (node for node in nodes if not _is_unmade(node, stacked)):
            if (outputs := self.outputs(node, typed, stacked)) is None:
                raise Undecided(f"the output types of {node!r}")
            typed.update(zip(node.outputs, outputs, strict=True))
        results = [x for value in body.outputs if (x := typed.get(value, value)) and _is_numeric(x)]
        if len(results) < len(body.outputs):
            raise Undecided("an output of a body that is not a tensor of numbers")
        return results


def _is_unmade(node: Node, stacked: Container[Value]) -> bool:
    """Whether this is an empty sequence that only a Loop between plans would need."""
    return node.op == "SequenceEmpty" and node.outputs[0] in stacked


def _is_numeric(value: Value) -> bool:
    return value.type is not None and not value.dtype.hasobject
