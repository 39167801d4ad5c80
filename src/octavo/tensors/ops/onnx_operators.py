"""Any ONNX operator, on tensors."""

from __future__ import annotations

from typing import Any

from octavo.errors import InvalidTypeError
from octavo.ops.core.build import evaluate
from octavo.ops.core.interpreter import blaming, fresh
from octavo.tensors.core.conversion import as_tensor

__all__ = ["call_operator"]


def call_operator(name: str, /, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
    """Compute any operator of the table, as ONNX defines it. Quantized inputs are dequantized.

    Return a tensor, or a list if several `outputs` are asked for. An omitted input is None.
    """
    if not isinstance(name, str):
        raise InvalidTypeError(f"the operator's name must be a string, not {type(name).__name__}")
    arrays = [None if x is None else as_tensor(x).numpy() for x in inputs]
    with blaming(name):
        results = [as_tensor(x) for x in fresh(evaluate(name, arrays, attributes, outputs))]
    return results[0] if outputs == 1 else results
