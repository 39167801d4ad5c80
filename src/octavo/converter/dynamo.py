"""Export a PT2E or torchao module with the exporter that is built on `torch.export`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import onnx
import torch

from octavo.converter import fragments
from octavo.converter.signature import Call, DynamicAxes, Tensors
from octavo.dtypes.elements import from_onnx
from octavo.errors import UnsupportedError
from octavo.tensors import Tensor, from_torch
from octavo.tensors.interop.torchao import is_torchao_tensor

_OPSET = 21


class _Flat(torch.nn.Module):
    def __init__(self, call: Call) -> None:
        super().__init__()
        self.module, self._call = call.module, call

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._call(inputs).values())


def export(call: Call, outputs: list[str], axes: DynamicAxes, example: Tensors) -> onnx.ModelProto:
    """The `example` has no dynamic axis of length 1, which `torch.export` would take as fixed."""
    if not find_spec("onnxscript"):
        raise UnsupportedError("PyTorch's exporter needs onnxscript; pip install onnxscript")
    shapes = [dict.fromkeys(axes.get(name, ()), torch.export.Dim.AUTO) for name in call.names]
    with _in_float32(flat := _Flat(call)) as weights:
        program: Any = torch.onnx.export(
            flat,
            tuple(map(widened, example)),
            input_names=call.names,
            output_names=outputs,
            dynamic_shapes=(tuple(shapes),) if axes else None,
            opset_version=_OPSET,
            custom_translation_table=_pt2e_translations(),
            optimize=False,
            verbose=False,
        )
    # As inputs, the stand-ins for the weights are not folded or merged.
    graph = program.model.graph
    weights = {name: weight for name, weight in weights.items() if name in graph.initializers}
    for name in weights:
        graph.inputs.append(value := graph.initializers.pop(name))
        value.const_value = None
    program.optimize()
    model = program.model_proto
    splicer, nodes = fragments.Splicer(model.graph), []
    for name, weight in weights.items():
        nodes += splicer.nodes(fragments.dequantized(weight), [], [name])
    nodes += model.graph.node
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    del model.graph.input[len(call.names) :]
    _name_axes(model.graph, axes)
    return model


def _name_axes(graph: onnx.GraphProto, axes: DynamicAxes) -> None:
    """Replace the exporter's symbols, such as "s21", by the names of the inputs' axes."""
    names: dict[str, str] = {}
    for port in graph.input:
        for axis, name in axes.get(port.name, {}).items():
            if (symbol := port.type.tensor_type.shape.dim[axis].dim_param).isidentifier():
                names.setdefault(symbol, name)
    for value in (*graph.input, *graph.output, *graph.value_info):
        for size in value.type.tensor_type.shape.dim:
            if size.dim_param:
                size.dim_param = re.sub(r"\w+", lambda x: names.get(x[0], x[0]), size.dim_param)


def widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


@contextmanager
def _in_float32(module: torch.nn.Module) -> Iterator[dict[str, Tensor]]:
    """Widen 16-bit floats for a while, and put float stand-ins for weight-only torchao tensors.

    Give those tensors by each name that they have.
    """
    replaced, stand_ins, weights = [], {}, {}
    for prefix, owner in module.named_modules(remove_duplicate=False):
        table: Any
        for table in (owner._parameters, owner._buffers):
            for name, x in table.items():
                if x is None:
                    continue
                if id(x) not in stand_ins:
                    stand_ins[id(x)] = _stand_in(x)
                stand_in, weight = stand_ins[id(x)]
                replaced.append((table, name, x, stand_in))
                if weight is not None:
                    weights[f"{prefix}.{name}"] = weight
    try:
        for table, name, _, stand_in in replaced:
            table[name] = stand_in
        yield weights
    finally:
        for table, name, x, _ in replaced:
            table[name] = x


def _stand_in(x: torch.Tensor) -> tuple[torch.Tensor, Tensor | None]:
    if is_torchao_tensor(x):
        quantizes_inputs = ("act_quant_kwargs", "activation_quantization", "act_mapping_type")
        if all(getattr(x, name, None) is None for name in quantizes_inputs):
            with suppress(UnsupportedError):  # The exporter may know it all the same.
                return torch.nn.Parameter(torch.empty(x.shape), False), from_torch(x)
        return x, None
    if (wide := widened(x)) is not x and isinstance(x, torch.nn.Parameter):
        wide = torch.nn.Parameter(wide, False)
    return wide, None


def _pt2e_translations() -> dict[Any, Callable[..., Any]]:
    """The exporter's own ignore a reduced range, and lack dynamic quantization."""
    import_module("torch.ao.quantization.fx._decomposed")
    op, ops = import_module("onnxscript").opset21, torch.ops.quantized_decomposed

    def number(value: Any, dtype: int = onnx.TensorProto.FLOAT) -> Any:
        if isinstance(value, int | float):
            return op.Constant(
                value=onnx.numpy_helper.from_array(np.array(value, from_onnx(dtype)))
            )
        return op.Reshape(op.Cast(value, to=dtype), op.Shape(number(0)))

    def quantize(x: Any, scale: Any, zero_point: Any, low: int, high: int, dtype: int) -> Any:
        integers = op.QuantizeLinear(x, number(scale), number(zero_point, dtype))
        limits = np.iinfo(from_onnx(dtype))
        if (low, high) == (limits.min, limits.max):
            return integers
        return op.Clip(integers, number(low, dtype), number(high, dtype))

    def dequantize(
        x: Any, scale: Any, zero_point: Any, low: int, high: int, dtype: int, out_dtype: int = -1
    ) -> Any:
        return op.DequantizeLinear(x, number(scale), number(zero_point, dtype))

    def choose(x: Any, low: int, high: int, eps: float, dtype: int) -> Any:
        above = op.Max(op.ReduceMax(x, keepdims=0), number(0))
        below = op.Neg(op.Min(op.ReduceMin(x, keepdims=0), number(0)))
        scale = op.Max(op.Div(op.Add(above, below), number(high - low)), number(eps))
        zero_point = op.Min(op.Add(op.Round(op.Div(below, scale)), number(low)), number(high))
        one = op.Constant(value_ints=[1])
        return (
            op.Reshape(op.Cast(scale, to=onnx.TensorProto.DOUBLE), one),
            op.Reshape(op.Cast(zero_point, to=onnx.TensorProto.INT64), one),
        )

    return {
        ops.quantize_per_tensor.default: quantize,
        ops.quantize_per_tensor.tensor: quantize,
        ops.dequantize_per_tensor.tensor: dequantize,
        ops.choose_qparams.tensor: choose,
    }
