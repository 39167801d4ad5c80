"""The LSTM that dynamic quantization writes."""

from collections.abc import Sequence
from dataclasses import dataclass

from octavo.graph.dims import product
from octavo.graph.expression import Expr, literal, operand, quantize
from octavo.graph.nodes import Value
from octavo.jit.values import F32, I32
from octavo.ops.core.build import op
from octavo.ops.core.shorthand import expand, require_rank, require_shape, transpose
from octavo.ops.core.table import composite
from octavo.ops.microsoft.reproducible import reproducible_sigmoid, reproducible_tanh
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.math.matmul import require_bytes
from octavo.ops.onnx.nn.recurrent import ACTIVATIONS, LSTM, Arithmetic, build_layer
from octavo.ops.onnx.quantization.linear import dynamic_scale, dynamic_zero_point, scaled_sum
from octavo.ops.onnx.tensor.movement import reshaped


def _quantizer() -> tuple[Expr, Expr]:
    """Quantize as DynamicQuantizeLinear does, and subtract the zero point."""
    x, above, below = (operand(i, F32) for i in range(3))
    scale = dynamic_scale(above, below)
    zero_point = dynamic_zero_point(below, scale)
    return quantize(x / scale, zero_point).cast(I32) - zero_point.cast(I32), scale


@dataclass
class _Quantized(Arithmetic):
    """The scales and zero points are `[direction, gate, size]`."""

    w_scale: Value
    w_zero_point: Value
    r_scale: Value
    r_zero_point: Value

    quantizer = _quantizer()
    activations = {  # noqa: RUF012
        **ACTIVATIONS,
        "tanh": (reproducible_tanh, ()),
        "sigmoid": (reproducible_sigmoid, ()),
    }

    def projected(self, x: Value, w: Value) -> Value:
        steps, scale, zero_point = op.DynamicQuantizeLinear(x, outputs=3)
        scales, zero_points = (reshaped(p, w.shape[1:]) for p in (self.w_scale, self.w_zero_point))
        sums = op.MatMulInteger(steps, w, zero_point, zero_points)
        return scaled_sum(sums, None, op.Mul(scale, scales), w.shape[0])

    def stored(self, r: Value) -> Value:
        return r

    def vectors(self) -> list[Value]:
        return [self.r_scale, cast_to(self.r_zero_point, F32)]

    def recurrent(self, products: list[Expr], vectors: list[Expr], after: int) -> list[Expr]:
        scale, total = operand(after, F32), operand(after + 1, I32)
        # A zero point is a whole number within a byte, so quantizing it only changes its type.
        zero_points = (quantize(z, literal(0, "int16")).cast(I32) for z in vectors[len(products) :])
        return [
            (operand(sums.payload, I32) - total * zero_point).cast(F32) * (scale * own)
            for sums, own, zero_point in zip(products, vectors, zero_points, strict=False)
        ]


@composite("com.microsoft.DynamicQuantizeLSTM", frozenset({"float32"}))
def dynamic_quantize_lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    sequence_lens: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    p: Value | None,
    w_scale: Value,
    w_zero_point: Value,
    r_scale: Value,
    r_zero_point: Value,
    *,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
) -> tuple[Value, ...]:
    """The weights are transposed, compared with those of LSTM."""
    for name, weights, zero_points in (("W", w, w_zero_point), ("R", r, r_zero_point)):
        require_rank(weights, 3, name)
        require_bytes(weights, zero_points, name)
    count, size, rows = r.shape

    def by_gate(parameter: Value) -> Value:
        wanted = (count, rows)[: max(1, parameter.ndim)]
        require_shape(parameter, wanted, "a scale or zero point")
        columns = reshaped(parameter, (count, product(wanted[1:])))
        return reshaped(expand(columns, (count, rows)), (count, LSTM.ends[-1], size))

    arithmetic = _Quantized(*map(by_gate, (w_scale, w_zero_point, r_scale, r_zero_point)))
    w, r = transpose(w, (0, 2, 1)), transpose(r, (0, 2, 1))
    return build_layer(LSTM, locals(), arithmetic)
