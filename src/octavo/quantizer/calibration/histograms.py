"""How each channel of a value is distributed, in memory that does not grow with what is seen."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from octavo.dtypes.elements import Array

# A bin is a float's exponent and first three bits, so there are eight in each octave.
_SHIFT = 20
# Each sign has this many, down from the largest magnitude so far. The last holds all that is less.
_BINS = 128
_CHUNK_ELEMENTS = 1 << 17
_ROWS_TOGETHER = 64
# Of a larger value, only this many elements or rows are counted, picked at random.
_COUNTED_ELEMENTS, _MIN_ROWS = 1 << 18, 512
# The bins near zero are narrower than a quarter of a step, so their rounding is known. Beyond this
# many steps, a bin's rounding errors are taken to be uniform.
_RESOLVED_STEPS = 4
_MIN_WIDTH = 1e-30


class Histogram:
    """`counts` is `[channel, sign, bin]`. The sums and the extremes are exact."""

    def __init__(self, channels: int) -> None:
        self.counts = np.zeros((channels, 2, _BINS), np.float32)
        self.sums = np.zeros(channels)
        self.low, self.high = np.zeros(channels, np.float32), np.zeros(channels, np.float32)
        self.rows = 0
        self._top = 0

    def add(self, rows: Array) -> None:
        """Count finite float32 `[row, channel]`."""
        if not rows.size:
            return
        # NumPy is slow to reduce many short rows, so they are taken several at a time.
        together = math.gcd(len(rows), _ROWS_TOGETHER) if rows.flags.c_contiguous else 1
        wide, shape = rows.reshape(len(rows) // together, -1), (together, -1)
        self.low = np.minimum(self.low, wide.min(axis=0).reshape(shape).min(axis=0))
        self.high = np.maximum(self.high, wide.max(axis=0).reshape(shape).max(axis=0))
        self.sums += wide.sum(axis=0, dtype=np.float64).reshape(shape).sum(axis=0)
        self.rows += len(rows)
        self._reach(int(np.maximum(self.high, -self.low).max().view(np.int32)) >> _SHIFT & 0x7FF)
        weight = 1.0
        if len(rows) > (max_rows := max(_MIN_ROWS, _COUNTED_ELEMENTS // rows.shape[1])):
            picked = np.random.default_rng(self.rows).integers(len(rows), size=max_rows)
            rows, weight = rows[np.sort(picked)], len(rows) / max_rows
        # Each code is a sign and a magnitude's bin, and this is where it is counted.
        codes = np.arange(4096)
        places = (codes >> 11) * _BINS + np.clip(self._top - (codes & 0x7FF), 0, _BINS - 1)
        width = max(1, min(256, _CHUNK_ELEMENTS // len(rows)))
        for first in range(0, rows.shape[1], width):
            counts = self.counts[first : first + width].reshape(-1)
            found = places.take(rows[:, first : first + width].view(np.uint32) >> _SHIFT)
            found += np.arange(found.shape[1]) * 2 * _BINS
            counts += weight * np.bincount(found.ravel(), minlength=len(counts))

    def merged(self, other: Histogram) -> Histogram:
        result = Histogram(len(self.sums))
        for part in (self, other):
            part._reach(max(self._top, other._top))
        result.counts, result._top = self.counts + other.counts, self._top
        result.sums, result.rows = self.sums + other.sums, self.rows + other.rows
        result.low, result.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return result

    def centres(self) -> Array:
        """Return the value that stands for each bin."""
        codes = np.maximum(self._top - np.arange(_BINS, dtype=np.int32), 0)
        magnitudes = (codes << _SHIFT | 1 << _SHIFT - 1).view(np.float32)
        magnitudes[-1] = 0
        signed = np.stack([magnitudes, -magnitudes])
        return np.clip(signed, self.low[:, None, None], self.high[:, None, None])

    def width(self) -> float:
        """Return the width of the range of all channels, which is 0 if it has no scale."""
        width = float(self.high.max()) - float(self.low.min())
        return width if width >= _MIN_WIDTH else 0.0

    def means(self) -> Array:
        return self.sums / max(1, self.rows)

    def mean_squares(self) -> Array:
        squares = np.square(self.centres(), dtype=np.float64)
        return (self.counts * squares).sum(axis=(1, 2)) / max(1, self.rows)

    def pooled(self, factors: Array | float = 1, importance: Array | float = 1) -> Distribution:
        """Return the distribution of all channels together, each divided by its factor."""
        channel, sign, place = np.nonzero(self.counts)
        divisors = np.broadcast_to(np.float32(factors), self.sums.shape)
        values = self.centres()[channel, sign, place] / divisors[channel]
        weights = np.broadcast_to(importance, self.sums.shape)[channel] / max(1, self.rows)
        # Values that agree in their first five bits are as good as equal.
        codes = values.view(np.uint32) >> _SHIFT - 2
        weights = weights * self.counts[channel, sign, place]
        totals, moments = np.bincount(codes, weights), np.bincount(codes, weights * values)
        used = totals > 0
        return Distribution(moments[used] / totals[used], totals[used], *self.ends(divisors))

    def ends(self, factors: Array) -> tuple[float, float]:
        """Return the extremes of all channels, each divided by its factor."""
        return float((self.low / factors).min()), float((self.high / factors).max())

    def drifts(self, grid: Grid, factors: Array | float = 1) -> Array:
        """Return how far quantizing moves the mean of each channel, once divided by its factor."""
        values = self.centres() / np.reshape(np.float32(factors), (-1, 1, 1))
        return (self.counts * grid.errors(values)[0]).sum(axis=(1, 2)) / max(1, self.rows)

    def _reach(self, top: int) -> None:
        if (rise := min(top - self._top, _BINS - 1)) > 0:
            self.counts[..., -1] = self.counts[..., -rise - 1 :].sum(axis=-1)
            self.counts[..., rise:-1] = self.counts[..., : -rise - 1]
            self.counts[..., :rise], self._top = 0, top


@dataclass(frozen=True)
class Grid:
    """The 256 values that a uint8 stands for."""

    scale: float
    zero_point: int

    @classmethod
    def covering(cls, low: float, high: float) -> Grid:
        """`low` is at most zero, and `high` at least."""
        if high - low < _MIN_WIDTH:
            return cls(1.0, 0)
        scale = (high - low) / 255
        return cls(float(np.float32(scale)), round(-low / scale))

    def errors(self, values: Array) -> tuple[Array, Array]:
        """Return the mean and the mean square of the error, for the bins around these values."""
        steps = values / self.scale
        inside = np.clip(steps, -self.zero_point, 255 - self.zero_point)
        resolved = np.abs(inside) < _RESOLVED_STEPS
        means = np.where(resolved, np.rint(inside), inside) - steps
        return means * self.scale, (means * means + ~resolved / 12) * self.scale**2


@dataclass(frozen=True)
class Distribution:
    """Values, how much each counts, and the true extremes."""

    values: Array
    weights: Array
    low: float
    high: float

    def __add__(self, other: Distribution) -> Distribution:
        values = np.concatenate([self.values, other.values])
        weights = np.concatenate([self.weights, other.weights])
        return Distribution(values, weights, min(self.low, other.low), max(self.high, other.high))

    def error(self, grid: Grid) -> float:
        return float(self.weights @ grid.errors(self.values)[1])

    def best_grid(self, clip: bool) -> Grid:
        """Cover every value, or with `clip` give up the extremes where that lowers the error."""
        low, high = self.low, self.high
        shares = 0.92 ** np.arange(32)
        for _ in range(2 * clip):
            high = min(self.high * shares, key=lambda end: self.error(Grid.covering(low, end)))
            low = min(self.low * shares, key=lambda end: self.error(Grid.covering(end, high)))
        return Grid.covering(float(low), float(high))
