"""Export a module of `torch.ao.quantization`, eager or FX, with the TorchScript exporter.

That exporter knows few operators on quantized tensors, and none of the dynamic ones. So it is shown
a float model. The module runs untraced on its real quantized tensors, and each has a traced float
twin, which is rounded with the parameters that the real result turned out to have.
"""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from octavo.converter import fragments
from octavo.converter.quantized_ops import QuantizedOperators
from octavo.converter.signature import Call, DynamicAxes
from octavo.converter.tracing import (
    DOMAIN,
    STEP_OPERATORS,
    Placeholders,
    Steps,
    operator_name,
    untraced,
)
from octavo.dtypes.dtype import as_dtype
from octavo.errors import UnsupportedError
from octavo.tensors import from_torch

_OPSET = 20
_CONVERSIONS = ("quantize_per_tensor", "quantize_per_channel", "dequantize")
_NO_TWIN = ("quantize_per_tensor_dynamic", "int_repr")


def _is_quantized(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_quantized


def _is_quantized_operator(function: Any) -> bool:
    return str(function).startswith("quantized.") or operator_name(function).startswith(
        "quantized_"
    )


def uses_quantized_tensors(call: Call) -> bool:
    """Whether a module runs PyTorch's quantized kernels, as PT2E and torchao modules do not."""
    seen = []

    class Watch(TorchFunctionMode):
        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = function(*args, **(kwargs or {}))
            seen.append(_is_quantized_operator(function) or _is_quantized(result))
            return result

    with Watch():
        call(call.inputs)
    return any(seen)


class _Twins(TorchFunctionMode):
    def __init__(self, placeholders: Placeholders) -> None:
        super().__init__()
        self._placeholders, self._operators = placeholders, QuantizedOperators(placeholders)
        self._twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator_name(function)
        quantized = [x for x in pytree.tree_leaves((args, kwargs)) if _is_quantized(x)]
        is_operator = _is_quantized_operator(function)
        if name in _NO_TWIN:
            raise UnsupportedError(f"torch's {name} has no ONNX form; keep that layer in float")
        if not (quantized or is_operator or name in _CONVERSIONS):
            return function(*args, **kwargs)
        float_args, float_kwargs = pytree.tree_map(self.twin_of, (args, kwargs))
        with untraced():
            scale = _single_scale(quantized[0]) if quantized else None
            real = function(*args, **kwargs)
        if name.endswith("unpack") or name.startswith("q_"):
            return real
        relu = False
        if name in STEP_OPERATORS:
            self._placeholders.begin_step()
        if name in _CONVERSIONS:
            traced = float_args[0]
        elif is_operator:
            in_floats, relu = self._operators.in_floats(name, scale)
            options = {k: v for k, v in float_kwargs.items() if not k.endswith(("scale", "point"))}
            traced = in_floats(*float_args, **options)
        elif name == "__setitem__":
            function(*float_args, **float_kwargs)
            self._paired(args[0], float_args[0], False, False)
            return None
        elif isinstance(real, torch.Size) or name in ("size", "numel") or _has_tensors(real):
            traced = function(*float_args, **float_kwargs)
        else:
            return real
        if not _has_tensors(real):
            return traced
        if isinstance(real, torch.Tensor):
            return self._paired(real, traced, relu, is_operator)
        pairs = zip(real, traced, strict=True)
        return type(real)([self._paired(*pair, relu, is_operator) for pair in pairs])

    def twin_of(self, x: Any) -> Any:
        if not _is_quantized(x):
            return x
        if id(x) not in self._twins:
            with untraced():
                constant = from_torch(x)
            twin = self._operators.constant(fragments.dequantized(constant), constant.shape)
            self._twins[id(x)] = x, _holding(twin, x)
        return self._twins[id(x)][1]

    def rounded_like(self, real: torch.Tensor, traced: torch.Tensor, relu: bool = False) -> None:
        with untraced():
            integers = as_dtype(real.dtype).working
            if (scale := _single_scale(real)) is None:
                given = real.q_per_channel_scales(), real.q_per_channel_zero_points()
                scales, zero_points, axis = *(p.numpy() for p in given), real.q_per_channel_axis()
            else:
                scales, zero_points, axis = np.array(scale), np.array(real.q_zero_point()), 1
        parameters = scales.astype(np.float32), zero_points.astype(integers)
        fragment = fragments.requantized(*parameters, axis, relu=relu)
        twin = self._placeholders.emit(fragment, lambda shape: [shape], traced)
        self._twins[id(real)] = real, _holding(twin, real)

    def _paired(self, real: Any, traced: Any, relu: bool, is_placeholder: bool) -> Any:
        """Return what the module goes on with: the real tensor if it is quantized."""
        if real.is_quantized:
            self.rounded_like(real, traced, relu)
            return real
        traced = torch.relu(traced) if relu else traced
        return _holding(traced, real) if is_placeholder else traced


def _has_tensors(results: Any) -> bool:
    parts = results if isinstance(results, tuple | list) else [results]
    return any(isinstance(part, torch.Tensor) for part in parts)


def _single_scale(x: torch.Tensor) -> float | None:
    return x.q_scale() if x.qscheme() == torch.per_tensor_affine else None


def _holding(traced: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """Give a placeholder the real values, which the module may branch on."""
    with untraced():
        traced.data.copy_(real.dequantize())
    return traced


class _Traced(torch.nn.Module):
    """Hides the module, whose packed parameters the exporter cannot list, but not its floats."""

    def __init__(self, call: Call, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.floats = torch.nn.ParameterList(
            p for p in call.module.parameters() if not p.is_quantized
        )
        self.forward = forward


def export(call: Call, outputs: list[str], axes: DynamicAxes) -> tuple[onnx.ModelProto, Steps]:
    placeholders = Placeholders()

    def forward(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        twins, given = _Twins(placeholders), list(inputs)
        for i, example in enumerate(call.inputs):
            if example.is_quantized:
                twins.rounded_like(example, inputs[i])
                given[i] = example
        with twins:
            results = call(given)
        return tuple(map(twins.twin_of, results.values()))

    is_scripted = isinstance(call.module, torch.jit.ScriptModule)
    contents = io.BytesIO()
    torch.onnx.export(
        call.module if is_scripted else _Traced(call, forward),
        tuple(x.dequantize() if x.is_quantized else x for x in call.inputs),
        contents,  # type: ignore[arg-type]
        input_names=call.names,
        output_names=outputs,
        dynamic_axes=axes,
        opset_version=_OPSET,
        custom_opsets={DOMAIN: 1},
        autograd_inlining=False,
        dynamo=False,
    )
    model = onnx.load_from_string(contents.getvalue())
    return model, placeholders.replace_in(model)
