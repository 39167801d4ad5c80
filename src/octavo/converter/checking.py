"""Hold a converted model to the module that it came from.

A rounding that goes the other way changes all that follows it: in a dynamically quantized BERT, by
a third. So where the outputs are far apart, the module is given the model's own input for each
dynamically quantized Linear, and only what lies between two of those is compared.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, TensorProto, helper
from torch.overrides import TorchFunctionMode

from octavo.compat.inference import InferenceSession
from octavo.converter.dynamo import widened
from octavo.converter.signature import Call, Tensors
from octavo.converter.tracing import STEP_OPERATORS, Steps, operator_name
from octavo.dtypes.elements import Array
from octavo.errors import InvalidValueError

ALWAYS_ALLOWED = 0.02
# The module is also run with this much relative noise before each quantization, and the model may
# differ from it by a few times what that changed.
_NOISE, _TIMES_THE_NOISE = 1e-3, 3

Arrays = dict[str, Array]


class _Guided(TorchFunctionMode):
    """Runs the module, with the `given` inputs in place of those that it has for some steps."""

    def __init__(self, given: Mapping[int, Array], noise: float) -> None:
        super().__init__()
        self._given, self._noise, self._steps = given, noise, 0
        self._generator = torch.Generator().manual_seed(0)
        self._replaced: Arrays = {}

    def values(self, call: Call, inputs: Tensors) -> Arrays:
        """Return the inputs that were replaced, and the outputs."""
        inputs = [*map(self._perturbed, inputs)]
        with self:
            outputs = call(inputs)
        return self._replaced | {name: _array(y) for name, y in outputs.items()}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(function)
        if name in STEP_OPERATORS:
            given = self._given.get(self._steps)
            if given is not None:
                self._replaced[_step_name(self._steps)] = _array(args[0]).copy()
                args = (torch.tensor(given), *args[1:]) if given.shape == args[0].shape else args
            self._steps += 1
        if args and (name.startswith("quantize") or "dynamic" in name):
            args = (self._perturbed(args[0]), *args[1:])
        return function(*args, **(kwargs or {}))

    def _perturbed(self, x: Any) -> Any:
        if not (self._noise and isinstance(x, torch.Tensor) and x.is_floating_point()):
            return x
        return x * (1 + self._noise * torch.randn(x.shape, generator=self._generator)).to(x.dtype)


def _step_name(number: int) -> str:
    return f"input of Linear call {number + 1}"


def _array(x: torch.Tensor) -> Array:
    return (x.dequantize() if x.is_quantized else widened(x)).numpy()


def _relative_error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return np.inf
    if expected.dtype.kind != "f":
        return float((actual != expected).mean()) if expected.size else 0.0
    finite = np.isfinite(expected)
    actual, expected = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
    error = np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1e-30)
    return float(error) if np.isfinite(error) else np.inf


def _errors(actual: Arrays, expected: Arrays) -> dict[str, float]:
    return {
        name: _relative_error(actual[name], wanted) if name in actual else np.inf
        for name, wanted in expected.items()
    }


def _results(call: Call, session: InferenceSession, inputs: Tensors) -> Arrays:
    taken = {port.name for port in session.get_inputs()}
    feeds = {name: _array(x) for name, x in zip(call.names, inputs, strict=True) if name in taken}
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def output_errors(call: Call, session: InferenceSession, inputs: Tensors) -> dict[str, float]:
    expected = {name: _array(y) for name, y in call(inputs).items()}
    return _errors(_results(call, session, inputs), expected)


def check_by_step(call: Call, model: ModelProto, steps: Steps, examples: Sequence[Tensors]) -> None:
    shown = ModelProto()
    shown.CopyFrom(model)
    for number, value in steps.items():
        shown.graph.node.append(helper.make_node("Identity", [value], [_step_name(number)]))
        port = helper.make_tensor_value_info(_step_name(number), TensorProto.FLOAT, None)
        shown.graph.output.append(port)
    with InferenceSession(shown) as session:
        for inputs in examples:
            actual = _results(call, session, inputs)
            given = {number: actual[_step_name(number)] for number in steps}
            expected, shaken = (_Guided(given, noise).values(call, inputs) for noise in (0, _NOISE))
            noise = _errors(shaken, expected)
            allowed = {name: max(ALWAYS_ALLOWED, _TIMES_THE_NOISE * n) for name, n in noise.items()}
            require_within(_errors(actual, expected), allowed)


def require_within(errors: Mapping[str, float], allowed: Mapping[str, float]) -> None:
    for name, error in errors.items():
        if error > allowed[name] or error == np.inf:
            raise InvalidValueError(
                f'the converted model\'s "{name}" differs from the module by {error:.1%}, '
                f"where {allowed[name]:.1%} is allowed. If the module was quantized without "
                "reduce_range and this processor lacks VNNI, PyTorch's own sums saturate and the "
                "converted model is the exact one: pass max_error= to accept it"
            )
