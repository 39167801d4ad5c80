"""Move data as integers: dequantize after a movement rather than before, and quantize before it."""

from __future__ import annotations

import numpy as np

from octavo.compiler.fusion import has_trait
from octavo.compiler.rewriting import Uses, made_by
from octavo.dtypes.elements import name_of
from octavo.graph.assumptions import require_at_most
from octavo.graph.nodes import Node, Value
from octavo.ops.core.build import call, evaluate, op
from octavo.ops.core.shorthand import BYTES
from octavo.ops.core.table import Trait
from octavo.ops.core.windows import window_of
from octavo.ops.onnx.quantization.linear import is_per_tensor
from octavo.ops.onnx.tensor.movement import reshaped


def move_in_integers(node: Node, uses: Uses) -> Value | None:
    if node.op == "QuantizeLinear" and _has_one_scale(node):
        return _quantized_earlier(node, node.operands[0], uses)
    source = made_by(node.input(0), "DequantizeLinear")
    if source is None:
        return None
    if not _has_one_scale(source):
        return _gathered_rows(node, source) if node.op == "Gather" else None
    if has_trait(node, Trait.MOVEMENT) or (node.op == "MaxPool" and _keeps_order(node, source)):
        return _applied(source, _applied(node, source.operands[0]))
    return None


def _applied(node: Node, first: Value) -> Value:
    """Repeat a node on another first input."""
    return call(node.op, first, *node.inputs[1:], **node.attributes)


def _has_one_scale(node: Node) -> bool:
    return all(is_per_tensor(parameter) for parameter in node.operands[1:])


def _keeps_order(pool: Node, source: Node) -> bool:
    """Whether the largest integer is the largest value, and every window holds a real one."""
    x, scale = source.operands[:2]
    if len(pool.outputs) > 1 or name_of(x.dtype) not in BYTES or not scale.is_constant:
        return False
    window = window_of(x.shape[2:], pool.attributes["kernel_shape"], pool.attributes)
    pads = pool.attributes["pads"] or ()
    dense = set(window.dilations) == {1} and all(
        p < k for p, k in zip(pads, window.kernel * 2, strict=False)
    )
    if not dense or 0 in x.shape[2:] or not 0 < scale.constant.item() < np.inf:
        return False
    for size in x.shape[2:]:
        require_at_most(1, size, "a window holds only padding")
    return True


def _gathered_rows(gather: Node, source: Node) -> Value | None:
    """Dequantize only the rows that are read from a table with a scale per row, column or block."""
    table, *parameters = source.operands
    indices, axis = gather.operands[1], source.attributes["axis"] % table.ndim
    blocked = source.attributes["block_size"]
    if gather.attributes["axis"] % table.ndim != 0 or (axis == 0 and blocked):
        return None
    flat = op.Reshape(indices, [-1])
    rows = (
        p if is_per_tensor(p) or (axis and not blocked) else op.Gather(p, flat) for p in parameters
    )
    values = op.DequantizeLinear(op.Gather(table, flat), *rows, **source.attributes)
    return reshaped(values, gather.outputs[0].shape)


def _quantized_earlier(quantize: Node, x: Value, uses: Uses) -> Value | None:
    def quantized(value: Value) -> Value:
        return _quantized_earlier(quantize, value, uses) or _applied(quantize, value)

    if (source := made_by(x, "DequantizeLinear")) and _undoes(quantize, source):
        return source.operands[0]
    is_computed = any(p.producer and not p.is_constant for p in quantize.operands[1:])
    if not uses.is_private(x) or x.is_constant or is_computed:
        return None
    if (move := x.producer) and _is_private_move(x, uses):
        return _applied(move, quantized(move.operands[0]))
    if (clamp := made_by(x, "Relu", "LeakyRelu")) and _is_private_move(clamp.operands[0], uses):
        return _activated_earlier(quantize, clamp, clamp.operands[0], uses)
    if join := made_by(x, "Concat"):
        return op.Concat(*map(quantized, join.operands), **join.attributes)
    return None


def _crops_convolution(x: Value, uses: Uses) -> bool:
    """Whether slices lead back to a convolution, as a transposed one's do. Its epilogue quantizes
    what they discard at no cost."""
    if not made_by(x, "Slice"):
        return False
    while (move := x.producer) and (move.op == "Slice" or has_trait(move, Trait.PERMUTATION)):
        if not uses.is_private(x := move.operands[0]):
            return False
    return has_trait(x.producer, Trait.CONVOLUTION)


def _is_private_move(x: Value, uses: Uses) -> bool:
    is_permuted = bool(x.producer and has_trait(x.producer, Trait.PERMUTATION))
    return uses.is_private(x) and (is_permuted or _crops_convolution(x, uses))


def _activated_earlier(quantize: Node, activation: Node, x: Value, uses: Uses) -> Value:
    """Both can then join the layer before the movement, as a transposed convolution's."""
    if x.producer and _is_private_move(x, uses):
        moved = _activated_earlier(quantize, activation, x.producer.operands[0], uses)
        return _applied(x.producer, moved)
    return _applied(quantize, _applied(activation, x))


def _undoes(quantize: Node, source: Node) -> bool:
    """Whether quantizing gives back every one of the 256 integers that may have been
    dequantized."""
    dtype, parameters = source.operands[0].dtype, [*quantize.operands[1:], *source.operands[1:]]
    if name_of(dtype) not in BYTES or dtype != quantize.outputs[0].dtype:
        return False
    if not _has_one_scale(source) or not all(parameter.is_constant for parameter in parameters):
        return False
    x = every = np.arange(256, dtype=np.uint8).view(dtype)
    for node in (source, quantize):
        (x,) = evaluate(node.op, [x, *(p and p.constant for p in node.inputs[1:])], node.attributes)
    return np.array_equal(x, every)
