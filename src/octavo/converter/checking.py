"""Hold a converted model to the module that it came from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from octavo.compat.inference import InferenceSession
from octavo.converter.dynamo import widened
from octavo.converter.signature import Call, Tensors
from octavo.dtypes.elements import Array
from octavo.errors import InvalidValueError

# A rounding that goes the other way changes all that follows it, and by more in a deeper model. So
# the module is run again with this much relative noise before each quantization, and the converted
# model may differ by a few times what that changed, or in any case by `_ALWAYS_ALLOWED`.
_NOISE, _TIMES_THE_NOISE, _ALWAYS_ALLOWED = 1e-3, 3, 0.02


class _Noisy(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if args and (name.startswith("quantize") or "dynamic" in name):
            args = (self.perturbed(args[0]), *args[1:])
        return function(*args, **(kwargs or {}))

    def perturbed(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or not x.is_floating_point():
            return x
        return x * (1 + _NOISE * torch.randn(x.shape, generator=self._generator)).to(x.dtype)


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


def checked_errors(
    call: Call, session: InferenceSession, inputs: Tensors, max_error: float | None
) -> Mapping[str, float]:
    """Return the relative error of each output, or raise if one is too large."""
    expected = {name: _array(y) for name, y in call(inputs).items()}
    taken = {port.name for port in session.get_inputs()}
    feeds = {name: _array(x) for name, x in zip(call.names, inputs, strict=True) if name in taken}
    results = zip(expected.items(), session.run(None, feeds), strict=True)
    errors = {name: _relative_error(actual, wanted) for (name, wanted), actual in results}
    allowed = dict.fromkeys(errors, _ALWAYS_ALLOWED if max_error is None else max_error)
    if max_error is None and max(errors.values()) > _ALWAYS_ALLOWED:
        noisy = _Noisy()
        inputs = [*map(noisy.perturbed, inputs)]
        with noisy:
            shaken = call(inputs)
        for name, y in shaken.items():
            noise = _relative_error(_array(y), expected[name])
            allowed[name] = max(_ALWAYS_ALLOWED, _TIMES_THE_NOISE * noise)
    for name, error in errors.items():
        if error > allowed[name] or error == np.inf:
            raise InvalidValueError(
                f'the converted model\'s output "{name}" differs from the module by {error:.1%}, '
                f"where {allowed[name]:.1%} is allowed. If the module was quantized without "
                "reduce_range and this processor lacks VNNI, PyTorch's own sums saturate and the "
                "converted model is the exact one: pass max_error= to accept it"
            )
    return errors
