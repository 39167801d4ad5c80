"""Turn ONNX's named values, scopes and functions into linked nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidModelError, UnsupportedError
from octavo.formats.onnx_atan2 import complete_atan2
from octavo.formats.onnx_external import ModelFiles
from octavo.formats.onnx_lengths import LENGTH_INPUTS, as_size
from octavo.formats.onnx_order import check_expansion, check_size, functions_of, in_order
from octavo.formats.onnx_ports import describe_type, empty_stack, scalar_rank
from octavo.formats.onnx_protobuf import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
)
from octavo.formats.onnx_schemas import check_against_schema, is_usual
from octavo.formats.onnx_tensors import read_sparse, read_tensor
from octavo.formats.unique_names import Names
from octavo.graph.invariants import without_invariants
from octavo.graph.model import check_depth
from octavo.graph.nodes import Graph, Node, Value, constant
from octavo.ops.core.interpreter import blaming
from octavo.ops.upgrade.rewrites import NEWEST_OPSET, is_known, upgrade

# The reader and the table give these to operators, so a file may not.
_RESERVED_ATTRIBUTES = frozenset({"outputs", "captured", "empty_stacks", "input_ranks"})
_CONSTANT_DTYPES = {
    **dict.fromkeys(("value", "sparse_value")),
    **dict.fromkeys(("value_int", "value_ints"), "int64"),
    **dict.fromkeys(("value_float", "value_floats"), "float32"),
    **dict.fromkeys(("value_string", "value_strings"), "object"),
}


@dataclass
class Scope:
    """The names of one graph or one use of a function. `arguments` are that use's attributes."""

    opsets: Mapping[str, int]
    depth: int = 0
    outer: Scope | None = None
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    names: dict[str, Value | None] = field(default_factory=dict)
    captures: dict[Value, Value] = field(default_factory=dict)


