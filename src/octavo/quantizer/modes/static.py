"""Eight bits with ranges that are fixed by calibration, as QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from octavo.dtypes.elements import Array
from octavo.graph.nodes import Value
from octavo.graph.primitives import quantize
from octavo.quantizer.calibration.histograms import Grid
from octavo.quantizer.calibration.observers import Probe, gather_histograms
from octavo.quantizer.calibration.smoothing import by_group, channel_energies, smoothing_for
from octavo.quantizer.context import Context
from octavo.quantizer.editing import Editor
from octavo.quantizer.layers import Layer
from octavo.quantizer.links import Links
from octavo.quantizer.modes.channels import (
    Channels,
    cancel_across_taps,
    pair_scales,
    quantize_channels,
)
from octavo.quantizer.modes.dynamic import DynamicScheme, matrix_of
from octavo.quantizer.modes.placement import Placement
from octavo.quantizer.modes.scheme import LAST_BIT, Precision
from octavo.quantizer.progress import tracked
from octavo.quantizer.running import Feeds

CLIPPING, SMOOTHING = "clipping ranges", "smoothing outliers"
CHANNEL_SCALES = "scales for the input channels of convolutions"
# An input with scales of its own cannot be shared in eight bits with pooling and residual sums, so
# a convolution has them only if they leave at most this share of its squared error.
_CHANNEL_SCALES_LEAVE = 0.6
# A gated layer with fewer output channels would take longer to find its ranges than to multiply.
_NARROWEST_GATED = 64
# A bias is kept within this many steps, which leaves room in int32 for the products.
_LARGEST_BIAS = 2**30
# Even a channel of zeros has this scale, so that the product of two scales is a normal float.
_MIN_SCALE = 1e-30


@dataclass(frozen=True)
class _Input:
    """A layer's input as it is quantized: the dequantized value, and what it was divided by."""

    value: Value
    grid: Grid
    factors: Array | None = None


