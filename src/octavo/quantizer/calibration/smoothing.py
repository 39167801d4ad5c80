"""SmoothQuant-style equalization, from the measured distribution of each channel.

Dividing a channel of a layer's input by a factor, and multiplying its weights by the same, leaves
the result as it was. It gives the channel a scale of its own, and the weights pay for that. Those
of a depthwise convolution pay nothing, since each filter has one input channel and its own scale.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from octavo.dtypes.elements import Array
from octavo.quantizer.calibration.histograms import Grid, Histogram
from octavo.quantizer.calibration.observers import Halves
from octavo.quantizer.layers import Layer

# The share of a channel's excess that is taken out, and the quantile of the channels' reaches
# beyond which it is an excess.
_STRENGTHS = ((0.25, 0.5), (0.5, 0.5), (0.75, 0.5), (1.0, 0.5))
_FILTER_STRENGTHS = (*_STRENGTHS, (0.5, 0.1), (0.75, 0.1), (0.9, 0.1))
# Channels that are smaller than this beside the largest are as good as dead, and may wake up.
_LARGEST_FACTOR = 4096


class Smoothing(NamedTuple):
    """What to divide each channel by, and the share of the squared error that this leaves."""

    factors: Array
    share: float


def smoothing_for(halves: Halves, readers: Sequence[Layer]) -> Smoothing | None:
    """Return the best factors for the input of these layers, or None if none help.

    Shrinking a channel's outliers makes its weights larger, and leaves less room for values that
    calibration has not seen. So each strength is fitted on one half of the samples, and judged by
    the error that it gives the products on the other.
    """
    whole = halves[0].merged(halves[1])
    trials = [halves, halves[::-1]] if all(half.rows for half in halves) else [(whole, whole)]
    energies, squares = channel_energies(readers), whole.mean_squares()
    peaks = [np.abs(by_group(layer, layer.array())).max(axis=3) for layer in readers]

    def error(strength: tuple[float, float]) -> float:
        factors, total = _factors(whole, *strength), 0.0
        for layer, peak in zip(readers, peaks, strict=True):
            steps = (peak * factors.reshape(layer.groups, 1, -1)).max(axis=2) / 127
            inputs = (squares / factors**2).reshape(layer.groups, -1).sum(axis=1)
            taps = layer.size // peak.size
            total += np.square(steps, dtype=np.float64).sum(axis=1) @ inputs * taps / 12
        for seen, unseen in trials:
            factors = _factors(seen, *strength)
            grid = Grid.covering(*seen.ends(factors))
            total += unseen.pooled(factors, energies * factors**2).error(grid) / len(trials)
        return float(total)

    strengths = _FILTER_STRENGTHS if readers[0].kind == "conv" else _STRENGTHS
    errors = {strength: error(strength) for strength in strengths}
    best, plain = min(errors, key=errors.__getitem__), error((0, 0.5))
    return Smoothing(_factors(whole, *best), errors[best] / plain) if errors[best] < plain else None


def by_group(layer: Layer, weights: Array) -> Array:
    """Return weights like the layer's as `[group, output channel, input channel, tap]`."""
    return weights.reshape(layer.groups, len(weights) // layer.groups, weights.shape[1], -1)


def channel_energies(readers: Sequence[Layer]) -> Array:
    """Return how much of an error in each input channel reaches the layers' results."""
    grouped = (by_group(layer, layer.array()) for layer in readers)
    return np.sum([np.einsum("gnkt,gnkt->gk", w, w, dtype=np.float64).ravel() for w in grouped], 0)


def _factors(histogram: Histogram, strength: float, quantile: float) -> Array:
    reaches = np.maximum(histogram.high, -histogram.low)
    ordinary = np.quantile(reaches[reaches > 0], quantile) if reaches.any() else 1
    ordinary = max(ordinary, reaches.max() / _LARGEST_FACTOR)
    return (np.maximum(reaches / ordinary, 1) ** strength).astype(np.float32)
