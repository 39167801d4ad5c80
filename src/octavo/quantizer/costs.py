"""Estimate what a layer costs in each precision.

Measured times would differ from run to run and from machine to machine, and so would the file that
was chosen by them. These estimates depend only on the model and a sample's shapes. Their unit is
the time of a float32 multiply-add in a large product. The rates lie between those of AVX2, where
integers gain least, and those of VNNI.
"""

from __future__ import annotations

from typing import NamedTuple

from octavo.quantizer.layers import Layer
from octavo.quantizer.modes.scheme import Precision


class _Rates(NamedTuple):
    """The time for a multiply-add, for one of a depthwise convolution, and for an element of the
    input or the result. `bytes` are those of a weight."""

    dense: float
    depthwise: float
    element: float
    bytes: float


_RATES: dict[Precision, _Rates] = {
    "float": _Rates(1, 3, 12, 4),
    "int8 weights": _Rates(1, 3, 12, 1),
    "int8 dynamic": _Rates(0.31, 3, 14, 1),
    "int8 static": _Rates(0.3, 3, 8, 1),
    "int4": _Rates(0.3, 3, 8, 0.6),
}
# With the last bit, AVX2 can sum fewer products in 16 bits.
_LAST_BIT_SLOWDOWN = 1.15
# What follows a dynamic convolution is a step of its own, with a pass over its float results.
_UNFUSED_SLOWDOWN = 3
# Each result of a layer reads all its weights, which is what takes the time if it has few rows.
_BYTE_TIME = 1.5
# The time for a multiply-add of attention, with its share of the softmax, in integers and in float.
ATTENTION_RATES = (0.7, 1.3)


def layer_bytes(layer: Layer, precision: Precision) -> float:
    return layer.size * _RATES[precision].bytes


def layer_time(
    layer: Layer, precision: Precision, results: float, calls: float, fine: bool
) -> float:
    """`results` are the elements that the layer gave in `calls` calls. A `fine` layer uses the last
    of its eight bits."""
    rates = _RATES[precision]
    if layer.kind == "table":
        return results * _RATES["float"].element
    rows = results / layer.width
    rate = rates.depthwise if layer.is_depthwise else rates.dense
    slowdown = _LAST_BIT_SLOWDOWN if fine and precision == "int8 dynamic" else 1
    elements = results + rows * layer.shape[1] * layer.groups
    if layer.kind == "conv" and precision == "int8 dynamic":
        elements = _UNFUSED_SLOWDOWN * (results + rows * layer.shape[1] * layer.taps)
    held = "float" if precision == "int8 weights" else precision
    reading = calls * layer_bytes(layer, held) * _BYTE_TIME
    return rows * layer.size * rate * slowdown + elements * rates.element + reading
