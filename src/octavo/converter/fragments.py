"""Pieces of ONNX that PyTorch's exporters cannot write, spliced into what they do write."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import GraphProto, NodeProto, numpy_helper, parser

from octavo.dtypes.elements import Array, element
from octavo.tensors.core.tensor import Tensor, elements_of

# PyTorch raises a smaller dynamic scale to this, and keeps the zero point.
_SMALLEST_DYNAMIC_SCALE = 6.1e-5


@dataclass(frozen=True)
class Fragment:
    """Nodes in ONNX's text syntax, and the constants that they name."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    text: str
    constants: Mapping[str, Array] = field(default_factory=dict)


class Splicer:
    """Adds fragments to one graph. A constant that several of them have is stored once."""

    def __init__(self, graph: GraphProto) -> None:
        self._graph, self._count = graph, 0
        self._stored: dict[int, tuple[str, Array]] = {}

    def nodes(
        self, fragment: Fragment, inputs: Sequence[str], outputs: Sequence[str]
    ) -> list[NodeProto]:
        """Return a fragment's nodes, connected to these values."""
        self._count += 1
        prefix = f"quantized{self._count}."
        ends = zip([*fragment.inputs, *fragment.outputs], [*inputs, *outputs], strict=True)
        names = {"": "", **dict(ends)}
        for name, array in fragment.constants.items():
            if id(array) not in self._stored:
                self._stored[id(array)] = prefix + name, array
                self._graph.initializer.append(numpy_helper.from_array(array, prefix + name))
            names[name] = self._stored[id(array)][0]
        nodes = list(parser.parse_graph(f"fragment () => () {{ {fragment.text} }}").node)
        _rename(nodes, names, prefix)
        return nodes


def _rename(nodes: Iterable[NodeProto], names: Mapping[str, str], prefix: str) -> None:
    for node in nodes:
        node.name = prefix + node.output[0]
        for values in (node.input, node.output):
            values[:] = [names.get(name, prefix + name) for name in values]
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            for port in (*body.input, *body.output):
                port.name = prefix + port.name
            _rename(body.node, names, prefix)


def _number(value: float, dtype: type = np.float32) -> Array:
    return np.array(value, dtype)


def requantized(
    scales: Array, zero_points: Array, axis: int = 1, *, relu: bool = False
) -> Fragment:
    """Round `x` to a quantized tensor's values, after a ReLU if there is one."""
    # At the lowest zero point, saturation is the ReLU.
    clips = relu and (zero_points > np.iinfo(zero_points.dtype).min).any()
    text = f"""
        {"positive = Relu(x)" if clips else ""}
        integers = QuantizeLinear<axis = {axis}>({"positive" if clips else "x"}, scale, zero_point)
        y = DequantizeLinear<axis = {axis}>(integers, scale, zero_point)"""
    return Fragment(["x"], ["y"], text, {"scale": scales, "zero_point": zero_points})