class StaticScheme:
    """Layers with no range to go by are treated as in `dynamic`: embeddings, and those whose input
    no sample reaches or makes anything but zero. A `cautious` scheme adds those whose range is
    poorly known."""

    def __init__(
        self, context: Context, layers: Sequence[Layer], samples: Sequence[Feeds], cautious: bool
    ) -> None:
        self._context, self._others = context, DynamicScheme(context, unfolding=cautious)
        layers = [layer for layer in layers if layer.kind in ("matmul", "conv", "projection")]
        readers: dict[Probe, list[Layer]] = {}
        for layer in layers:
            readers.setdefault(Probe.of(layer), []).append(layer)
        stored, inputs = Placement(context.links, layers).groups, {x.input for x in layers}
        probes = [*readers, *(Probe(x, by_channel=False) for x in stored if x not in inputs)]
        halves = gather_histograms(context, probes, samples) if probes else {}
        self._histograms = {probe: pair[0].merged(pair[1]) for probe, pair in halves.items()}
        self._by_value = {probe.value: histogram for probe, histogram in self._histograms.items()}
        self._widths = {x: found.width() for x, found in self._by_value.items()}
        readers = {probe: readers[probe] for probe in readers if self._widths.get(probe.value)}
        if cautious:
            rows = {x: self._histograms[probe].rows for probe in readers for x in readers[probe]}
            unsure = _poorly_known(context.links, rows, len(samples))
            readers = {x: group for x, group in readers.items() if not unsure.issuperset(group)}
        self._layers = {layer for group in readers.values() for layer in group}
        self._factors: dict[Probe, Array] = {}
        self._energies: dict[Probe, Array] = {}
        for probe in tracked(readers, len(readers), "Weighing outliers", context.progress):
            self._energies[probe] = channel_energies(readers[probe])
            # Each use of tied filters has its own codes anyway.
            if probe.rank or context.shared.isdisjoint(layer.tie for layer in readers[probe]):
                found = smoothing_for(halves[probe], readers[probe])
                shares_range = probe.rank or probe.value in stored
                if found and found.share <= (_CHANNEL_SCALES_LEAVE if shares_range else 1):
                    self._factors[probe] = found.factors
        self.refinements = {CLIPPING: True} | {_refinement_of(x): True for x in self._factors}
        # Only a model that is mostly matrix products would be faster for their coarser weights.
        in_products = sum(layer.size for layer in layers if layer.kind == "matmul")
        if 2 * in_products > sum(layer.size for layer in layers) and not context.reduce_range:
            self.refinements[LAST_BIT] = True
        self._grids: dict[object, Grid] = {}
        self._weights: dict[object, Channels] = {}
        self._corrected: dict[object, tuple[Channels, Array]] = {}

    def precision_of(self, layer: Layer) -> Precision:
        return "int8 static" if layer in self._layers else self._others.precision_of(layer)

    def apply(self, editor: Editor, layers: Sequence[Layer]) -> None:
        self._others.apply(editor, [layer for layer in layers if layer not in self._layers])
        layers = [layer for layer in layers if layer in self._layers]
        factors = {
            probe: self._factors[probe]
            for probe in map(Probe.of, layers)
            if probe in self._factors and self.refinements[_refinement_of(probe)]
        }
        apart = {probe.value for probe in factors}
        placement = Placement(self._context.links, layers, self._widths, apart)
        inputs: dict[Value | Probe, _Input] = {}

        def stored(x: Value) -> _Input:
            if x not in inputs:
                grid = self._shared_grid(x, placement)
                inputs[x] = _Input(_round_trip(editor, x, grid), grid)
            return inputs[x]

        def quantized(probe: Probe) -> _Input:
            if probe.value in placement.groups:
                return stored(probe.value)
            if probe not in inputs:
                x, divisors = probe.value, factors.get(probe)
                if divisors is not None:
                    x = editor.add("Mul", x, (1 / divisors).reshape(-1, *[1] * (probe.rank - 2)))
                grid = self._own_grid(probe, divisors)
                inputs[probe] = _Input(_round_trip(editor, x, grid), grid, divisors)
            return inputs[probe]

        for layer in tracked(layers, len(layers), "Quantizing weights", self._context.progress):
            self._rewrite(editor, layer, quantized(Probe.of(layer)))
        read = {x for node in placement.readers for x in node.operands} | {x.input for x in layers}
        for node in placement.readers:
            operands = [stored(x).value if x in placement.groups else x for x in node.inputs]
            (moved,), (result,) = editor.repeat(node, operands), node.outputs
            if result in placement.groups and result not in read:
                # Nothing else will ask for this in eight bits, and a runtime needs to see that.
                moved = _round_trip(editor, moved, self._shared_grid(result, placement))
            editor.replace(result, moved)

    def _shared_grid(self, value: Value, placement: Placement) -> Grid:
        ends = [x for x in placement.groups[value] if x not in placement.passing]
        if (key := (*ends, self.refinements[CLIPPING])) not in self._grids:
            distribution = reduce(operator.add, (self._by_value[x].pooled() for x in ends))
            self._grids[key] = self._reduced(distribution.best_grid(self.refinements[CLIPPING]))
        return self._grids[key]

    def _own_grid(self, probe: Probe, factors: Array | None) -> Grid:
        if (key := (probe, factors is None, self.refinements[CLIPPING])) not in self._grids:
            divisors = 1 if factors is None else factors
            importance = self._energies[probe] * np.square(divisors)
            distribution = self._histograms[probe].pooled(divisors, importance)
            self._grids[key] = self._reduced(distribution.best_grid(self.refinements[CLIPPING]))
        return self._grids[key]

    def _reduced(self, grid: Grid) -> Grid:
        return replace(grid, scale=2 * grid.scale) if self._context.reduce_range else grid

    def _rewrite(self, editor: Editor, layer: Layer, x: _Input) -> None:
        coarse = layer.kind == "matmul" and not self.refinements.get(LAST_BIT, True)
        if (key := (layer, x.grid, x.factors is None, coarse)) not in self._corrected:
            self._corrected[key] = self._correct(layer, x, coarse)
        weights, bias = self._corrected[key]
        parameters = weights.scales, weights.zero_points
        if layer.kind == "matmul":
            codes = matrix_of(editor, weights, layer.tie in self._context.tables)
            w = editor.add("DequantizeLinear", codes, *parameters, axis=1)
            y = editor.add("MatMul", x.value, w, name=layer.node.name)
            editor.replace(layer.output, editor.add("Add", y, bias.astype(np.float32)))
        elif layer.kind == "projection":
            w = editor.add("DequantizeLinear", weights.codes, *parameters, axis=0)
            w = editor.add("Reshape", w, layer.stacked_shape)
            editor.replace_inputs(layer.node, {0: x.value, 1: w})
        else:
            codes = np.moveaxis(weights.codes, 0, layer.axis)
            w = editor.add("DequantizeLinear", codes, *parameters, axis=layer.axis)
            scales = weights.scales * np.float32(x.grid.scale)
            steps = quantize(bias / scales, np.zeros((), np.int32), np.dtype(np.int32))
            b = editor.add("DequantizeLinear", steps, scales, axis=0)
            editor.replace_inputs(layer.node, dict(enumerate([x.value, w, b])))

    def _correct(self, layer: Layer, x: _Input, coarse: bool) -> tuple[Channels, Array]:
        """Return the weights, and a bias that gives each output channel its mean in float."""
        histogram, exact = self._histograms[Probe.of(layer)], layer.array()
        factors = 1 if x.factors is None else x.factors
        bias = np.zeros(len(exact)) if layer.bias is None else layer.bias
        owner = (layer, x.grid) if layer.kind == "conv" else (layer.tie, coarse)
        key = owner, x.factors is None
        if layer.tie in self._context.tables:
            self._weights[key] = self._others.weights_of(layer)
        elif key not in self._weights:
            reach, scaled = self._context.reach, _scaled(layer, exact, x.factors)
            self._weights[key] = (
                _quantize_matrix(scaled, reach, coarse)
                if layer.kind != "conv"
                else _quantize_filters(layer, scaled, reach, x.grid)
            )
        weights, means = self._weights[key], histogram.means()
        quantized_means = means / factors + histogram.drifts(x.grid, factors)
        shift = _response(layer, exact, means) - _response(
            layer, weights.restored(), quantized_means
        )
        return weights, bias + shift


