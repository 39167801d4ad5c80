"""Weights in int8, with a scale for each output channel."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from octavo.dtypes.elements import Array

# Without VNNI, x86 adds the products of two neighbouring weights in 16 bits, which hold 255 * 128.
# This leaves a step for their rounding.
_PAIR_REACH = 127
_CHUNK_ELEMENTS = 1 << 17


@dataclass(frozen=True)
class Channels:
    """`codes` has the output channels first."""

    codes: Array
    scales: Array

    @cached_property
    def columns(self) -> Array:
        """The codes of a matrix, as MatMul takes them."""
        return self.codes.T

    @cached_property
    def zero_points(self) -> Array:
        return np.zeros(len(self.codes), np.int8)

    @cached_property
    def sums(self) -> Array:
        return self.codes.sum(axis=1, dtype=np.int32)

    def restored(self) -> Array:
        return self.codes * self.scales.reshape(-1, *[1] * (self.codes.ndim - 1))


def quantize_channels(
    weights: Array,
    reach: int = 127,
    min_scales: Array | float = 0,
    wanted_scales: Array | float = 0,
) -> Channels:
    """Give each channel the scale that puts its largest weight `reach` steps from zero, or a
    `wanted` larger one as far as that leaves seven bits."""
    rows = weights.reshape(len(weights), -1)
    peaks = _peaks(rows)
    min_scales = np.maximum(min_scales, np.minimum(wanted_scales, peaks / 63))
    scales = np.maximum(peaks / reach, min_scales).astype(np.float32)
    scales = np.maximum(scales, np.finfo(np.float32).tiny)
    # Both arrays are walked in the order that they have in memory.
    codes = np.empty_like(rows, np.int8)
    divisors = np.broadcast_to(scales[:, None], rows.shape)
    arrays = [x if rows.flags.c_contiguous else x.T for x in (rows, divisors, codes)]
    step = max(1, _CHUNK_ELEMENTS // arrays[0].shape[1])
    for first in range(0, len(arrays[0]), step):
        x, divisor, result = (array[first : first + step] for array in arrays)
        result[...] = np.rint(x / divisor)
    return Channels(codes.reshape(weights.shape), scales)


def cancel_across_taps(filters: Array, nearest: Channels) -> Channels:
    """Round a few taps the other way, so that the errors over each input channel sum to less than
    half a step (SQuant, by Guo and others). Neighbouring pixels are alike, so the errors cancel."""
    codes = nearest.codes.reshape(*filters.shape[:2], -1)
    errors = filters.reshape(codes.shape) / nearest.scales[:, None, None] - codes
    owed = np.rint(errors.sum(axis=2, keepdims=True)).astype(np.int32)
    ranks = np.argsort(-np.sign(owed) * errors, kind="stable").argsort()
    moved = codes + np.sign(owed) * (ranks < np.abs(owed))
    return Channels(moved.astype(np.int8).reshape(filters.shape), nearest.scales)


def pair_scales(weights: Array) -> Array:
    """Return the least scales at which no input can saturate a product with these weights.

    Runtimes pair a filter's weights in the order of taps and then input channels. Smaller scales,
    with the worst pairs clipped, would lower the error by only a hundredth of itself.
    """
    rows = np.moveaxis(weights, 1, -1).reshape(len(weights), -1)
    return _peaks(rows[:, :-1:2] + rows[:, 1::2]) / _PAIR_REACH


def norm_scales(matrix: Array, max_norm: float) -> Array:
    """Return the least scales at which the weights that share a 16-bit sum have `max_norm` as their
    norm: in each 32, the first pairs of all the quads, or the second pairs."""
    depth_first = np.square(matrix.T, dtype=np.float32)
    if rest := -len(depth_first) % 32:
        depth_first = np.pad(depth_first, [(0, rest), (0, 0)])
    squares = depth_first.reshape(-1, 8, 2, 2, len(matrix)).sum(axis=1).sum(axis=2)
    return np.sqrt(squares.max(axis=(0, 1), initial=0)) / max_norm


def _peaks(rows: Array) -> Array:
    return np.maximum(rows.max(axis=1, initial=0), -rows.min(axis=1, initial=0))
