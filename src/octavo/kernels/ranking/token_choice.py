"""Choose a language model's next token from its logits, in one native call.

Nothing is sorted. Top-k and top-p each keep what reaches a threshold, and a threshold is found by
bisection, among the few candidates that a cheap lower bound leaves.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING

from octavo.graph.dims import ceil_div
from octavo.jit import cache as code_cache
from octavo.jit import targets
from octavo.jit.math import exp_of_negative
from octavo.jit.memory import Pointer
from octavo.jit.values import F32, F64, I32, I64, LANES, U8, Index, Vec

if TYPE_CHECKING:
    from octavo.jit.builder import Builder, Span

# The logits are scanned and summed in blocks of this many.
_BLOCK = 1024
_INFINITY_BITS = 0x7F800000


class Choice(ctypes.Structure):
    """`logits` are `count` float32, which are overwritten. `seen` are the int64 tokens to penalize,
    and `scratch` has `scratch_bytes(count)`. A `scale` of 0 takes the first likeliest token;
    any other is one over the temperature. `fraction` is a random number from 0 to 1."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("logits", "count", "seen", "seen_count")),
        *((name, ctypes.c_int64) for name in ("scratch", "top_k")),
        *((name, ctypes.c_double) for name in ("penalty", "scale", "top_p", "fraction")),
    )


