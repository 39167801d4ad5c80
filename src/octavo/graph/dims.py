"""Symbolic dimensions: integer polynomials over non-negative symbols.

Arithmetic gives a plain `int` whenever the result is constant. `==` is structural, so it means
"equal for every input". An ordering that the symbols' bounds do not settle raises `Undecided`.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from operator import index
from typing import Any, NamedTuple, Protocol, TypeAlias, cast, overload

from octavo.graph.memoizing import memoized

# A few nodes can double an expression again and again. Past these, a size waits to be a number.
_MAX_FACTORS, _LONGEST_TEXT, _DEEPEST = 2000, 20_000, 48
_SHORT_TEXT = 24


class Undecided(Exception):
    """The answer depends on values that are not known until the model runs."""


class Index(Protocol):
    """An integer in any stage: a Python `int`, a symbolic size while a plan is made, or a scalar
    `Vec` in generated code. Arithmetic that is written on this type serves for all three."""

    def __add__(self, other: Any, /) -> Index: ...
    def __radd__(self, other: Any, /) -> Index: ...
    def __sub__(self, other: Any, /) -> Index: ...
    def __rsub__(self, other: Any, /) -> Index: ...
    def __mul__(self, other: Any, /) -> Index: ...
    def __rmul__(self, other: Any, /) -> Index: ...
    def __floordiv__(self, other: Any, /) -> Index: ...
    def __rfloordiv__(self, other: Any, /) -> Index: ...
    def __mod__(self, other: Any, /) -> Index: ...
    def __rmod__(self, other: Any, /) -> Index: ...
    def __neg__(self) -> Index: ...


class Atom(NamedTuple):
    """A symbol, or `floordiv`, `min` or `max` of two sizes. Its text orders and identifies it."""

    text: str
    function: str = ""
    arguments: tuple[Size, ...] = ()


Monomial: TypeAlias = tuple[Atom, ...]


class Dim:
    """A sum of products of atoms that is not a constant."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Dim) and self.terms == other.terms)

    def __repr__(self) -> str:
        parts = []
        for monomial, factor in sorted(self.terms.items(), key=_rank, reverse=True):
            texts = [atom.text for atom in monomial]
            parts.append("*".join(texts if factor == 1 and texts else [str(factor), *texts]))
        return " + ".join(parts).replace("+ -", "- ")

    def __add__(self, other: Size) -> Size:
        return _sum(self, other)

    def __mul__(self, other: Size) -> Size:
        return _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __ge__(self, other: Size) -> bool:
        low, high = bounds(self - other)
        if low < 0 <= high:
            raise Undecided(f"whether {self} is at least {other}")
        return low >= 0

    def __lt__(self, other: Size) -> bool:
        return not self >= other

    def __gt__(self, other: Size) -> bool:
        return self >= other + 1

    def __le__(self, other: Size) -> bool:
        return not self > other

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __index__(self) -> int:
        raise Undecided(f"the value of {self}")


Size: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Size, ...]


def symbol(name: str) -> Dim:
    """Return the dimension that stands for one non-negative integer."""
    return Dim({(Atom(name),): 1})


def terms_of(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Dim) else {(): index(size)}


@overload
def product(sizes: Iterable[Size]) -> Size: ...
@overload
def product(sizes: Iterable[Index]) -> Index: ...
def product(sizes: Iterable[Any]) -> Any:
    return math.prod(sizes)


@overload
def ceil_div(size: int, step: int) -> int: ...
@overload
def ceil_div(size: Size, step: Size) -> Size: ...
@overload
def ceil_div(size: Index, step: Index) -> Index: ...
def ceil_div(size: Any, step: Any) -> Any:
    return (size + (step - 1)) // step


@overload
def round_up(size: int, step: int) -> int: ...
@overload
def round_up(size: Size, step: int) -> Size: ...
@overload
def round_up(size: Index, step: int) -> Index: ...
def round_up(size: Any, step: int) -> Any:
    return ceil_div(size, step) * step


@memoized
def minimum(a: Size, b: Size) -> Size:
    low, high = bounds(a - b)
    return b if low >= 0 else a if high <= 0 else _apply("min", *sorted((a, b), key=repr))


@memoized
def maximum(a: Size, b: Size) -> Size:
    low, high = bounds(a - b)
    return a if low >= 0 else b if high <= 0 else _apply("max", *sorted((a, b), key=repr))


