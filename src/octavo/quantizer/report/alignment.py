"""Bring two results to one shape, in which their elements can be compared."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from octavo.dtypes.elements import Array

_FRAME, _HOP = 512, 128
_BAND_STARTS = np.unique(np.geomspace(8, _FRAME // 2, 40).astype(int) - 8)
# A row's counterpart is sought among this many on either side of where it would be.
_REACH = 64


def spectrogram(sound: Array) -> Array:
    """Return `[frame, band]` loudnesses, in bands that widen with frequency as the ear's do. A
    shift of phase, which nobody hears, changes every sample of a sound but not these. Loudness goes
    with the root of the amplitude, so noise in the quiet parts counts too."""
    padded = np.pad(sound, [*[(0, 0)] * (sound.ndim - 1), (0, _FRAME)])
    frames = sliding_window_view(padded, _FRAME, axis=-1)[..., ::_HOP, :]
    powers = np.square(np.abs(np.fft.rfft(frames * np.hanning(_FRAME).astype(np.float32))))
    loudnesses = np.add.reduceat(powers, _BAND_STARTS, axis=-1) ** 0.25
    return np.moveaxis(loudnesses, -2, 0).reshape(frames.shape[-2], -1).astype(np.float32)


def aligned(actual: Array, expected: Array) -> tuple[Array, Array]:
    """If the lengths differ along one axis, as with detections or speech, pair each row of either
    with the nearest of the other. Rows that have none are paired with zeros."""
    if actual.ndim != expected.ndim:
        return actual, expected
    axes = [axis for axis, size in enumerate(actual.shape) if size != expected.shape[axis]]
    if len(axes) != 1:
        return actual, expected
    ours, theirs = (np.moveaxis(x, axes[0], 0) for x in (actual, expected))
    pairs = (ours, _nearest(theirs, ours)), (_nearest(ours, theirs), theirs)
    actual, expected = (
        np.moveaxis(np.concatenate(x), 0, axes[0]) for x in zip(*pairs, strict=True)
    )
    return actual, expected


def _nearest(candidates: Array, rows: Array) -> Array:
    found = np.zeros_like(rows)
    for number, row in enumerate(rows if len(candidates) else ()):
        centre = number * len(candidates) // len(rows)
        near = candidates[max(0, centre - _REACH) : centre + _REACH]
        with np.errstate(all="ignore"):
            differences = near != row if rows.dtype.kind != "f" else np.square(near - row)
        found[number] = near[np.nan_to_num(differences).reshape(len(near), -1).sum(axis=1).argmin()]
    return found
