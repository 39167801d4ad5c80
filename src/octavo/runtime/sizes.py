"""Symbolic sizes compiled to a short straight-line program, so that a new shape costs little."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from octavo.graph.dims import Atom, Dim, Size, symbol

# The position of each is its number in a plan's table. A quotient by zero is zero.
OPERATIONS = ("add", "mul", "min", "max", "floordiv")


@dataclass
class SizeProgram:
    """The table of sizes starts as `initial` and takes the symbols' values as its first entries.
    Each operation `(result, function, left, right)` then fills one more."""

    initial: list[int] = field(default_factory=list)
    operations: list[tuple[int, str, int, int]] = field(default_factory=list)


class SizeCompiler:
    """Gives each size an index in the table, sharing common parts."""

    def __init__(self, symbols: Sequence[str]) -> None:
        self.program = SizeProgram([0] * len(symbols))
        self._indices: dict[object, int] = {symbol(name): i for i, name in enumerate(symbols)}

    def index_of(self, size: Size) -> int:
        if size not in self._indices:
            self._indices[size] = self._compile(size) if isinstance(size, Dim) else self._new(size)
        return self._indices[size]

    def combine(self, function: str, indices: Sequence[int]) -> int:
        """Return the index of a function folded over other sizes."""
        total = indices[0]
        for index in indices[1:]:
            key = (function, total, index)
            if key not in self._indices:
                self._indices[key] = self._new(0)
                self.program.operations.append((self._indices[key], *key))
            total = self._indices[key]
        return total

    def _new(self, value: int) -> int:
        self.program.initial.append(int(value))
        return len(self.program.initial) - 1

    def _compile(self, size: Dim) -> int:
        terms = []
        for monomial, factor in size.terms.items():
            factors = [self._atom(atom) for atom in monomial]
            factors += [self.index_of(factor)] if factor != 1 or not factors else []
            terms.append(self.combine("mul", factors))
        return self.combine("add", terms)

    def _atom(self, atom: Atom) -> int:
        if not atom.function:
            return self._indices[symbol(atom.text)]
        return self.combine(atom.function, [self.index_of(part) for part in atom.arguments])
