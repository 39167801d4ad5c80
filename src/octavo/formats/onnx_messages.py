"""Turn a model's linked nodes into ONNX's messages, in which values go by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    defs,
    helper,
    numpy_helper,
)

from octavo.dtypes.elements import element, name_of, to_onnx
from octavo.formats.onnx_spellings import standardized
from octavo.formats.unique_names import Names
from octavo.graph.copying import all_nodes, captures_of
from octavo.graph.model import SPELLINGS, Model, Port
from octavo.graph.nodes import Graph, Node, Value

# From this opset on, operators have the form that they have in a graph, but for those below.
_MIN_OPSET = 18
_LATER_FORMS = {"DFT": 20, "GridSample": 20, "GroupNormalization": 21}
# Four-bit types and quantization by blocks came with this one.
_BLOCKS_OPSET = 21
# The reader adds these.
_INTERNAL_ATTRIBUTES = ("captured", "empty_stacks", "input_ranks")
_ELEMENTS = {spelling: name for name, spelling in SPELLINGS.items()}


def model_message(model: Model, opsets: Mapping[str, int]) -> tuple[ModelProto, dict[str, Value]]:
    """Return a message with no initializers, and the constants that it needs, by name.

    `opsets` are the versions of the domains that the model was read with.
    """
    graph = standardized(model.graph)
    nodes = list(all_nodes(graph))
    versions = {"": max(_MIN_OPSET, opsets.get("", 0), *map(_opset_needed, nodes))}
    for domain in sorted({node.op.rpartition(".")[0] for node in nodes} - {""}):
        versions[domain] = opsets.get(domain, 1)
    inputs = dict(zip(graph.inputs, model.inputs, strict=True)) | model.overridable
    writer = _GraphWriter(versions, [*inputs.values(), *model.outputs])
    names = {value: port.name for value, port in inputs.items()}
    writer.constants |= {port.name: value for value, port in model.overridable.items()}
    writer.constant_names |= {value: port.name for value, port in model.overridable.items()}
    message = writer.graph(graph, names, [port.name for port in model.outputs])
    message.input.extend(map(_declaration, inputs.values()))
    message.ClearField("output")
    message.output.extend(map(_declaration, model.outputs))
    origin, imports = model.provenance, [helper.make_opsetid(*item) for item in versions.items()]
    message.name, message.doc_string = origin.graph_name or "main", origin.graph_description
    proto = ModelProto(
        ir_version=helper.find_min_ir_version_for(imports, ignore_unknown=True),
        opset_import=imports,
        graph=message,
        producer_name=origin.producer_name,
        domain=origin.domain,
        doc_string=origin.description,
        model_version=origin.version,
    )
    helper.set_model_props(proto, model.metadata)
    return proto, writer.constants


def _opset_needed(node: Node) -> int:
    has_nibbles = any(v.type and name_of(v.dtype).endswith("int4") for v in node.operands)
    blocked = node.op.endswith("antizeLinear") and "block_size" in node.attributes
    return _BLOCKS_OPSET if has_nibbles or blocked else _LATER_FORMS.get(node.op, 0)


class _GraphWriter:
    """All constants belong to the main graph, from which bodies read them."""

    def __init__(self, versions: Mapping[str, int], ports: Sequence[Port]) -> None:
        self.constants: dict[str, Value] = {}
        self.constant_names: dict[Value, str] = {}
        self._versions = versions
        self._values, self._nodes = Names([port.name for port in ports]), Names()

    def graph(self, graph: Graph, names: dict[Value, str], outputs: Sequence[str]) -> GraphProto:
        """`names` has those of the inputs. `outputs` are what the outputs must be called."""
        message, nodes = GraphProto(name="body"), graph.nodes()
        read = {value for node in nodes for value in node.operands}
        for value, name in zip(graph.outputs, outputs, strict=True):
            if not value.is_constant:
                names.setdefault(value, name)
        for node in nodes:
            for value in node.outputs:
                # An output with no name and no reader is one that the node omits.
                if value not in names and (value.name or value in read or node.op == "Split"):
                    names[value] = self._values.unique(value.name or f"{node.op}:result")
            message.node.append(self._node(node, names))
        for name, value in dict(zip(outputs, graph.outputs, strict=True)).items():
            if (source := self._name_of(value, names)) != name:
                message.node.add(op_type="Identity", input=[source], output=[name])
        message.output.extend(ValueInfoProto(name=name) for name in outputs)
        return message

    def _name_of(self, value: Value | None, names: Mapping[Value, str]) -> str:
        if value is None or not value.is_constant:
            return names[value] if value else ""
        if value not in self.constant_names:
            name = self._values.unique(value.name or value.dtype.name)
            self.constant_names[value], self.constants[name] = name, value
        return self.constant_names[value]

    def _node(self, node: Node, names: Mapping[Value, str]) -> NodeProto:
        domain, _, kind = node.op.rpartition(".")
        own = node.inputs[: len(node.inputs) - node.attributes.get("captured", 0)]
        message = helper.make_node(
            kind,
            [self._name_of(value, names) for value in own],
            [names.get(value, "") for value in node.outputs],
            node.name and self._nodes.unique(node.name),
            domain=domain or None,
        )
        schema = kind, self._versions[domain], domain
        known: Any = defs.get_schema(*schema).attributes if defs.has(*schema) else None
        for name, item in node.attributes.items():
            # The reader also spells out defaults, as attributes that only later opsets have.
            if name in _INTERNAL_ATTRIBUTES or (known is not None and name not in known):
                continue
            if isinstance(item, Graph):
                item = self._body(node, item, names)
            message.attribute.append(_attribute(name, item, known and known[name].type.value))
        return message

    def _body(self, node: Node, body: Graph, outer: Mapping[Value, str]) -> GraphProto:
        """A body's types are left to inference, but for what ONNX Runtime needs to be told."""
        names = {inner: self._name_of(x, outer) for inner, x in captures_of(node, body).items()}
        own = [value for value in body.inputs if value not in names]
        names |= {value: self._values.unique(value.name or "input") for value in own}
        outputs = [
            self._values.unique(value.name if value.producer and value.name else "output")
            for value in body.outputs
        ]
        message = self.graph(body, names, outputs)
        message.input.extend(ValueInfoProto(name=names[value]) for value in own)
        if node.op == "Loop":
            codes, ranks = (TensorProto.INT64, TensorProto.BOOL), node.attributes.get("input_ranks")
            for info, code, rank in zip(message.input, codes, ranks or (0, 0), strict=False):
                info.type.CopyFrom(helper.make_tensor_type_proto(code, [1] * rank))
        for info, empty in zip(
            message.output, node.attributes.get("empty_stacks", ()), strict=False
        ):
            if shape := [size or None for size in empty.shape[1:]]:
                info.type.CopyFrom(helper.make_tensor_type_proto(to_onnx(empty.dtype), shape))
        return message


