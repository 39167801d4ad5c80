"""Choose the next token from its logits.

A vocabulary has up to a quarter of a million tokens and a step may take two milliseconds, so
nothing here sorts or accumulates the whole of it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidTypeError, InvalidValueError

_BLOCK = 512


def check_number(
    name: str, value: object, low: float, high: float = math.inf, *, kind: type = Real
) -> None:
    """Require a finite number from `low` to `high`."""
    noun = "an integer" if kind is Integral else "a number"
    if not isinstance(value, kind) or isinstance(value, bool):
        raise InvalidTypeError(f"{name} must be {noun}, not {type(value).__name__}")
    if not low <= value <= high or value == math.inf:  # type: ignore[operator]
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InvalidValueError(f"{name} is {value}, but must be {noun} {limits}")


@dataclass(frozen=True)
class Sampling:
    """These apply in the order of `transformers`: the penalty, temperature, top-k, top-p."""

    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0)
        check_number("top_k", self.top_k, 0, kind=Integral)
        check_number("top_p", self.top_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)


class Sampler:
    """Chooses the tokens of one sequence."""

    def __init__(self, sampling: Sampling, prompt: Iterable[int], rng: np.random.Generator) -> None:
        self._sampling, self._rng = sampling, rng
        self._seen = np.unique(list(prompt) if sampling.repetition_penalty != 1 else [])

    def choose(self, logits: Array) -> int:
        """The logits are float32, and are overwritten."""
        if (penalty := self._sampling.repetition_penalty) == 1:
            return self._draw(logits)
        repeated = logits[self._seen]
        logits[self._seen] = np.where(repeated > 0, repeated / penalty, repeated * penalty)
        if (token := self._draw(logits)) not in self._seen:
            self._seen = np.append(self._seen, token)
        return token

    def _draw(self, logits: Array) -> int:
        temperature, top_k, top_p, _ = vars(self._sampling).values()
        best = int(logits.argmax())
        if not math.isfinite(peak := logits[best]):
            raise InvalidValueError(f"the model gave logits of {peak}, so no token can be chosen")
        if temperature < 1e-6 or top_k == 1:
            return best
        tokens = _top_k(logits, top_k) if 0 < top_k < len(logits) else None
        weights = logits if tokens is None else logits[tokens]
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            weights -= peak
            weights *= np.float32(1 / min(temperature, 1e30))
            np.exp(weights, out=weights)
        if top_p < 1:
            nucleus = _top_p(weights, top_p)
            tokens, weights = nucleus if tokens is None else tokens[nucleus], weights[nucleus]
        position = _position_at(weights, self._rng.random())
        return position if tokens is None else int(tokens[position])


def _top_k(logits: Array, count: int) -> Array:
    """Return the tokens whose logits are at least the `count`-th highest."""
    candidates = None
    if count <= _BLOCK <= len(logits):
        # Each column has a logit as high as its maximum, so the k-th of those is a lower bound.
        peaks = logits[: len(logits) // _BLOCK * _BLOCK].reshape(-1, _BLOCK).max(axis=0)
        candidates = np.flatnonzero(logits >= np.partition(peaks, -count)[-count])
        logits = logits[candidates]
    kept = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return kept if candidates is None else candidates[kept]


def _top_p(weights: Array, share: float) -> Array:
    """Return the positions of the fewest weights that make up this share, and any that tie."""
    total = float(weights.sum())
    # All the weights below this bound together are less than what may be left out.
    candidates = np.flatnonzero(weights >= min(1, (1 - share) * total / len(weights)))
    chosen = weights[candidates]
    falling = np.sort(chosen)[::-1]
    last = int(np.searchsorted(falling.cumsum(dtype=np.float64), share * total))
    return candidates[chosen >= falling[min(last, len(falling) - 1)]]


def _position_at(weights: Array, fraction: float) -> int:
    """Return where the running sum passes a fraction of the whole: first the block, then in it."""
    if len(weights) <= _BLOCK:
        return _search(weights, fraction)[0]
    sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
    block, rest = _search(sums, fraction)
    return block * _BLOCK + _search(weights[block * _BLOCK : (block + 1) * _BLOCK], rest)[0]


def _search(weights: Array, fraction: float) -> tuple[int, float]:
    """Return the position, whose weight is not zero, and how far into that weight the mark is."""
    ends = weights.cumsum(dtype=np.float64)
    mark = min(fraction, 1 - 2**-50) * ends[-1]
    position = int(ends.searchsorted(mark, side="right"))
    return position, max(0.0, 1 - (ends[position] - mark) / float(weights[position]))