@memoized
def abbreviated(size: Size) -> Size:
    """Return a size that is never negative under a short name. Expressions that use it many times
    then stay short, although arithmetic can no longer see into it."""
    if not isinstance(size, Dim) or len(text := repr(size)) <= _SHORT_TEXT:
        return size
    name = hashlib.blake2b(text.encode(), digest_size=_SHORT_TEXT // 2).hexdigest()
    return Dim({(Atom(f"#{name}", "max", (size, 0)),): 1})


@memoized
def bounds(size: Size) -> tuple[float, float]:
    """Return limits that hold for every value of the symbols."""
    low: float = 0
    high: float = 0
    for monomial, factor in terms_of(size).items():
        lows = [_lowest(atom) for atom in monomial]
        lower = math.prod(lows) if min(lows, default=0) >= 0 or len(lows) == 1 else -math.inf
        ends = (lower * factor, math.inf * factor if monomial else factor)
        low, high = low + min(ends), high + max(ends)
    return low, high


def symbols_in(size: Size) -> Iterator[str]:
    for monomial in terms_of(size):
        for atom in monomial:
            if not atom.function:
                yield atom.text
            for argument in atom.arguments:
                yield from symbols_in(argument)


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """Replace the symbols that `values` names."""
    if not isinstance(size, Dim):
        return size

    def replaced(atom: Atom) -> Size:
        if not atom.function:
            return values[atom.text] if atom.text in values else symbol(atom.text)
        return FUNCTIONS[atom.function](*(substitute(a, values) for a in atom.arguments))

    return sum(factor * product(map(replaced, atoms)) for atoms, factor in size.terms.items())


@memoized
def typical(size: Index) -> int:
    """Return the size when every symbol is large, to order sizes where only speed is at stake."""
    known = cast("Size", size)
    return index(substitute(known, dict.fromkeys(symbols_in(known), 1000)))


@memoized
def _sum(a: Dim, b: Size) -> Size:
    return _collect([*a.terms.items(), *terms_of(b).items()])


@memoized
def _product(a: Dim, b: Size) -> Size:
    if isinstance(b, Dim) and sum(map(len, a.terms)) * len(b.terms) > _MAX_FACTORS:
        raise Undecided("a size that is the product of so many others")
    return _collect(
        (tuple(sorted(left + right)), f * g)
        for left, f in a.terms.items()
        for right, g in terms_of(b).items()
    )


def _rank(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return len(term[0]), term[0]


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for monomial, factor in terms:
        total[monomial] = total.get(monomial, 0) + factor
    total = {monomial: factor for monomial, factor in total.items() if factor}
    return Dim(total) if any(total) else total.get((), 0)


def _apply(function: str, a: Size, b: Size) -> Dim:
    text = f"{function}({a}, {b})"
    depths = accumulate((character == "(") - (character == ")") for character in text)
    if len(text) > _LONGEST_TEXT or (text.count("(") > _DEEPEST and max(depths) > _DEEPEST):
        raise Undecided("a size that takes so many steps to work out")
    return Dim({(Atom(text, function, (a, b)),): 1})


def _lowest(atom: Atom) -> float:
    if not atom.function:
        return 0
    a, b = (bounds(argument)[0] for argument in atom.arguments)
    if atom.function == "floordiv":
        return min(a, 0) if b >= 0 else -math.inf
    return min(a, b) if atom.function == "min" else max(a, b)


@memoized
def _floordiv(a: Size, b: Size) -> Size:
    """Divide, taking a quotient by zero as zero: whoever divides also requires `b >= 1`."""
    if b == 0 or a == 0:
        return 0
    if not isinstance(b, Dim):
        if b < 0:
            return _floordiv(-a, -b)
        whole = _collect((m, f // b) for m, f in terms_of(a).items() if not m or f % b == 0)
        rest = a - whole * b
        if not isinstance(rest, Dim):
            return whole
        common = math.gcd(b, *rest.terms.values())
        rest = _collect((m, f // common) for m, f in rest.terms.items())
        return whole + _apply("floordiv", rest, b // common)
    quotient: Size = 0
    remainder = a
    lead, lead_factor = max(b.terms.items(), key=_rank)
    while remainder != 0:
        monomial, factor = max(terms_of(remainder).items(), key=_rank)
        atoms = list(monomial)
        if factor % lead_factor or any(atoms.count(atom) < lead.count(atom) for atom in lead):
            return _apply("floordiv", a, b)
        for atom in lead:
            atoms.remove(atom)
        term = _collect([(tuple(atoms), factor // lead_factor)])
        quotient, remainder = quotient + term, remainder - term * b
    return quotient


FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "floordiv": _floordiv,
    "min": minimum,
    "max": maximum,
}
