"""Prompt lookup: guess a sequence's next tokens from what followed its latest ones before.

A step reads all the weights however few tokens it has, so checking a draft costs much less than
generating it. Drafts change only the time that a text takes, which is why a clock may size them.
"""

from __future__ import annotations

import sys
from collections import deque
from statistics import median_low

from octavo.kernels.attention.operands import MIN_PREFILL_QUERIES

# A step of more tokens would use the kernel for prompts, which rounds differently.
MAX_STEP_TOKENS = MIN_PREFILL_QUERIES - 1
# How often the next token repeats too, by the number of tokens that match. An answer starts from
# these rates, as if from a few trials of each, and goes on to average its own latest trials.
_RATES = (0.0, 0.2, 0.4, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85)
_FIRST_TRIALS, _MAX_TRIALS = 8, 64
_LONGEST_MATCH = len(_RATES) - 1
# Rates and costs are rough, so a draft has to promise more than to break even.
_LEAST_GAIN = 1.1
_COST_MEMORY = 4
# Costs fade with each step that does not measure them, or those that were once too high would stay.
_FADING = 0.999
_LEAST_COST = 0.02


class StepCosts:
    """What a draft's `first` token and each `further` one add to a step, as shares of its time.
    Both are small where memory bounds a step, and near 1 where arithmetic does."""

    def __init__(self) -> None:
        self.first, self.further = 0.25, 0.1
        self._single_seconds: deque[float] = deque(maxlen=3)

    def record(self, count: int, seconds: float) -> None:
        """Fit both by normalized least mean squares. The median and the bound on the error keep a
        pause of the process from counting for much."""
        if count == 1:
            self._single_seconds.append(seconds)
            self.first *= _FADING
            self.further *= _FADING
        elif self._single_seconds and (single := median_low(self._single_seconds)):
            others = count - 2
            expected = 1 + self.first + self.further * others
            error = min(seconds / single - expected, expected / 2)
            change = error / (_COST_MEMORY * (1 + others**2 / 4))
            self.first = max(self.first + change, _LEAST_COST)
            self.further = max(self.further + change * others / 4, _LEAST_COST)


class Drafter:
    """Drafts for `tokens`, a list that grows up to `limit`."""

    def __init__(self, tokens: list[int], limit: int, costs: StepCosts) -> None:
        self._tokens, self._limit, self.costs = tokens, limit, costs
        # A character for each token, since `str` has a quick search.
        self._text = "".join(map(_character, tokens))
        self._rates, self._trials = list(_RATES), [_FIRST_TRIALS] * len(_RATES)
        # The last `_matched` tokens also came just before position `_source`.
        self._matched = self._source = 0

    def draft(self) -> list[int]:
        """Return the guesses that promise the most tokens for the time."""
        tokens, costs = self._tokens, self.costs
        while len(self._text) < len(tokens):
            self._read(tokens[len(self._text)])
        if not self._matched:
            return []
        best, best_speed = 0, _LEAST_GAIN
        chance, expected, time = 1.0, 1.0, 1 + costs.first
        for length in range(1, min(MAX_STEP_TOKENS, self._limit - len(tokens))):
            chance *= self._rates[min(self._matched + length - 1, _LONGEST_MATCH)]
            expected += chance
            if expected > best_speed * time:
                best, best_speed = length, expected / time
            elif chance < costs.further:
                break
            time += costs.further
        # A source near the end runs on into the draft itself.
        period = len(tokens) - self._source
        return [tokens[self._source + i % period] for i in range(best)]

    def _read(self, token: int) -> None:
        """Every token shows whether the guess for it was right, drafted or not."""
        text = self._text = self._text + _character(token)
        if matched := self._matched:
            is_right = token == self._tokens[self._source]
            trials = self._trials[matched] = min(self._trials[matched] + 1, _MAX_TRIALS)
            self._rates[matched] += (is_right - self._rates[matched]) / trials
            if is_right:
                self._matched, self._source = min(matched + 1, _LONGEST_MATCH), self._source + 1
                return
        # Find the latest of the longest matches.
        self._matched, end = 0, len(text) - 1
        for length in range(1, _LONGEST_MATCH + 1):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            self._matched = length
            self._source = end = start + length


def _character(token: int) -> str:
    return chr(token % sys.maxunicode)
