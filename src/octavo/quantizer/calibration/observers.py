"""Watch activations as the float model runs on samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidValueError
from octavo.graph.nodes import Value
from octavo.quantizer.calibration.histograms import Histogram
from octavo.quantizer.context import Context
from octavo.quantizer.layers import Layer
from octavo.quantizer.progress import tracked
from octavo.quantizer.running import Feeds, Runner, Tap

# Alternate samples go to each, so that a choice made on one can be judged on the other.
Halves = tuple[Histogram, Histogram]


class Probe(NamedTuple):
    """A value to watch. With a `rank` its channels are on axis 1, and otherwise on the last."""

    value: Value
    rank: int = 0
    by_channel: bool = True

    @classmethod
    def of(cls, layer: Layer) -> Probe:
        return cls(layer.input, len(layer.shape) if layer.kind == "conv" else 0)


def observe(
    context: Context,
    probes: Iterable[Probe],
    samples: Sequence[Feeds],
    observer: Callable[[Probe, int, Array], None],
) -> None:
    """Lend the observer each value as `[row, channel]`, with the number of its sample.

    Rows with NaN or infinity are left out. They are padding or fills, which the model discards.
    """
    number = 0
    seen: dict[Probe, bool] = {}

    def listen(probe: Probe, array: Array) -> None:
        if not array.size:
            return
        rows = array.reshape(-1, array.shape[-1] if probe.by_channel else 1)
        if not np.isfinite([rows.min(), rows.max()]).all():
            rows = rows[np.isfinite(rows).all(axis=1)]
        seen[probe] = seen.get(probe, False) or bool(len(rows))
        if len(rows):
            observer(probe, number, rows)

    probes = list(probes)
    taps = [Tap(probe.value, partial(listen, probe), probe.rank) for probe in probes]
    runner = Runner(context.model, context.threads, taps)
    for feeds in tracked(samples, len(samples), "Calibrating", context.progress):
        runner(feeds)
        number += 1
    if broken := [probe for probe, finite in seen.items() if probe.by_channel and not finite]:
        raise InvalidValueError(
            f'the float model computes NaN or infinity in "{broken[0].value.name}" on every '
            "sample, so it cannot be calibrated; check that the samples are prepared as the model "
            "expects"
        )
    if not seen and (computed := [probe for probe in probes if not probe.value.is_constant]):
        raise InvalidValueError(
            f'"{computed[0].value.name}" is empty on every sample, so it cannot be calibrated; '
            "give samples that reach it"
        )


def gather_histograms(
    context: Context, probes: Iterable[Probe], samples: Sequence[Feeds]
) -> dict[Probe, Halves]:
    """Leave out the values that no sample reaches, as in a branch that none takes."""
    histograms: dict[Probe, Halves] = {}

    def count(probe: Probe, number: int, rows: Array) -> None:
        if probe not in histograms:
            histograms[probe] = Histogram(rows.shape[1]), Histogram(rows.shape[1])
        histograms[probe][number % 2].add(rows)

    observe(context, probes, samples, count)
    return histograms


def gather_moments(
    context: Context, values: Iterable[Value], samples: Sequence[Feeds]
) -> dict[Value, Array]:
    """Return `x.T @ x` for the rows of each value that some sample reaches."""
    moments: dict[Value, Array] = {}

    def add(probe: Probe, number: int, rows: Array) -> None:
        if probe.value in moments:
            moments[probe.value] += rows.T @ rows
        else:
            moments[probe.value] = rows.T @ rows

    observe(context, map(Probe, values), samples, add)
    return moments