class GraphReader:
    """Reads one model's graph. `overridable` has the constants that a feed may replace."""

    def __init__(self, model: ModelProto, files: ModelFiles) -> None:
        self.model = model
        self.files = files
        self.functions = functions_of(model)
        self.overridable: dict[Value, str] = {}
        self.unknown: set[str] = set()
        self.node_count = 0
        self.as_size = cache(as_size)  # Every layer then has the same symbol.
        graph = model.graph
        self.top_names = {item.name for item in (*graph.input, *graph.initializer)}
        self.top_names.update(sparse.values.name for sparse in graph.sparse_initializer)
        self.top_names.update(name for node in graph.node for name in node.output if name)
        self.names = Names(self.top_names)

    def read(self, weights: dict[int, Array], given: Mapping[str, Value]) -> Graph:
        if self.functions:
            check_expansion(self.model.graph, self.functions)
        self.top_names.update(given)
        self.names.reserve(given)
        scope = Scope(_opsets(self.model.opset_import), names={**given})
        graph = self.graph(self.model.graph, scope, weights)
        if self.unknown:
            listed = ", ".join(sorted(self.unknown))
            raise UnsupportedError(f"the model uses operators that are not supported: {listed}")
        return graph

    def graph(self, proto: GraphProto, scope: Scope, weights: dict[int, Array]) -> Graph:
        arrays = {  # Of initializers with one name the last counts, as in ONNX Runtime.
            tensor.name: read_tensor(tensor, self.files, weights.pop(position, None))
            for position, tensor in enumerate(proto.initializer)
        }
        arrays |= {s.values.name: read_sparse(s, self.files) for s in proto.sparse_initializer}
        for name, array in arrays.items():
            self.define(scope, name, constant(array))
        initialized = set(scope.names)
        inputs = []
        for info in proto.input:
            if info.name not in initialized:
                inputs.append(self.define(scope, info.name, Value()))
            elif not scope.depth and self.model.ir_version >= 4:
                # Before IR version 4 every initializer had to be listed as an input.
                self.overridable[self.require(scope, info.name)] = info.name
        self.nodes(proto.node, scope)
        with blaming("the graph's outputs"):
            outputs = [self.require(scope, info.name) for info in proto.output]
        return complete_atan2(Graph(inputs, outputs))

    def nodes(self, nodes: Sequence[NodeProto], scope: Scope) -> None:
        check_depth(scope.depth)
        self.node_count += len(nodes)
        check_size(self.node_count)
        for node in in_order(nodes):
            with blaming(f'{node.op_type} "{node.name}"' if node.name else node.op_type):
                for name, value in zip(node.output, self.node(node, scope), strict=False):
                    if name:
                        self.define(scope, name, value)

    def node(self, proto: NodeProto, scope: Scope) -> Sequence[Value]:
        domain = _domain(proto.domain)
        key = f"{domain}.{proto.op_type}" if domain else proto.op_type
        if not domain and domain not in scope.opsets:
            raise InvalidModelError("the model imports no ONNX opset; it may be truncated")
        version = scope.opsets.get(domain, 1)
        inputs = [self.find(scope, name) if name else None for name in proto.input]
        given = _given_attributes(proto, scope)
        if function := self.functions.get((proto.domain, proto.op_type, proto.overload)):
            return self.inline(function, proto, inputs, given, scope)
        if not is_usual(proto):
            check_against_schema(proto, given, domain, version)
        try:
            return self.operator(key, version, proto, inputs, given, scope)
        except Exception:
            check_against_schema(proto, given, domain, version)  # It knows the cause best.
            raise

    def operator(
        self,
        key: str,
        version: int,
        proto: NodeProto,
        inputs: list[Value | None],
        given: Mapping[str, AttributeProto],
        scope: Scope,
    ) -> Sequence[Value]:
        if key == "Constant":
            return [self.constant(given)]
        attributes = self.attributes(given, inputs, scope)
        if not is_known(key):
            self.unknown.add(key)
            return [Value() for _ in proto.output]
        if key in ("Loop", "Scan") and "body" in given:
            attributes["empty_stacks"] = tuple(map(empty_stack, given["body"].g.output))
        if key == "Loop" and "body" in given:
            attributes["input_ranks"] = tuple(map(scalar_rank, given["body"].g.input[:2]))
        while inputs and inputs[-1] is None:
            inputs.pop()
        names = list(proto.output)
        while names and not names[-1] and key != "Split":  # Split counts its omitted outputs.
            names.pop()
        outputs = [Value() for _ in names]
        node = Node(key, inputs, outputs, attributes, proto.name)
        if key in LENGTH_INPUTS and (length := node.input(LENGTH_INPUTS[key])):
            node.inputs[LENGTH_INPUTS[key]] = self.as_size(length)
        if key == "Loop" and isinstance(attributes.get("body"), Graph):
            return without_invariants(node, self.overridable)
        return upgrade(node, version)

    def inline(
        self,
        function: FunctionProto,
        call: NodeProto,
        inputs: Sequence[Value | None],
        given: Mapping[str, AttributeProto],
        scope: Scope,
    ) -> list[Value]:
        if len(inputs) > len(function.input) or len(call.output) > len(function.output):
            raise InvalidModelError(
                f"the function has only {len(function.input)} inputs "
                f"and {len(function.output)} outputs"
            )
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        if unknown := sorted(set(given).difference(function.attribute, defaults)):
            raise InvalidModelError(f"the function has no attribute {', '.join(unknown)}")
        opsets = {**scope.opsets, **_opsets(function.opset_import)}
        inner = Scope(opsets, scope.depth + 1, arguments={**defaults, **given})
        inner.names = dict.fromkeys(function.input) | dict(
            zip(function.input, inputs, strict=False)
        )
        self.nodes(function.node, inner)
        return [self.require(inner, name) for name in function.output]

    def constant(self, given: Mapping[str, AttributeProto]) -> Value:
        if len(given) != 1 or (name := next(iter(given))) not in _CONSTANT_DTYPES:
            raise InvalidModelError(f"it needs one of the attributes {', '.join(_CONSTANT_DTYPES)}")
        array = np.asarray(self.plain(given[name]), _CONSTANT_DTYPES[name])
        array.flags.writeable = False
        return constant(array)

    def attributes(
        self, given: Mapping[str, AttributeProto], inputs: list[Value | None], scope: Scope
    ) -> dict[str, Any]:
        """Read the attributes, and add to `inputs` the values that any bodies capture."""
        if reserved := _RESERVED_ATTRIBUTES.intersection(given):
            raise UnsupportedError(f"attribute {min(reserved)} is not supported")
        attributes: dict[str, Any] = {}
        bodies: list[tuple[Graph, Scope]] = []
        for name, attribute in given.items():
            if attribute.type == AttributeProto.GRAPH:
                inner = Scope(scope.opsets, scope.depth + 1, scope, scope.arguments)
                attributes[name] = self.graph(attribute.g, inner, {})
                bodies.append((attributes[name], inner))
            else:
                attributes[name] = self.plain(attribute)
        if bodies:
            captured = list({value: None for _, inner in bodies for value in inner.captures})
            for body, inner in bodies:
                body.inputs += [inner.captures.get(value) or Value() for value in captured]
            inputs += captured
            attributes["captured"] = len(captured)
        return attributes

    def plain(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.INT:
                return attribute.i
            case AttributeProto.FLOAT:
                return attribute.f
            case AttributeProto.INTS:
                return tuple(attribute.ints)
            case AttributeProto.FLOATS:
                return tuple(attribute.floats)
            case AttributeProto.STRING:
                return attribute.s.decode()
            case AttributeProto.STRINGS:
                return tuple(text.decode() for text in attribute.strings)
            case AttributeProto.TENSOR:
                return read_tensor(attribute.t, self.files)
            case AttributeProto.SPARSE_TENSOR:
                return read_sparse(attribute.sparse_tensor, self.files)
            case AttributeProto.TYPE_PROTO:
                return describe_type(attribute.tp)
        kind = AttributeProto.AttributeType.Name(attribute.type)
        raise UnsupportedError(f"attribute {attribute.name} has the unsupported type {kind}")

    def define(self, scope: Scope, name: str, value: Value) -> Value:
        if name in scope.names:
            raise InvalidModelError(f'"{name}" is defined twice')
        scope.names[name] = value
        if not scope.depth and value.name not in self.top_names:
            value.name = name
        value.name = value.name or self.names.unique(name)
        return value

    def find(self, scope: Scope, name: str) -> Value | None:
        """Look a name up, which gives None for an input that a function's caller omitted."""
        if name in scope.names:
            return scope.names[name]
        if scope.outer is None:
            raise InvalidModelError(f'"{name}" is not an input, an initializer or a node\'s output')
        value = self.find(scope.outer, name)
        if value is None or (value.is_constant and value not in self.overridable):
            return value
        if value not in scope.captures:
            scope.captures[value] = Value(self.names.unique(name))
        return scope.captures[value]

    def require(self, scope: Scope, name: str) -> Value:
        if (value := self.find(scope, name)) is None:
            raise InvalidModelError(f'"{name}" is needed, but the function\'s caller omits it')
        return value


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Sequence[OperatorSetIdProto]) -> dict[str, int]:
    opsets = {_domain(entry.domain): entry.version for entry in imports}
    if not 1 <= opsets.get("", 1) <= NEWEST_OPSET:
        raise UnsupportedError(
            f"the model uses opset {opsets['']}, but octavo knows opsets 1 to {NEWEST_OPSET}"
        )
    return opsets


def _given_attributes(node: NodeProto, scope: Scope) -> dict[str, AttributeProto]:
    """Return a node's attributes, following those that refer to its function's."""
    given = {}
    for attribute in node.attribute:
        if attribute.name in given:
            raise InvalidModelError(f"attribute {attribute.name} is given twice")
        if not attribute.ref_attr_name:
            given[attribute.name] = attribute
        elif attribute.ref_attr_name in scope.arguments:
            given[attribute.name] = scope.arguments[attribute.ref_attr_name]
    return given
