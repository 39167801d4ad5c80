"""Weights in four bits, with a scale and a zero point for each block of a channel's inputs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from octavo.dtypes.bit_fields import pack_bits
from octavo.dtypes.elements import Array, element

BLOCK = 32
_TOP = 15
# A block's range is tried at this many steps. More than 15 give up its extremes.
_SPANS = (14.5, 15, 15.4, 15.8, 16.2, 16.7, 17.3, 18)
_CHUNK_CHANNELS = 2048
# Samples show correlations that other inputs will not have. So each input gets this share of its
# own energy, and of a typical input's, as if it were noise.
_DAMPING = 0.25


@dataclass(frozen=True)
class Blocks:
    """`codes` is `[channel, input]`. `scales`, of bfloat16, and `zero_points` are
    `[channel, block]`."""

    codes: Array
    scales: Array
    zero_points: Array

    @cached_property
    def in_bytes(self) -> Blocks:
        """The codes as `[channel, block, 16]` and the zero points, each with two to a byte."""
        codes = _paired(self.codes, BLOCK).reshape(*self.scales.shape, BLOCK // 2)
        return Blocks(codes, self.scales, _paired(self.zero_points, 2))

    @cached_property
    def transposed(self) -> Blocks:
        return Blocks(self.codes.T, self.scales.T, self.zero_points.T)


def quantize_blocks(weights: Array, moments: Array | None = None) -> Blocks:
    """Quantize `[channel, input]`, given if possible the second moments `x.T @ x` of the inputs.

    With moments, inputs are rounded one at a time, and those still to come make up for the error so
    far (GPTQ, by Frantar and others). The inputs with most energy go first, block by block.
    """
    channels, depth = weights.shape
    blocks = -(-depth // BLOCK)
    order, factor = _plan(moments, blocks * BLOCK)
    codes = np.empty((channels, blocks * BLOCK), np.uint8)
    scales = np.empty((channels, blocks), np.float32)
    zero_points = np.empty((channels, blocks), np.uint8)
    for first in range(0, channels, _CHUNK_CHANNELS):
        part = slice(first, first + _CHUNK_CHANNELS)
        # Each input is a row, which is replaced by its error once it is rounded.
        rows = np.pad(weights[part].T, [(0, blocks * BLOCK - depth), (0, 0)])[order]
        rows = np.ascontiguousarray(rows)
        for start in range(0, len(rows), BLOCK):
            inputs, block = slice(start, start + BLOCK), order[start] // BLOCK
            if factor is None:
                scale, zero_point = _search(rows[inputs], np.ones(BLOCK, np.float32))
                steps = _steps(rows[inputs], scale, zero_point)
            else:
                scale, zero_point, steps = _compensate(rows, factor, start)
            rows[inputs] -= steps * scale
            codes[part, order[inputs]] = (steps + zero_point).T
            scales[part, block], zero_points[part, block] = scale, zero_point
    narrow, uint4 = scales.astype(element("bfloat16")), element("uint4")
    return Blocks(codes[:, :depth].view(uint4), narrow, zero_points.view(uint4))


def _paired(nibbles: Array, multiple: int) -> Array:
    padded = np.pad(nibbles.view(np.uint8), [(0, 0), (0, -nibbles.shape[1] % multiple)])
    return pack_bits(padded, 4)


def _plan(moments: Array | None, padded: int) -> tuple[Array, Array | None]:
    """Return the order of the inputs, and an upper triangle `r` whose `r @ r.T` is their moments.

    The error of the product is then `|r.T @ errors|`, whose row `k` needs only errors up to `k`.
    """
    if moments is None or not 0 < (energy := moments.diagonal().mean(dtype=np.float64)) < np.inf:
        return np.arange(padded), None
    damped = np.pad(moments / energy, (0, padded - len(moments))).astype(np.float64)
    own = damped.diagonal()
    damped[np.diag_indices(padded)] += _DAMPING * (own + np.median(own[own > 0]))
    energies = damped.diagonal().reshape(-1, BLOCK)
    within = np.argsort(-energies, axis=1, kind="stable") + np.arange(0, padded, BLOCK)[:, None]
    order = within[np.argsort(-energies.max(axis=1), kind="stable")].ravel()
    lower = np.linalg.cholesky(damped[np.ix_(order[::-1], order[::-1])])
    return order, np.ascontiguousarray(lower[::-1, ::-1], np.float32)


def _compensate(rows: Array, factor: Array, start: int) -> tuple[Array, Array, Array]:
    """Round one block of rows, where those before it hold their errors."""
    inputs = slice(start, start + BLOCK)
    own = factor[inputs, inputs]
    owed = factor[:start, inputs].T @ rows[:start]
    targets = rows[inputs] + np.linalg.inv(own.T) @ owed
    scale, zero_point = _search(targets, own.diagonal() ** 2)
    shares = np.ascontiguousarray((own / own.diagonal()).T)
    steps = np.empty_like(targets)
    for k in range(BLOCK):
        steps[k] = _steps(targets[k] + shares[k, :k] @ targets[:k], scale, zero_point)
        targets[k] -= steps[k] * scale
    return scale, zero_point, steps


def _steps(x: Array, scale: Array | float, zero_point: Array) -> Array:
    """Return the nearest steps from the zero point, as floats."""
    steps = np.rint(x / scale)
    np.maximum(steps, -zero_point, out=steps)
    return np.minimum(steps, _TOP - zero_point, out=steps)


def _search(rows: Array, importance: Array) -> tuple[Array, Array]:
    """Choose each column's scale and zero point, for the least sum of weighted squared errors."""
    low, high = np.minimum(rows.min(axis=0), 0), np.maximum(rows.max(axis=0), 0)
    width = np.maximum(high - low, np.float32(1e-30))
    # In units of each column's range, no square overflows or vanishes.
    units, middle = rows / width, (high + low) / (2 * width)
    weighted = units * importance[:, None]
    best = np.full_like(width, -1)
    best_scale, best_point = np.empty_like(width), np.empty_like(width)
    for span in _SPANS:
        below = np.floor(_TOP / 2 - middle * span)
        for zero_point in (below.clip(0, _TOP), (below + 1).clip(0, _TOP)):
            steps = _steps(units, 1 / span, zero_point)
            # For given steps, the best scale is a least-squares fit, and this is what it explains.
            overlap = np.einsum("kn,kn->n", weighted, steps)
            scale = overlap / np.maximum(importance @ (steps * steps), 1e-30)
            better = scale * overlap > best
            for kept, new in (
                (best, scale * overlap),
                (best_scale, scale),
                (best_point, zero_point),
            ):
                np.copyto(kept, new, where=better)
    scale = np.maximum(best_scale * width, np.finfo(np.float32).tiny)
    return scale.astype(element("bfloat16")).astype(np.float32), best_point