def _attribute(name: str, item: Any, kind: Any) -> AttributeProto:
    """`kind` is the attribute's type in the operator's schema, if there is one."""
    if kind == AttributeProto.TYPE_PROTO:
        item = _type_message(item)
    elif kind == AttributeProto.FLOAT:
        item = float(item)
    elif isinstance(item, np.ndarray):
        item = numpy_helper.from_array(item)
    elif item == ():
        kind = kind or AttributeProto.INTS
    return helper.make_attribute(name, item, attr_type=kind or None)


def _declaration(port: Port) -> ValueInfoProto:
    if not port.type:
        return ValueInfoProto(name=port.name)
    return helper.make_value_info(port.name, _type_message(port.type, port.shape))


def _type_message(spelled: str, shape: Sequence[int | str | None] | None = None) -> TypeProto:
    """Undo `describe_type`."""
    kind, _, inner = spelled.removesuffix(")").partition("(")
    match kind:
        case "tensor":
            return helper.make_tensor_type_proto(_code(inner), shape)
        case "sparse_tensor":
            return helper.make_sparse_tensor_type_proto(_code(inner), shape)
        case "seq":
            return helper.make_sequence_type_proto(_type_message(inner))
        case "optional":
            return helper.make_optional_type_proto(_type_message(inner))
        case "map":
            key, _, value = inner.partition(",")
            return helper.make_map_type_proto(_code(key), _type_message(value))
    return TypeProto()


def _code(spelling: str) -> int:
    return to_onnx(element(_ELEMENTS[spelling]))
