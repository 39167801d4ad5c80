"""What shape rules and fusions take for granted about symbolic dimensions.

A requirement on constants is checked at once. One on symbols is recorded and checked before each
run; inputs that break it get a plan of their own, made for their actual sizes.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import zip_longest

from octavo.errors import InvalidValueError
from octavo.graph.dims import (
    Dim,
    Shape,
    Size,
    Undecided,
    bounds,
    substitute,
    symbol,
    symbols_in,
    typical,
)

_UNGUESSED = "!"
# A size that is small, and yet ordinary.
_SMALL = 32


class Assumptions:
    """The sizes that must not be negative, and the symbols that equalities have solved."""

    def __init__(self) -> None:
        self.non_negative: dict[Size, None] = {}
        self.solved: dict[str, Size] = {}
        # What `resolve` has given since the last symbol was solved.
        self.resolved: dict[Size, Size] = {}

    @contextmanager
    def recording(self) -> Iterator[Assumptions]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def solve(self, zero: Dim) -> None:
        """Eliminate one symbol of an expression that is required to be zero, if one stands
        alone."""
        for monomial, factor in sorted(zero.terms.items(), key=lambda term: -term[1]):
            if len(monomial) != 1 or monomial[0].function:
                continue
            name = monomial[0].text
            rest = symbol(name) * factor - zero
            value = rest // factor
            if name not in symbols_in(rest) and value * factor == rest and bounds(value)[0] >= 0:
                self.solved = {k: substitute(v, {name: value}) for k, v in self.solved.items()}
                self.solved[name] = value
                self.resolved.clear()
                return


_current: ContextVar[Assumptions | None] = ContextVar("assumptions", default=None)


class Attempt:
    """What has been assumed since `tentatively` began."""

    def __init__(self, assumptions: Assumptions) -> None:
        self._assumptions, self._count = assumptions, len(assumptions.non_negative)
        self.is_kept = False

    def guards(self) -> list[Size]:
        return list(self._assumptions.non_negative)[self._count :]

    def keep(self) -> None:
        self.is_kept = True


@contextmanager
def tentatively() -> Iterator[Attempt]:
    """Forget what is assumed in this block, unless the attempt is kept."""
    assumptions = _current.get() or Assumptions()
    before = dict(assumptions.non_negative), dict(assumptions.solved)
    attempt = Attempt(assumptions)
    try:
        yield attempt
    finally:
        if not attempt.is_kept:
            assumptions.non_negative, assumptions.solved = before
            assumptions.resolved.clear()


def resolve(size: Size) -> Size:
    """Return the size in terms of the symbols that are still free."""
    if not isinstance(size, Dim) or not (assumptions := _current.get()) or not assumptions.solved:
        return size
    if size not in assumptions.resolved:
        assumptions.resolved[size] = substitute(size, assumptions.solved)
    return assumptions.resolved[size]


def require_at_most(a: Size, b: Size, problem: str) -> None:
    """Require `a <= b`, where `problem` says what is wrong otherwise."""
    low, high = bounds(resolve(b - a))
    if high < 0:
        raise InvalidValueError(problem)
    if low < 0:
        if (assumptions := _current.get()) is None:
            raise Undecided(problem)
        assumptions.non_negative[resolve(b - a)] = None


def unguessed_symbol(name: str) -> Dim:
    """Return a symbol about which no rule guesses, for inputs that have broken a guess."""
    return symbol(name + _UNGUESSED)


def may_guess(size: Size) -> bool:
    """Whether a rule may require the ordinary case of a size, to keep its results simple."""
    names = list(symbols_in(size))
    return bool(_current.get() and names) and not any(n.endswith(_UNGUESSED) for n in names)


def assume_not_negative(size: Size) -> bool:
    """Return whether a size may be taken for 0 or more, and if that is a guess, require it.

    If not, the caller has to allow for either sign.
    """
    low, high = bounds(size := resolve(size))
    if low < 0 < high and may_guess(size):
        require_at_most(0, size, f"{size} is negative")
        return True
    return low >= 0


def assumed_sign(size: Size) -> int:
    """Return 1 if a size may be taken for 0 or more, -1 if for less, and 0 if it may be either.

    A size such as `512 - n` is as ordinary with one sign as with the other.
    """
    size = resolve(size)
    low, high = bounds(size)
    if (low >= 0 or typical(size) >= 0) and high >= 0:
        return int(assume_not_negative(size))
    is_negative = high <= 0 or substitute(size, dict.fromkeys(symbols_in(size), _SMALL)) < 0
    return -int(is_negative and assume_not_negative(-1 - size))


def require_equal(a: Size, b: Size, problem: str) -> Size:
    """Require `a == b`, and return the simpler way to write it."""
    if a == b:
        return a
    require_at_most(a, b, problem)
    require_at_most(b, a, problem)
    zero, assumptions = resolve(a - b), _current.get()
    if assumptions and isinstance(zero, Dim):
        assumptions.solve(zero)
    return min(resolve(a), resolve(b), key=lambda size: (isinstance(size, Dim), len(repr(size))))


def equal_share(size: Size, parts: Size, problem: str) -> Size:
    """Require that `size` divides into this many equal parts, and return the size of one."""
    require_at_most(1, parts, problem)
    require_equal(size % parts, 0, problem)
    return size // parts


def broadcast(*shapes: Shape) -> Shape:
    """Broadcast as NumPy does, assuming that a symbolic dimension is not stretched from 1."""
    distinct = [*filter(None, dict.fromkeys(map(tuple, shapes)))]
    if len(distinct) < 2:
        return distinct[0] if distinct else ()
    result = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        total: Size = 1
        for size in sizes:
            if total == 1:
                total = size
            elif size not in (1, total):
                listed = " and ".join(str(list(shape)) for shape in shapes)
                total = require_equal(total, size, f"shapes {listed} do not broadcast")
        result.append(total)
    return tuple(reversed(result))