def _poorly_known(links: Links, rows: Mapping[Layer, int], samples: int) -> set[Layer]:
    """Return the products that see one row for each sample, as after global pooling, and those
    whose input such a product gates. New inputs can exceed their ranges many times over."""
    able = [
        layer for layer in rows if layer.kind == "matmul" or (layer.unfolds and layer.taps == 1)
    ]
    single_row = {layer for layer in able if rows[layer] <= samples}
    gated = set()
    for layer in single_row:
        if gate := links.only_reader(layer.output, "Sigmoid", "HardSigmoid"):
            readers = filter(None, links.readers[gate.outputs[0]])
            gated |= {node.outputs[0] for node in readers if node.op == "Mul"}
    return single_row | {x for x in able if x.input in gated and x.shape[0] >= _NARROWEST_GATED}


def _refinement_of(probe: Probe) -> str:
    return CHANNEL_SCALES if probe.rank else SMOOTHING


def _scaled(layer: Layer, weights: Array, factors: Array | None) -> Array:
    if factors is None:
        return weights
    if layer.kind != "conv":
        return weights * factors
    scaled = by_group(layer, weights) * factors.reshape(layer.groups, 1, -1, 1)
    return scaled.reshape(weights.shape)


def _quantize_matrix(weights: Array, reach: int, coarse: bool) -> Channels:
    min_scales = np.maximum(pair_scales(weights), _MIN_SCALE)
    return quantize_channels(
        weights, *((reach // 2, 2 * min_scales) if coarse else (reach, min_scales))
    )


def _quantize_filters(layer: Layer, filters: Array, reach: int, grid: Grid) -> Channels:
    bias_steps = 0 if layer.bias is None else np.abs(layer.bias) / _LARGEST_BIAS
    min_scales = np.maximum(bias_steps, _MIN_SCALE) / grid.scale
    # Runtimes widen the products of a depthwise convolution one by one.
    if not layer.is_depthwise:
        min_scales = np.maximum(min_scales, pair_scales(filters))
    nearest = quantize_channels(filters, reach, min_scales)
    return cancel_across_taps(filters, nearest) if layer.phases == 1 else nearest


def _round_trip(editor: Editor, x: Value, grid: Grid) -> Value:
    parameters = np.float32(grid.scale), np.uint8(grid.zero_point)
    return editor.add("DequantizeLinear", editor.add("QuantizeLinear", x, *parameters), *parameters)


def _response(layer: Layer, weights: Array, means: Array) -> Array:
    """Return what a layer gives on average for an input that is its mean everywhere."""
    taps = weights.sum(axis=tuple(range(2, weights.ndim))) if weights.ndim > 2 else weights
    grouped = taps.reshape(layer.groups, -1, taps.shape[1])
    return (grouped @ means.astype(np.float32).reshape(layer.groups, -1, 1)).ravel() / layer.phases
