"""How far results are from the float model's. Every measure is an error, so 0 is best."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array, is_float
from octavo.formats.npz import flattened
from octavo.quantizer.masks import filled

# A measure is kept as a total and what that is divided by, which both add up over samples.
Sums = tuple[float, float]
_WRONG: Sums = (math.inf, 0)
_CHUNK_ELEMENTS = 1 << 17
# A class that the float model gives any chance counts as having at least this one.
_MIN_PROBABILITY = 1e-12


def ratio(total: float, count: float) -> float:
    return float(total / count) if count else math.inf if total else 0.0


class Errors:
    """Relative RMS errors, `|actual - expected| / |expected|`, by output and over all samples."""

    def __init__(self) -> None:
        self._squares: dict[str, Array] = defaultdict(lambda: np.zeros(2))
        self._floats: set[str] = set()

    def add(self, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> Errors:
        for name, wanted in expected.items():
            got = dict(flattened({name: actual[name]}))
            for part, array in flattened({name: wanted}):
                if is_numeric(array):
                    self._squares[name] += squares(got.get(part), array)
                    if is_float(array.dtype):
                        self._floats.add(name)
        return self

    def worst(self) -> float:
        """Integer outputs, such as labels, count only in a model that has no others."""
        counted = self._floats or self._squares
        return max((math.sqrt(ratio(*self._squares[name])) for name in counted), default=0.0)


def is_numeric(array: Array) -> bool:
    return array.dtype.kind in "biuc" or is_float(array.dtype)


def widened(array: Array) -> Array:
    dtype = np.result_type(np.float32, array.dtype if array.dtype.kind != "V" else np.float32)
    return array.astype(dtype, copy=False)


def squares(actual: Array | None, expected: Array) -> Sums:
    """Sum the squares of the differences and of the values. Fills and NaNs, which would drown the
    rest, are left out, but must still be fills and NaNs."""
    if actual is None or actual.shape != expected.shape:
        return _WRONG
    actual, expected = (widened(x).ravel() for x in (actual, expected))
    if expected.dtype.kind == "c":
        actual, expected = (np.stack([x.real, x.imag]).ravel() for x in (actual, expected))
    with np.errstate(all="ignore"):
        if (fills := filled(expected)) is not None:
            got, wanted = actual[fills], expected[fills]
            if not ((got == wanted) | (got / wanted > 0.5) | np.isnan(wanted)).all():
                return _WRONG
            actual, expected = actual[~fills], expected[~fills]
        sums = [np.einsum("i,i", x, x, dtype=np.float64) for x in (actual - expected, expected)]
    wrong, whole = np.nan_to_num(sums, nan=math.inf, posinf=math.inf)
    return wrong, whole


def changed(actual: Array, expected: Array) -> Sums:
    """Count the labels that differ."""
    return int(np.count_nonzero(actual != expected)), expected.size


def by_rows(measure: str, actual: Array, expected: Array, are_probabilities: bool) -> Sums:
    """Sum `cosine`, `kl` or `top1` over `[row, component]`. Rows with no finite value, or with
    NaN, are padding and are left out."""
    total, count = 0.0, 0
    step = max(1, _CHUNK_ELEMENTS // max(1, expected.shape[1]))
    for first in range(0, len(expected) if expected.size else 0, step):
        got, wanted = (widened(x[first : first + step]) for x in (actual, expected))
        real = np.isfinite(wanted.max(axis=1))
        got, wanted = got[real], wanted[real]
        with np.errstate(all="ignore"):
            if measure == "top1":
                errors = got.argmax(axis=1) != wanted.argmax(axis=1)
            elif measure == "cosine":
                errors = _cosine_distances(got, wanted)
            else:
                ours, theirs = (_log_chances(x, are_probabilities) for x in (got, wanted))
                errors = (np.exp(theirs) * (theirs - ours)).sum(axis=1).clip(0)
        total, count = total + errors.sum(dtype=np.float64), count + len(wanted)
    return (total if total == total else math.inf), count


def _cosine_distances(actual: Array, expected: Array) -> Array:
    """Half the squared distance between unit vectors is 1 - cosine, without its cancellation."""
    if (fills := filled(expected)) is not None:
        actual, expected = (np.where(fills, 0, x) for x in (actual, expected))
    wide = (x.astype(np.float64) for x in (actual, expected))
    ours, theirs = (x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-300) for x in wide)
    return np.square(ours - theirs).sum(axis=1) / 2


def _log_chances(rows: Array, are_probabilities: bool) -> Array:
    logits = np.log(rows.clip(0)) if are_probabilities else rows
    logits = np.maximum(logits - logits.max(axis=1, keepdims=True), math.log(_MIN_PROBABILITY))
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
