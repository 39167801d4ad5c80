"""Types with symbols, for a plan that takes other sizes than those of the inputs at hand."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from octavo.engine.plan_cache import Types
from octavo.graph.dims import Dim, Size, symbol
from octavo.graph.nodes import TensorType
from octavo.runtime.plan import ROWS_AXIS


def with_names_parted(exact: Types, hints: Types) -> Types | None:
    """Return the hints, but with a symbol for each size that one of their symbols turns out to
    have. Exporters give one name to axes that differ, such as a cache's before the first token.
    Return None if the hints are wrong in another way."""
    sizes: dict[Dim, dict[Size, None]] = defaultdict(dict)
    pairs = [(known, hint) for known, hint in zip(exact, hints, strict=True) if known and hint]
    for known, hint in pairs:
        if len(known.shape) != len(hint.shape):
            return None
        for size, declared in zip(known.shape, hint.shape, strict=True):
            if isinstance(declared, Dim):
                sizes[declared][size] = None

    def parted(size: Size, declared: Size) -> Size:
        if not isinstance(declared, Dim) or len(sizes[declared]) == 1:
            return declared
        return 1 if size == 1 else symbol(f"{declared}.{[*sizes[declared]].index(size)}")

    if len(pairs) < len(hints):
        return None
    return [TensorType(h.dtype, tuple(map(parted, x.shape, h.shape))) for x, h in pairs]


def generalized(exact: Types, hints: Types, new_symbol: Callable[[str], Dim]) -> Types:
    """Make a symbol of every size but those that were declared, and 1, which may broadcast.

    Sizes that the hints call equal, and that are, share one: a decoder's caches need that to grow.
    Without hints, inputs that look like the caches of one decoder share their length.
    """
    symbols: dict[object, Dim] = {}

    def free(key: object) -> Dim:
        return symbols.setdefault(key or len(symbols), new_symbol(f"s{len(symbols)}"))

    def general(known: TensorType, hint: TensorType | None) -> TensorType:
        is_hinted = hint is not None and len(hint.shape) == len(known.shape)
        is_cache = not is_hinted and len(known.shape) == 4 and exact.count(known) > 1
        shape: list[Size] = []
        for axis, size in enumerate(known.shape):
            declared = hint.shape[axis] if hint and is_hinted else 1
            if is_cache and axis == ROWS_AXIS:
                shape.append(free(known))
            elif size in (1, declared):
                shape.append(size)
            else:
                shape.append(free((size, declared) if isinstance(declared, Dim) else None))
        return TensorType(known.dtype, tuple(shape))

    return [known and general(known, hint) for known, hint in zip(exact, hints, strict=True)]
