"""The settings of sampling, and the choice of each token of a sequence."""

from __future__ import annotations

import ctypes
import math
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidTypeError, InvalidValueError
from octavo.kernels.ranking.token_choice import Choice, scratch_bytes, token_chooser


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
    """Chooses the tokens of one sequence. `random` gives numbers from 0 to 1, one for each."""

    def __init__(
        self, sampling: Sampling, prompt: Iterable[int], random: Callable[[], float]
    ) -> None:
        is_greedy = sampling.temperature < 1e-6 or sampling.top_k == 1
        self._choice = Choice(
            top_k=min(sampling.top_k, 2**31),
            penalty=sampling.repetition_penalty,
            scale=0 if is_greedy else 1 / min(sampling.temperature, 1e30),
            top_p=sampling.top_p,
        )
        self._choose, self._random = partial(token_chooser(), ctypes.byref(self._choice)), random
        self._logits = self._scratch = np.empty(0, np.uint8)
        self._penalizes = sampling.repetition_penalty != 1
        self._seen: set[int] = set()
        self._seen_list = array("q")
        if self._penalizes:
            for token in prompt:
                self._see(token)

    def choose(self, logits: Array) -> int:
        """The logits are overwritten. It is quickest to give the same array every time."""
        if logits is not self._logits:
            self._point_to(logits)
        self._choice.fraction = self._random()
        if (token := self._choose()) < 0:
            peak = self._logits.max(initial=-math.inf)
            raise InvalidValueError(f"the model gave logits of {peak}, so no token can be chosen")
        if self._penalizes:
            self._see(token)
        return token

    def _point_to(self, logits: Array) -> None:
        choice, self._logits = self._choice, np.require(logits, np.float32, ["C", "W"])
        if logits.size != choice.count:
            self._scratch = np.empty(scratch_bytes(logits.size), np.uint8)
            choice.scratch, choice.count = self._scratch.ctypes.data, logits.size
        choice.logits = self._logits.ctypes.data

    def _see(self, token: int) -> None:
        if token not in self._seen:
            self._seen.add(token)
            self._seen_list.append(token)
            self._choice.seen, self._choice.seen_count = self._seen_list.buffer_info()
