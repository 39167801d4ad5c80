"""Find how much of a quantized model's error each layer causes.

A layer's result keeps its name when a model is quantized, so the two models can be compared there.
The float model is run with the quantized model's result put in the place of each layer's. What a
layer then computes differs from the quantized result only by the error made since the layers
before it: its own. Adding that error alone to the float model shows its effect on the outputs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from octavo.compiler.rewriting import Uses
from octavo.dtypes.elements import Array, is_integer
from octavo.engine.diagnostics.origins import values_by_name
from octavo.engine.program import Program
from octavo.graph.model import Model
from octavo.graph.nodes import Graph, Node, TensorType, Value
from octavo.ops.core.build import evaluate
from octavo.quantizer.layers import Layer
from octavo.quantizer.running import Errors, Runner
from octavo.quantizer.samples import Feeds, split
from octavo.quantizer.scheme import Context, tracked

# Quantizers drop these, and let the range of the result do the clamping.
_CLAMPS = ("Relu", "Clip")
# What ONNX Runtime's tools add to the name of a value that they leave in integers.
_INTEGER_SUFFIX = "_quantized"
# Every layer takes a run, so a batch is cut down until the layers' results are about this many.
_TRACED_ELEMENTS = 1 << 22


class Blame(NamedTuple):
    """Relative errors: of a layer's result, and of the outputs if no other layer had any."""

    own: float
    effect: float


class _Match(NamedTuple):
    """A value of the float model, and the quantized one's, with a scale and zero point if any."""

    original: str
    quantized: str
    parameters: Sequence[Array]


def blame_layers(context: Context, quantized: Model, feeds: Feeds) -> dict[Layer, Blame]:
    """Leave out the layers that have no counterpart, as inside control flow."""
    named, uses = values_by_name(quantized.graph), Uses(quantized.graph, quantized.graph.nodes())
    found = {layer: _match(context, layer, named, uses) for layer in context.layers}
    matches = {layer: match for layer, match in found.items() if match}
    if not matches:
        return {}
    original = context.document.model()
    exact = Runner(original, context.threads, (m.original for m in matches.values()))
    traced = sum(np.size(x) for x in exact(next(split(feeds, original.inputs, 1))).values())
    feeds = next(split(feeds, original.inputs, max(1, _TRACED_ELEMENTS // max(1, traced))))
    shapes = {name: x.shape for name, x in exact(feeds).items() if x.dtype == np.float32}
    inputs = exact.inputs(feeds)
    del exact
    seen = Runner(quantized, context.threads, (m.quantized for m in matches.values()))(feeds)
    results = {
        match.original: _as_float(seen[match.quantized], match.parameters)
        for match in matches.values()
        if getattr(seen[match.quantized], "shape", ()) == shapes.get(match.original)
    }
    del seen
    probe = _Probe(original, inputs, results, context.threads)
    computed = probe.run(results, replace=True)[1]
    expected = probe.run({}, replace=False)[0]
    layers: dict[str, list[Layer]] = defaultdict(list)
    for layer, match in matches.items():
        layers[match.original].append(layer)
    blames: dict[Layer, Blame] = {}
    for name in tracked(results, len(results), "Tracing errors to layers", context.progress):
        own = Errors().add({name: results[name]}, {name: computed[name]}).worst()
        effect = 0.0
        if own > 1e-6:
            outputs = probe.run({name: results[name] - computed[name]}, replace=False)[0]
            effect = Errors().add(outputs, expected).worst()
        blames |= dict.fromkeys(layers[name], Blame(own, effect))
    return blames


def _match(context: Context, layer: Layer, named: Mapping[str, Value], uses: Uses) -> _Match | None:
    if layer.scope:
        return None
    clamp = context.links.only_reader(layer.output, *_CLAMPS)
    names = [*(clamp.output if clamp else ()), layer.output]
    # A result that was fused away lives on in what was made from it.
    while reader := context.links.only_reader(names[-1], "Add"):
        names.append(reader.output[0])
    for name in names:
        clamped = clamp.output[0] if clamp else name
        if value := named.get(name):
            assert value.producer
            dropped = clamp and name == clamped and value.producer.op not in _CLAMPS
            if dropped and (first := uses.readers[value][0]) and first.op == "QuantizeLinear":
                return _in_integers(name, first.outputs[0], uses)
            return _Match(name, name, ())
        if value := named.get(name + _INTEGER_SUFFIX):
            return _in_integers(clamped, value, uses)
    return None


def _in_integers(original: str, value: Value, uses: Uses) -> _Match | None:
    """Every operator that takes quantized integers takes their scale and zero point next."""
    waiting = [value]
    for moved in waiting:
        for reader in filter(None, uses.readers[moved]):
            start = reader.inputs.index(moved) + 1
            parameters = [p.constant for p in reader.inputs[start : start + 2] if p and p.load]
            if parameters and parameters[0].dtype.kind == "f" and parameters[0].size == 1:
                return _Match(original, value.name, parameters)
            if reader.op in ("MaxPool", "Reshape", "Transpose", "Flatten"):
                waiting.append(reader.outputs[0])
    return None


def _as_float(array: Array, parameters: Sequence[Array]) -> Array:
    if parameters and is_integer(array.dtype):
        (array,) = evaluate("DequantizeLinear", [array, *parameters], {})
    return array.astype(np.float32, copy=False)


class _Probe:
    """The float model, in which some values can be replaced or added to without compiling again."""

    def __init__(
        self, model: Model, inputs: list[Any], like: Mapping[str, Array], threads: int | None
    ) -> None:
        self._inputs, self._outputs = inputs, [port.name for port in model.outputs]
        self._zeros = {name: np.zeros(array.shape, np.float32) for name, array in like.items()}
        replacing, given = Value(), {name: Value() for name in like}
        new: dict[Value, Value] = {}
        computed: dict[str, Value] = {}
        for node in model.graph.nodes():
            operands = [value and new.get(value, value) for value in node.inputs]
            outputs = [Value(value.name) for value in node.outputs]
            Node(node.op, operands, outputs, node.attributes, node.name)
            for old, value in zip(node.outputs, outputs, strict=True):
                new[old] = value
                if old.name in given:
                    computed[old.name] = value
                    (total,) = Node("Add", [value, given[old.name]], [Value()]).outputs
                    choice = Node("Where", [replacing, given[old.name], total], [Value()])
                    (new[old],) = choice.outputs
        graph = Graph(
            [*model.graph.inputs, replacing, *given.values()],
            [*(new.get(v, v) for v in model.graph.outputs), *map(computed.__getitem__, like)],
        )
        arrays = [*inputs, np.array(False), *self._zeros.values()]
        types = [
            TensorType(x.dtype, x.shape) if isinstance(x, np.ndarray) else None for x in arrays
        ]
        self._program = Program(graph, types, threads)

    def run(self, given: Mapping[str, Array], *, replace: bool) -> tuple[Feeds, Feeds]:
        """Return the outputs, and each value as it was computed before it was changed."""
        arrays = (given.get(name, zeros) for name, zeros in self._zeros.items())
        results = self._program.run([*self._inputs, np.array(replace), *arrays])
        outputs = dict(zip(self._outputs, results, strict=False))
        return outputs, dict(zip(self._zeros, results[len(self._outputs) :], strict=True))
