"""Turn a float product of dequantized operands into an exact integer product and one multiplier."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from octavo.compiler.rewriting import Uses, made_by
from octavo.dtypes.elements import name_of
from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import Dim, Size, product
from octavo.graph.expression import operand
from octavo.graph.nodes import Node, Value
from octavo.ops.core.build import as_value, op
from octavo.ops.core.shorthand import BYTES, along, expand
from octavo.ops.onnx.math.matmul import DEEPEST_PRODUCT
from octavo.ops.onnx.quantization.linear import is_per_tensor, scaled_sum
from octavo.ops.onnx.quantization.qlinear import requantize
from octavo.ops.onnx.tensor.movement import reshaped

_FLOAT32 = np.dtype(np.float32)
_SUM = (operand(0, _FLOAT32) + operand(1, _FLOAT32),)


class _StaysFloat(Exception):
    """Says which precondition fails."""


@dataclass(frozen=True)
class _Quantized:
    integers: Value
    scale: Value
    zero_point: Value | None


@dataclass(frozen=True)
class _Product:
    """A real value, `(sums + bias) * x_scale * w_scale`. Its columns lie along `axis`."""

    sums: Value
    bias: Value | None
    depth: Size
    x_scale: Value
    w_scale: Value
    axis: int


class IntegerProducts:
    """Remembers the products it has made, so that a bias and a quantizer after one can join it."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}
        self._products: dict[Value, _Product] = {}

    def rule(self, node: Node, uses: Uses) -> Value | None:
        if node.op in ("Conv", "MatMul"):
            try:
                return self._convolution(node) if node.op == "Conv" else self._matrix_product(node)
            except _StaysFloat as reason:
                self.reasons[node.name] = str(reason)
                return None
        made = next(
            (v for v in node.operands[:2] if v in self._products and uses.is_private(v)), None
        )
        if made is None:
            return None
        found, others = self._products[made], [v for v in node.operands if v is not made]
        if node.op == "Add" or node.attributes.get("expressions") == _SUM:
            whole = len(others) == 1 and others[0].ndim == 1 and found.axis == made.ndim - 1
            return self._with_bias(found, others[0]) if whole else None
        if node.op == "QuantizeLinear" and node.inputs[0] is made and _is_plain(node, others):
            dtype = node.outputs[0].dtype
            scale, *zero_point = (reshaped(parameter, ()) for parameter in others)
            zero_point = zero_point or [as_value(0, dtype)]
            return requantize(
                found.sums,
                found.bias,
                found.depth,
                found.x_scale,
                found.w_scale,
                scale,
                *zero_point,
            )
        return None

    def _convolution(self, node: Node) -> Value:
        # No sum of a depthwise convolution mixes input channels, so each may have its own scale.
        is_depthwise = node.operands[1].shape[1] == 1
        x = _quantized(node.operands[0], "the input", 1 if is_depthwise else None)
        w = _quantized(node.operands[1], "the weights", 0)
        x = _by_output_channel(x, w.integers.shape[0])
        depth = _shallow(product(w.integers.shape[1:]))
        sums = op.ConvInteger(x.integers, w.integers, x.zero_point, w.zero_point, **node.attributes)
        found = _Product(sums, None, depth, x.scale, along(w.scale, 1, sums.ndim), 1)
        if (bias := node.input(2)) is None:
            return self._real(found)
        return self._with_bias(found, bias) or op.Add(self._real(found), along(bias, 1, sums.ndim))

    def _matrix_product(self, node: Node) -> Value:
        a, b = node.operands
        if b.ndim < 2:
            raise _StaysFloat("the right operand is a vector")
        x, w = _quantized(a, "the input", None), _quantized(b, "the right operand", b.ndim - 1)
        sums = op.MatMulInteger(x.integers, w.integers, x.zero_point, w.zero_point)
        return self._real(
            _Product(sums, None, _shallow(a.shape[-1]), x.scale, w.scale, sums.ndim - 1)
        )

    def _real(self, found: _Product) -> Value:
        value = scaled_sum(
            found.sums, found.bias, op.Mul(found.x_scale, found.w_scale), found.depth
        )
        self._products[value] = found
        return value

    def _with_bias(self, found: _Product, bias: Value) -> Value | None:
        """Add a bias to the integer sums, if it is int32 in their scale."""
        source = made_by(bias, "DequantizeLinear")
        if found.bias or not source or bias.shape != found.sums.shape[found.axis :][:1]:
            return None
        integers, scale, *zero_point = source.operands
        known = all(v.is_constant for v in (*source.operands, found.x_scale, found.w_scale))
        if not known or integers.dtype != np.int32 or source.attributes["block_size"]:
            return None
        # Quantizers compute this product in either precision, so the last bit may differ.
        own = (found.x_scale.constant * found.w_scale.constant).ravel()
        if any(z.constant.any() for z in zero_point) or not np.allclose(
            scale.constant.ravel(), own, 2**-23, 0
        ):
            return None
        return self._real(replace(found, bias=along(integers, found.axis, found.sums.ndim)))