def dequantized(weight: Tensor) -> Fragment:
    """Return a constant's real values. 4-bit integers and blocks need opset 21."""
    parameters, storage = weight._quantization, element(weight.dtype.storage.name)
    assert parameters
    axis, block = parameters.axis or 0, parameters.block_size
    constants = {"integers": elements_of(weight).astype(storage), "scale": parameters.scales}
    if not parameters.has_float_zero_points:
        layout = f"axis = {axis}" + f", block_size = {block}" * bool(block)
        text = f"y = DequantizeLinear<{layout}>(integers, scale, zero_point)"
        return Fragment(
            [], ["y"], text, constants | {"zero_point": parameters.zero_points.astype(storage)}
        )
    shape = weight.shape
    if block:
        grouped = (*shape[:axis], shape[axis] // block, block, *shape[axis + 1 :])
        each = (*grouped[: axis + 1], 1, *shape[axis + 1 :])
    else:
        grouped, each = shape, (-1, *[1] * (len(shape) - 1 - axis))
    constants = {
        "integers": constants["integers"].reshape(grouped),
        "scale": parameters.scales.reshape(each),
        "zero_point": parameters.zero_points.reshape(each),
        "shape": np.array(shape, np.int64),
    }
    text = """
        floats = Cast<to = 1>(integers)
        steps = Sub(floats, zero_point)
        values = Mul(steps, scale)
        y = Reshape(values, shape)"""
    return Fragment([], ["y"], text, constants)


def embedding(table: Tensor) -> Fragment:
    """Look up rows of 8 or 4 bits that have a scale and a float zero point each."""
    parameters, (rows, width) = table._quantization, table.shape
    assert parameters
    constants = {
        "table": table._data if table.dtype.bits == 8 else table._data.packed.reshape(rows, -1),
        "scales": parameters.scales.reshape(-1, 1),
        "zero_points": parameters.zero_points.astype(np.float32).reshape(-1, 1),
    }
    integers = "integers = Gather(table, indices)"
    if table.dtype.bits == 4:
        constants["byte_of_column"] = np.arange(width) // 2
        constants["shifts"] = (np.arange(width) % 2 * 4).astype(np.uint8)
        constants["mask"] = _number(15, np.uint8)
        integers = """
            pairs = Gather(table, indices)
            doubled = Gather<axis = -1>(pairs, byte_of_column)
            shifted = BitShift<direction = "RIGHT">(doubled, shifts)
            integers = BitwiseAnd(shifted, mask)"""
    text = f"""
        {integers}
        scale = Gather(scales, indices)
        zero_point = Gather(zero_points, indices)
        floats = Cast<to = 1>(integers)
        steps = Sub(floats, zero_point)
        y = Mul(steps, scale)"""
    return Fragment(["indices"], ["y"], text, constants)


def dynamic_linear(weight: Tensor, bias: Array | None, reduce_range: bool) -> Fragment:
    """Quantize `x` by its own range as PyTorch does, and multiply. Float weights just multiply."""
    constants = {"bias": np.zeros(len(weight), np.float32) if bias is None else bias}
    if (parameters := weight._quantization) is None:
        text = "product = MatMul(x, weight)  y = Add(product, bias)"
        return Fragment(["x"], ["y"], text, constants | {"weight": weight.numpy().T})
    constants |= {
        "weight": elements_of(weight).T,
        "weight_scale": parameters.scales,
        "weight_zero_point": parameters.zero_points,
        "zero": _number(0),
        "zero_byte": _number(0, np.uint8),
        "steps": _number(127 if reduce_range else 255),
        "smallest_normal": _number(float(np.finfo(np.float32).tiny)),
        "smallest_scale": _number(_SMALLEST_DYNAMIC_SCALE),
    }
    text = """
        highest = ReduceMax<keepdims = 0>(x)
        lowest = ReduceMin<keepdims = 0>(x)
        above = Max(highest, zero)
        negative = Min(lowest, zero)
        below = Neg(negative)
        span = Add(above, below)
        step = Div(span, steps)
        divisor = Max(step, smallest_normal)
        zero_point = QuantizeLinear(below, divisor, zero_byte)
        scale = Max(step, smallest_scale)
        integers = QuantizeLinear(x, scale, zero_point)
        accumulators = MatMulInteger(integers, weight, zero_point, weight_zero_point)
        floats = Cast<to = 1>(accumulators)
        multiplier = Mul(scale, weight_scale)
        product = Mul(floats, multiplier)
        y = Add(product, bias)"""
    return Fragment(["x"], ["y"], text, constants)


# One time step, from the projected input `projected`, the states, and `y`, which is the hidden
# state's projection.
_LSTM_STEP = """
    gates = Add(projected, y)
    i, f, g, o = Split<axis = -1, num_outputs = 4>(gates)
    input_gate = Sigmoid(i)
    forget_gate = Sigmoid(f)
    candidate = Tanh(g)
    output_gate = Sigmoid(o)
    kept = Mul(forget_gate, c)
    added = Mul(input_gate, candidate)
    next_c = Add(kept, added)
    squashed = Tanh(next_c)
    next_x = Mul(output_gate, squashed)"""
_GRU_STEP = """
    input_r, input_z, input_n = Split<axis = -1, num_outputs = 3>(projected)
    hidden_r, hidden_z, hidden_n = Split<axis = -1, num_outputs = 3>(y)
    r = Add(input_r, hidden_r)
    z = Add(input_z, hidden_z)
    reset_gate = Sigmoid(r)
    update_gate = Sigmoid(z)
    gated = Mul(reset_gate, hidden_n)
    n = Add(input_n, gated)
    candidate = Tanh(n)
    change = Sub(x, candidate)
    retained = Mul(change, update_gate)
    next_x = Add(retained, candidate)"""


def recurrence(hidden_linear: Fragment, *, is_lstm: bool, reverse: bool) -> Fragment:
    """Scan projected inputs. ONNX's own LSTM and GRU cannot quantize the state as PyTorch does."""
    states = ["x", "c"] if is_lstm else ["x"]
    first, last, following = ([f"{when}_{s}" for s in states] for when in ("first", "last", "next"))
    body_inputs = ", ".join(f"float[?, ?] {name}" for name in [*states, "projected"])
    body_outputs = ", ".join(f"float[?, ?] {name}" for name in [*following, "output"])
    text = f"""
        {", ".join(last)}, outputs = Scan({", ".join(first)}, sequence) <
            num_scan_inputs = 1,
            scan_input_directions = [{reverse:d}],
            scan_output_directions = [{reverse:d}],
            body = time_step ({body_inputs}) => ({body_outputs}) {{
                {hidden_linear.text}
                {_LSTM_STEP if is_lstm else _GRU_STEP}
                output = Identity(next_x)
            }}>"""
    return Fragment(["sequence", *first], ["outputs", *last], text, hidden_linear.constants)
