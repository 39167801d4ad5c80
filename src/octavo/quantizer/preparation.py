"""Put a float model in the one form that the modes expect, without changing what it computes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import TensorProto

from octavo.compiler.rewriting import Uses, made_by, rewrite
from octavo.dtypes.elements import Array, name_of, to_onnx
from octavo.graph.copying import copy_graph, graphs_in
from octavo.graph.model import Model
from octavo.graph.nodes import Node, Value, constant, untyped
from octavo.quantizer.editing import with_graph
from octavo.quantizer.links import Links

Rule = Callable[[Links, Node, Uses], "list[Value] | Value | None"]


def prepare(model: Model) -> Model:
    """Return a copy with float32 products, no Gemm of weights, and normalizations and biases
    folded into convolutions."""
    copy = copy_graph(model.graph, {})
    rules: tuple[Rule, ...] = (
        _skip_identity,
        _spell_out_normalization,
        _widen,
        _split_gemm,
        _fold_into_convolution,
    )
    for rule in rules:
        links = Links(copy)
        for graph in list(graphs_in(copy)):
            rewrite(graph, partial(rule, links))
    return with_graph(model, copy_graph(copy, {}))


def _number(x: float) -> Value:
    return constant(np.float32(x))


def _like(node: Node, *inputs: Value | None) -> Value:
    return Node(node.op, list(inputs), [Value()], node.attributes, node.name).outputs[0]


def _skip_identity(links: Links, node: Node, uses: Uses) -> Value | None:
    is_inner = node.op == "Identity" and None not in uses.readers[node.outputs[0]]
    return node.operands[0] if is_inner else None


def _spell_out_normalization(links: Links, node: Node, uses: Uses) -> list[Value] | None:
    """ONNX Runtime's tools put this operator in the standard domain, where the checker refuses
    it."""
    if node.op != "SimplifiedLayerNormalization" or not (gain := links.weights(node.input(1))):
        return None
    if any(uses.readers[value] for value in node.outputs[1:]):
        return None
    axis, x = node.attributes.get("axis", -1), node.operands[0]
    axes = constant(np.arange(axis if axis < 0 else -gain.value.ndim, 0, dtype=np.int64))
    narrow = gain.value.dtype != np.float32
    x = untyped("Cast", x, to=TensorProto.FLOAT) if narrow else x
    variance = untyped("ReduceMean", untyped("Pow", x, _number(2)), axes)
    variance = untyped("Add", variance, _number(node.attributes.get("epsilon", 1e-5)))
    y = untyped("Div", x, untyped("Sqrt", variance))
    y = untyped("Cast", y, to=to_onnx(gain.value.dtype)) if narrow else y
    return [untyped("Mul", y, node.inputs[1]), *node.outputs[1:]]


def _widen(links: Links, node: Node, uses: Uses) -> Value | None:
    """Compute a layer of 16-bit floats in float32, which is what the integer operators take."""
    gathers = node.op == "Gather"
    if not gathers and node.op not in ("MatMul", "Gemm", "Conv", "ConvTranspose"):
        return None
    weights = links.weights(node.inputs[0 if gathers else 1])
    if not weights or name_of(weights.value.dtype) not in ("float16", "bfloat16"):
        return None
    floats = node.inputs[:1] if gathers else node.inputs
    inputs = [value and untyped("Cast", value, to=TensorProto.FLOAT) for value in floats]
    wide = _like(node, *inputs, *node.inputs[len(floats) :])
    wide.name = f"{node.outputs[0].name}:float32"
    return untyped("Cast", wide, to=to_onnx(weights.value.dtype))


def _split_gemm(links: Links, node: Node, uses: Uses) -> Value | None:
    if node.op != "Gemm":
        return None
    if not (weights := links.weights(node.inputs[1])) or weights.value.dtype != np.float32:
        return None
    x, w = (
        untyped("Transpose", value, perm=(1, 0)) if node.attributes.get(flag) else value
        for value, flag in zip(node.operands, ("transA", "transB"), strict=False)
    )

    def scaled(value: Value, factor: str) -> Value:
        number = node.attributes.get(factor, 1)
        return value if number == 1 else untyped("Mul", value, _number(number))

    (y,) = Node("MatMul", [scaled(x, "alpha"), w], [Value()], {}, node.name).outputs
    if not (bias := node.input(2)) or node.attributes.get("beta") == 0:
        return y
    name = node.name and f"{node.name}:bias"
    return Node("Add", [y, scaled(bias, "beta")], [Value()], {}, name).outputs[0]


def _fold_into_convolution(links: Links, node: Node, uses: Uses) -> Value | None:
    """Give a convolution the batch normalization, gain or shift that follows it."""
    if node.op not in ("BatchNormalization", "Mul", "Add") or len(node.outputs) > 1:
        return None
    x = next((value for value in node.operands if made_by(value, "Conv", "ConvTranspose")), None)
    if not x or not (conv := x.producer) or not uses.is_private(x):
        return None
    found = [links.weights(value) for value in conv.operands[1:]]
    values = [weights.value for weights in found if weights and weights.value.dtype == np.float32]
    axis = int(conv.op == "ConvTranspose")
    if len(values) != len(found) or (axis and conv.attributes.get("group", 1) != 1):
        return None
    kernel = values[0]
    channels = int(kernel.shape[axis])
    if not (affine := _affine(links, node, x, channels, kernel.ndim)):
        return None
    gain, shift = (np.broadcast_to(part, channels) for part in affine)
    bias = (values[1].constant * gain if values[1:] else 0) + shift
    filters = conv.operands[1]
    if (gain != 1).any():
        folded = kernel.constant * gain.reshape(-1, *[1] * (kernel.ndim - 1 - axis))
        filters = constant(folded.astype(np.float32))
    return _like(conv, conv.inputs[0], filters, constant(bias.astype(np.float32)))


def _affine(
    links: Links, node: Node, x: Value, channels: int, rank: int
) -> tuple[Array | float, Array | float] | None:
    """Return the gain and the shift that a node applies to each channel of `x`."""
    found = [links.weights(value) for value in node.operands if value is not x]
    if not found or not all(found) or len(found) != len(node.operands) - 1:
        return None
    values = [weights.value for weights in found if weights]
    if node.op == "BatchNormalization":
        plain = node.inputs[0] is x and all(value.shape == (channels,) for value in values)
        if not plain or node.attributes.get("training_mode"):
            return None
        scale, shift, mean, variance = (value.constant.astype(np.float64) for value in values)
        gain = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
        return gain, shift - mean * gain
    shape = (1,) * (rank - values[0].ndim) + values[0].shape
    if shape not in ((1,) * rank, (1, channels, *[1] * (rank - 2))):
        return None
    vector = values[0].constant.astype(np.float64).ravel()
    if not np.isfinite(vector).all():
        return None
    return (vector, 0.0) if node.op == "Mul" else (1.0, vector)