def _quantized(value: Value, role: str, axis: int | None) -> _Quantized:
    """Find the bytes behind a float operand, which may have a scale for each position on `axis`."""
    if move := made_by(value, "Transpose"):
        order = move.attributes["perm"] or range(value.ndim)[::-1]
        inner = _quantized(move.operands[0], role, None if axis is None else order[axis])
        return replace(inner, integers=op.Transpose(inner.integers, **move.attributes))
    inner_value = value
    while view := made_by(inner_value, "Reshape"):
        if (inner_value := view.operands[0]).shape == value.shape:
            return _quantized(inner_value, role, axis)
    if not (source := made_by(value, "DequantizeLinear")):
        raise _StaysFloat(f"the model does not quantize {role}")
    integers, *parameters = source.operands
    if name_of(integers.dtype) in ("int4", "uint4", "int2", "uint2") and integers.is_constant:
        integers, parameters[1:] = (
            op.Cast(integers, to=3),
            [op.Cast(z, to=3) for z in parameters[1:]],
        )
    if name_of(integers.dtype) not in BYTES or not value.dtype == parameters[0].dtype == _FLOAT32:
        raise _StaysFloat(
            f"{role} is {integers.dtype} with {parameters[0].dtype} scales, not 8-bit with float32"
        )
    on_axis = (
        not source.attributes["block_size"]
        and source.attributes["axis"] % max(1, value.ndim) == axis
    )
    if not on_axis and not all(map(is_per_tensor, parameters)):
        raise _StaysFloat(f"the scales of {role} vary along an axis that is summed or shared")
    scale, *zero_point = (reshaped(p, ()) if is_per_tensor(p) else p for p in parameters)
    return _Quantized(integers, scale, zero_point[0] if zero_point else None)


def _by_output_channel(x: _Quantized, outputs: Size) -> _Quantized:
    """Give a convolution's input one zero point, and scales that broadcast against the result."""
    scale, zero_point = x.scale, x.zero_point
    if zero_point and zero_point.ndim:
        if not zero_point.is_constant or len(np.unique(zero_point.constant)) != 1:
            raise _StaysFloat("the input has a different zero point for each channel")
        zero_point = as_value(zero_point.constant[0])
    if scale.ndim:
        (channels,) = scale.shape
        repeated = expand(reshaped(scale, (channels, 1)), (channels, outputs // channels))
        scale = along(repeated, 1, x.integers.ndim)
    return _Quantized(x.integers, scale, zero_point)


def _shallow(depth: Size) -> Size:
    if not isinstance(depth, Dim) and depth > DEEPEST_PRODUCT:
        raise _StaysFloat(f"a sum of {depth} products could overflow int32")
    require_at_most(depth, DEEPEST_PRODUCT, "the sum could overflow")
    return depth


def _is_plain(quantize: Node, parameters: list[Value]) -> bool:
    """Whether a QuantizeLinear divides by one float32 scale and gives bytes."""
    return (
        name_of(quantize.outputs[0].dtype) in BYTES
        and parameters[0].dtype == _FLOAT32
        and quantize.attributes["precision"] in (0, 1)
        and all(map(is_per_tensor, parameters))
    )
