"""Types with symbols, for a plan that takes other sizes than those of the inputs at hand."""

from __future__ import annotations

from collections.abc import Callable

from octavo.engine.plan_cache import Types
from octavo.graph.dims import Dim, Size
from octavo.graph.nodes import TensorType
from octavo.runtime.kv_cache import ROWS_AXIS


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
