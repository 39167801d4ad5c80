"""Winograd's minimal filtering along one axis: two outputs at a time, in fewer multiplications.

A filter is cut into chunks of three taps, and a last one of two or one. For inputs d and taps g,
each chunk adds products to four *planes* of sums, m0 to m3:

    taps  m0            m1                       m2                       m3
    3     (d0 - d2) g0  (d1 + d2)(g0+g1+g2) / 2  (d2 - d1)(g0-g1+g2) / 2  (d1 - d3) g2
    2     (d0 - d1) g0  d1 (g0 + g1)                                      (d1 - d2) g1
    1     d0 g0                                                           d1 (-g0)

The outputs are m0 + m1 + m2 and m1 - m2 - m3. Each reads only inputs of its own window, and the
factors are exact, so this is about as accurate as the plain sum. The forms that give more outputs
at a time are neither, which is why they are not used for floats.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

# A weighted sum, as the factor of each position that takes part.
Combination: TypeAlias = dict[int, float]


class Term(NamedTuple):
    """One product, of a combination of inputs and a combination of taps."""

    inputs: Combination
    taps: Combination


# By a chunk's taps, its term in each plane.
_CHUNKS = {
    3: {
        0: Term({0: 1, 2: -1}, {0: 1}),
        1: Term({1: 1, 2: 1}, {0: 0.5, 1: 0.5, 2: 0.5}),
        2: Term({2: 1, 1: -1}, {0: 0.5, 1: -0.5, 2: 0.5}),
        3: Term({1: 1, 3: -1}, {2: 1}),
    },
    2: {
        0: Term({0: 1, 1: -1}, {0: 1}),
        1: Term({1: 1}, {0: 1, 1: 1}),
        3: Term({1: 1, 2: -1}, {1: 1}),
    },
    1: {0: Term({0: 1}, {0: 1}), 3: Term({1: 1}, {0: -1})},
}
# Each plane's factor in the two outputs.
_FACTORS = ((1, 0), (1, 1), (1, -1), (0, -1))


@dataclass(frozen=True)
class Filtering:
    """How one axis is filtered. Unless it is `paired`, it gives one output as a plain sum."""

    taps: int
    paired: bool

    @property
    def outputs(self) -> int:
        return 1 + self.paired

    @property
    def inputs(self) -> int:
        return self.taps + self.paired

    @property
    def planes(self) -> list[list[Term]]:
        return list(self._terms().values())

    @property
    def results(self) -> list[Combination]:
        """Each output as a combination of the planes."""
        factors = [_FACTORS[plane] for plane in self._terms()]
        return [
            {i: both[output] for i, both in enumerate(factors) if both[output]}
            for output in range(self.outputs)
        ]

    @property
    def multiplications(self) -> int:
        return sum(map(len, self.planes))

    def _terms(self) -> dict[int, list[Term]]:
        if not self.paired:
            return {0: [Term({tap: 1}, {tap: 1}) for tap in range(self.taps)]}
        planes: dict[int, list[Term]] = {}
        for first in range(0, self.taps, 3):
            for plane, term in _CHUNKS[min(3, self.taps - first)].items():
                moved = ({first + i: factor for i, factor in part.items()} for part in term)
                planes.setdefault(plane, []).append(Term(*moved))
        return planes


def nested_planes(down: Filtering, across: Filtering) -> list[list[tuple[Term, Term]]]:
    """Return the planes of a filter with two axes, each as its terms down and across."""
    return [
        [(y, x) for y in rows for x in columns] for rows in down.planes for columns in across.planes
    ]