def scratch_bytes(count: int) -> int:
    """A token number for each logit, and a vector of maxima for each block."""
    return 4 * (count + LANES * (count // _BLOCK + 1))


@cache
def token_chooser() -> Callable[[object], int]:
    """Return a function of a pointer to a `Choice`. It gives the token, or -1 if a logit is NaN or
    the highest is not finite."""
    key = code_cache.key_of("token choice", target := targets.current())
    code_cache.load(key, lambda function: _emit(function(code_cache.symbol(key), 1)), target)
    return ctypes.CFUNCTYPE(ctypes.c_int64)(code_cache.address(key))


def _emit(b: Builder) -> None:
    fields = {
        name: (Pointer.at(b.arguments[0], U8) + getattr(Choice, name).offset).view(
            F64 if kind is ctypes.c_double else I64
        )[0]
        for name, kind, *_ in Choice._fields_
    }
    logits, count = Pointer.at(fields["logits"], F32), fields["count"]
    tokens = Pointer.at(fields["scratch"], I32)
    _penalize(logits, count, fields)
    maxima = (tokens + count).view(F32)
    peak = _scan(logits, count, maxima)
    with b.when(abs(peak).equals(math.inf), rarely=True):
        b.ret(-1)

    candidates = _Candidates(logits, tokens, count)
    with b.when(fields["scale"].equals(0)):
        candidates.keep(peak)
        b.ret(candidates.token(0))
    with b.when((fields["top_k"] > 0) & (fields["top_k"] < count)):
        top_k = fields["top_k"].cast(F64)
        # Each of the maxima is a logit, so the k-th highest of those is a lower bound.
        candidates.keep(_threshold(maxima, ceil_div(count, _BLOCK) * LANES, top_k, counts=True))
        candidates.keep(_threshold(logits, candidates.count, top_k, counts=True))
    weights, scale = logits, fields["scale"].cast(F32)
    for span, x in _vectors(logits, candidates.count):
        (weights + span.start).store(exp_of_negative((x - peak) * scale), span.count)
    with b.when(fields["top_p"] < 1):
        total = _sum(weights, candidates.count)
        # All the weights below this bound together are less than what may be left out.
        bound = (1 - fields["top_p"]) * total / (2 * candidates.count).cast(F64)
        candidates.keep(bound.cast(F32))
        goal = (fields["top_p"] * total).at_least(0.5)  # The peak's weight is 1, and always stays.
        candidates.keep(_threshold(weights, candidates.count, goal, counts=False))
    b.ret(candidates.token(_position_at(weights, candidates.count, fields["fraction"])))


class _Candidates:
    """The values that are left are at the start of the logits, in the order of their tokens."""

    def __init__(self, values: Pointer, tokens: Pointer, count: Vec) -> None:
        self._b, self._values, self._tokens = values.b, values, tokens
        self._all, self._count = count, values.b.variable(count)

    @property
    def count(self) -> Vec:
        return self._count.value

    def token(self, position: Index) -> Vec:
        """Until a candidate has been dropped, positions are the tokens."""
        token = self._b.variable(position)
        with self._b.when(self.count < self._all):
            token.value = self._b.index(self._tokens[position])
        return token.value

    def keep(self, threshold: Vec) -> None:
        from octavo.kernels.ranking.heap import positions_where

        kept = self._b.variable(0)
        for position in positions_where(self._values, 1, self.count, lambda x: x >= threshold):
            token = self.token(position).cast(I32)
            self._values[kept.value], self._tokens[kept.value] = self._values[position], token
            kept.value += 1
        self._count.value = kept.value


def _penalize(logits: Pointer, count: Vec, fields: dict[str, Vec]) -> None:
    b, penalty = logits.b, fields["penalty"].cast(F32)
    for i in b.range(fields["seen_count"]):
        token = Pointer.at(fields["seen"], I64)[i]
        with b.when((token >= 0) & (token < count)):
            x = logits[token]
            logits[token] = (x > 0).select(x / penalty, x * penalty)


def _vectors(values: Pointer, count: Index) -> Iterator[tuple[Span, Vec]]:
    """Loop over values a vector at a time. Lanes past the end are minus infinity."""
    for span in values.b.spans(count):
        x = (values + span.start).load(LANES, span.count)
        yield span, x if span.count is None else x.b.first_lanes(span.count).select(x, -math.inf)


def _scan(logits: Pointer, count: Vec, maxima: Pointer) -> Vec:
    """Store the maximum of each lane of each block, and return the peak. NaN counts as infinity."""
    b = logits.b
    lowest = b.constant(-math.inf, F32, LANES)
    peak = b.variable(lowest)
    for start in b.range(0, count, _BLOCK):
        highest = b.variable(lowest)
        for _, x in _vectors(logits + start, (count - start).at_most(_BLOCK)):
            highest.value = highest.value.at_least(x.at_most(math.inf))
        (maxima + start // _BLOCK * LANES).store(highest.value)
        peak.value = peak.value.at_least(highest.value)
    return peak.value.reduce(Vec.at_least)


def _sum(values: Pointer, count: Index, lowest: Vec | float = 0.0, *, counts: bool = False) -> Vec:
    """Return as float64 the sum of the values from `lowest` up, or if it `counts`, their number."""
    b = values.b
    total = b.variable(b.constant(0, F64, LANES))
    for _, x in _vectors(values, count):
        total.value += (x >= lowest).select(b.constant(1, F32) if counts else x, 0.0).cast(F64)
    return total.value.reduce(Vec.__add__)


def _threshold(values: Pointer, count: Index, goal: Vec, *, counts: bool) -> Vec:
    """Return the highest number from which `_sum` reaches a goal, or else minus infinity."""

    def number(rank: Vec) -> Vec:
        magnitude = abs(rank).cast(I32).view(F32)
        return (rank < 0).select(-magnitude, magnitude)

    b = values.b
    low, high = b.variable(-_INFINITY_BITS), b.variable(_INFINITY_BITS)
    with b.loop() as proceed_if:
        proceed_if(high.value - low.value > 1)
        middle = (low.value + high.value) >> 1
        reaches = _sum(values, count, number(middle), counts=counts) >= goal
        low.value = reaches.select(middle, low.value)
        high.value = reaches.select(high.value, middle)
    return number(low.value)


def _position_at(weights: Pointer, count: Vec, fraction: Vec) -> Vec:
    """Return where the running sum passes a fraction of the whole: first the block, then in it.
    However the sums round, the weight there is not zero."""
    b = weights.b
    left = b.variable(fraction * _sum(weights, count))
    first, stop = b.variable(0), b.variable(count)
    for size in (_BLOCK, LANES, 1):
        start, end, ahead = b.variable(first.value), stop.value, b.variable(left.value)
        with b.loop() as proceed_if:
            proceed_if((start.value < end) & (ahead.value >= 0))
            following = (start.value + size).at_most(end)
            part = _sum(weights + start.value, following - start.value)
            with b.when(part > 0):
                first.value, stop.value, left.value = start.value, following, ahead.value
            start.value = following
            ahead.value -= part
    return first.value
