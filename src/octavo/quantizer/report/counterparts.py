"""Find each layer's result in a quantized model, from any tool, by the name that it keeps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from octavo.dtypes.elements import Array, is_integer
from octavo.graph.model import Model
from octavo.graph.nodes import Value
from octavo.ops.core.build import evaluate
from octavo.quantizer.context import Context
from octavo.quantizer.layers import Layer
from octavo.quantizer.links import Links

# Quantizers drop these, and let the range of the result do the clamping.
_CLAMPS = ("Relu", "Clip")
# What ONNX Runtime's tools add to the name of a value that they leave in integers.
_INTEGER_SUFFIX = "_quantized"


class Counterpart(NamedTuple):
    """A value of the float model, and the quantized one's, with a scale and zero point if any."""

    original: Value
    quantized: Value
    parameters: Sequence[Array] = ()

    def as_float(self, array: Array) -> Array:
        if self.parameters and is_integer(array.dtype):
            (array,) = evaluate("DequantizeLinear", [array, *self.parameters], {})
        return array.astype(np.float32, copy=False)


def find_counterparts(context: Context, quantized: Model) -> dict[Layer, Counterpart]:
    """Leave out the layers that have none."""
    links = Links(quantized.graph)
    named = {value.name: value for node in links.nodes for value in node.outputs if value.name}
    found = {layer: _find(context.links, layer, named, links) for layer in context.layers}
    return {layer: counterpart for layer, counterpart in found.items() if counterpart}


def _find(own: Links, layer: Layer, named: Mapping[str, Value], links: Links) -> Counterpart | None:
    clamp = own.only_reader(layer.output, *_CLAMPS)
    originals = [*(clamp.outputs if clamp else ()), layer.output]
    # A result that was fused away lives on in what was made from it.
    while reader := own.only_reader(originals[-1], "Add"):
        originals.append(reader.outputs[0])
    for original in originals:
        clamped = clamp.outputs[0] if clamp else original
        if value := named.get(original.name):
            assert value.producer
            dropped = clamp and original is clamped and value.producer.op not in _CLAMPS
            if dropped and (first := links.readers[value][0]) and first.op == "QuantizeLinear":
                return _in_integers(original, first.outputs[0], links)
            return Counterpart(original, value)
        if value := named.get(original.name + _INTEGER_SUFFIX):
            return _in_integers(clamped, value, links)
    return None


def _in_integers(original: Value, value: Value, links: Links) -> Counterpart | None:
    """Every operator that takes quantized integers takes their scale and zero point next."""
    waiting = [value]
    for moved in waiting:
        for reader in filter(None, links.readers[moved]):
            start = reader.inputs.index(moved) + 1
            parameters = [p.constant for p in reader.inputs[start : start + 2] if p and p.load]
            if parameters and parameters[0].dtype.kind == "f" and parameters[0].size == 1:
                return Counterpart(original, value, parameters)
            if reader.op in ("MaxPool", "Reshape", "Transpose", "Flatten"):
                waiting.append(reader.outputs[0])
    return None
