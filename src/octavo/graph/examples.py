"""Real inputs, on which the compiler decides the branches that sizes and scalar inputs choose.

Each decision becomes a guard, so inputs that decide otherwise get a plan of their own.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from octavo.graph.dims import Dim, Size, substitute, symbol
from octavo.graph.nodes import TensorType

# A scalar input is a symbol only from 0 up to this, so that comparing it cannot overflow.
LARGEST_SCALAR = 2**31 - 1


class NeedsExample(Exception):
    """Which plan to make depends on inputs, and there are none yet."""


@dataclass(eq=False)
class Example:
    """`scalars` are the positions of the inputs whose one number may be a symbol. `sizes` has the
    value of every symbol, or is None before the first run. Compiling fills in `decisions`: the
    sizes that are not negative here, and that made the plan what it is."""

    scalars: tuple[int, ...]
    sizes: Mapping[str, int] | None = None
    decisions: dict[Size, None] = field(default_factory=dict)

    @property
    def is_real(self) -> bool:
        return self.sizes is not None

    def satisfies(self, guards: Iterable[Size]) -> bool:
        return all(substitute(guard, self.sizes or {}) >= 0 for guard in guards)

    def breaks(self, guards: Iterable[Size]) -> bool:
        """Return whether any guard is negative for real inputs, which is then a decision."""
        broken = [x for x in guards if not self.satisfies([x])] if self.is_real else []
        return bool(broken) and not self.decide(broken[0])

    def decide(self, size: Size) -> bool:
        """Return whether a size is 0 or more, and record the answer."""
        if not self.is_real:
            raise NeedsExample
        holds = self.satisfies([size])
        self.decisions[size if holds else -1 - size] = None
        return holds


def scalar_symbol(position: int) -> Dim:
    return symbol(f"input{position}")


def blank_example(types: Sequence[TensorType | None]) -> Example:
    """Return what stands for an example before the first run."""
    return Example(_scalar_positions(types))


def _scalar_positions(types: Sequence[TensorType | None]) -> tuple[int, ...]:
    """Return the positions of the types that hold one integer or truth value."""
    return tuple(
        position
        for position, known in enumerate(types)
        if known and known.dtype.kind in "ib" and all(size == 1 for size in known.shape)
    )


def example_of(
    types: Sequence[TensorType | None], inputs: Sequence[Any], *, with_scalars: bool
) -> Example | None:
    """Return None unless the inputs have these types, whose sizes are numbers or bare symbols."""
    sizes: dict[str, int] = {}
    for known, array in zip(types, inputs, strict=True):
        if known is None:
            continue
        if getattr(array, "dtype", "V") != known.dtype or array.ndim != len(known.shape):
            return None
        for size, length in zip(known.shape, array.shape, strict=True):
            if (sizes.setdefault(repr(size), length) if isinstance(size, Dim) else size) != length:
                return None
    candidates = _scalar_positions(types) if with_scalars else ()
    scalars = tuple(i for i in candidates if 0 <= inputs[i].item() <= LARGEST_SCALAR)
    sizes |= {repr(scalar_symbol(i)): int(inputs[i].item()) for i in scalars}
    return Example(scalars, sizes)
