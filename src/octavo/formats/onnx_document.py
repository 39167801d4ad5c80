"""An ONNX model in a form to edit: its nodes as the file has them, and its constants apart.

Large constants stay in the file and are read on each use, so memory does not grow with the model.
"""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, inliner

from octavo.dtypes.elements import from_onnx
from octavo.errors import InvalidModelError
from octavo.formats.onnx_external import ModelFiles
from octavo.formats.onnx_file import locate
from octavo.formats.onnx_order import bodies_of, check_expansion, functions_of, in_order
from octavo.formats.onnx_reader import Source, checked_source, files_for, read_parsed
from octavo.formats.onnx_tensors import external_fields, read_tensor
from octavo.graph.model import Model, check_depth
from octavo.graph.nodes import TensorType, Value, constant


@dataclass(eq=False)
class Document:
    """`proto` has no functions and no initializers, its nodes are in order, and no name is defined
    twice, even in different bodies. `files` are those that the constants come from."""

    proto: ModelProto
    constants: dict[str, Value]
    files: tuple[Path, ...] = ()

    @property
    def opset(self) -> int:
        return next((o.version for o in self.proto.opset_import if o.domain in ("", "ai.onnx")), 0)

    def nodes(self) -> Iterator[NodeProto]:
        return (node for graph in graphs_in(self.proto.graph) for node in graph.node)

    def model(self) -> Model:
        """Return a model to run, which shares the constants."""
        given = {name: Value(name, v.type, v.load) for name, v in self.constants.items()}
        return read_parsed(self.proto, {}, ModelFiles(*self.files[:1]), given)


def graphs_in(graph: GraphProto, depth: int = 0) -> Iterator[GraphProto]:
    """Yield a graph and then every body inside it."""
    check_depth(depth)
    yield graph
    for node in graph.node:
        for body in bodies_of(node):
            yield from graphs_in(body, depth + 1)


def set_nodes(graph: GraphProto, nodes: list[NodeProto]) -> None:
    """Replace a graph's nodes with copies of these, which may be among its own."""
    count = len(graph.node)
    graph.node.extend(nodes)
    del graph.node[:count]


def read_document(source: Source) -> Document:
    """Read a model from a path, from bytes or from a message, which is left as it was."""
    source = checked_source(source)
    files = files_for(source)
    proto = deepcopy(source) if isinstance(source, ModelProto) else locate(source, files)
    hoister = _Hoister(files)
    if proto.functions:
        check_expansion(proto.graph, functions_of(proto))
        try:
            proto = inliner.inline_local_functions(proto, convert_version=True)
        except RuntimeError as error:
            raise InvalidModelError(f"the model's functions cannot be inlined: {error}") from error
    hoister.hoist(proto.graph)
    if proto.ir_version < 4:  # Until then, every initializer had to be listed as an input.
        proto.ir_version = 4
        inputs = [info for info in proto.graph.input if info.name not in hoister.constants]
        proto.graph.ClearField("input")
        proto.graph.input.extend(inputs)
    # A message keeps the memory of fields that were removed from it, but a copy does not.
    proto = ModelProto.FromString(proto.SerializeToString())
    return Document(proto, hoister.constants, tuple(hoister.files))


class _Hoister:
    """Takes the constants out of a graph and its bodies, renaming what bodies have in common."""

    def __init__(self, source: ModelFiles) -> None:
        self.source = source
        self.files = dict.fromkeys([source.path] if source.path else [])
        self.constants: dict[str, Value] = {}
        self.taken: set[str] = set()

    def hoist(self, graph: GraphProto, outer: dict[str, str] | None = None, depth: int = 0) -> None:
        check_depth(depth)
        nodes = list(in_order(graph.node))
        tensors = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
        own = [item.name for item in (*graph.input, *tensors)]
        own += [name for node in nodes for name in node.output if name]
        names = (outer or {}) | {name: self.unique(name) for name in dict.fromkeys(own)}
        for item in (*graph.input, *graph.output, *graph.value_info, *tensors):
            item.name = names.get(item.name, item.name)
        for tensor in {tensor.name: tensor for tensor in graph.initializer}.values():
            self.keep(tensor.name, tensor)
        graph.ClearField("initializer")
        kept = []
        for node in nodes:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
            kinds = [attribute.type for attribute in node.attribute]
            if node.op_type == "Constant" and node.output and kinds == [AttributeProto.TENSOR]:
                self.keep(node.output[0], node.attribute[0].t)
                continue
            for body in bodies_of(node):
                self.hoist(body, names, depth + 1)
            kept.append(node)
        for info in graph.output:
            if depth and info.name in self.constants:  # A body must compute its own outputs.
                name, info.name = info.name, self.unique(info.name)
                kept.append(helper.make_node("Identity", [name], [info.name]))
        set_nodes(graph, kept)

    def unique(self, name: str) -> str:
        while name in self.taken:
            name = f"{name}~{len(self.taken)}"
        self.taken.add(name)
        return name

    def keep(self, name: str, tensor: TensorProto) -> None:
        if name in self.constants:
            raise InvalidModelError(f'"{name}" is defined twice')
        if tensor.data_location != TensorProto.EXTERNAL or self.source.path is None:
            self.constants[name] = constant(read_tensor(tensor, self.source), name)
            return
        load = partial(read_tensor, deepcopy(tensor), self.source)
        known = TensorType(from_onnx(tensor.data_type), tuple(tensor.dims))
        self.constants[name] = Value(name, known, load)
        self.files[self.source.find(external_fields(tensor), name)] = None
