"""Which of a model's layers may be quantized."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from octavo.errors import InvalidValueError
from octavo.quantizer.context import Context
from octavo.quantizer.decisions import deciding_lengths
from octavo.quantizer.layers import Layer
from octavo.units import counted


def select_layers(context: Context, exclude: Sequence[str]) -> tuple[list[Layer], list[str]]:
    """Return the layers, and notes on any that were left out unasked."""
    for pattern in exclude:
        if not any(_matches(layer, pattern) for layer in context.layers):
            raise InvalidValueError(
                f'exclude has "{pattern}", which matches no layer; give an operator, or a name '
                f'such as "{context.layers[0].name}", in which * stands for any text'
            )
    layers = [x for x in context.layers if not any(_matches(x, pattern) for pattern in exclude)]
    if not layers:
        raise InvalidValueError("exclude matches every layer, so nothing is left to quantize")
    deciding = deciding_lengths(context.links)
    others = [layer for layer in layers if layer.output not in deciding]
    if not others or len(others) == len(layers):
        return layers, []
    left = counted(len(layers) - len(others), "layer")
    return others, [f"Kept in float: {left} whose results the model rounds to a length."]


def _matches(layer: Layer, pattern: str) -> bool:
    # A Gemm has become a MatMul by now.
    operators = [layer.node.op, *(["Gemm"] if layer.kind == "matmul" else [])]
    names = layer.name, layer.output.name
    return pattern in (*names, *operators) or any(fnmatchcase(name, pattern) for name in names)
