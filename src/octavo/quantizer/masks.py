"""Tell the fills that stand for "never" apart from ordinary values."""

from __future__ import annotations

import numpy as np

from octavo.dtypes.elements import Array

# Exporters fill with -10000, -1e9, the lowest float or an infinity.
_MIN_FILL, _CERTAIN_FILL = 5e3, -1e8
# A fill is at least this many times as large as any ordinary value beside it.
_GAP = 100


def filled(array: Array) -> Array | None:
    """Return where a float array holds fills or NaNs, or None if nowhere."""
    if array.min(initial=0) > -_MIN_FILL and array.max(initial=0) < _MIN_FILL:
        return None
    sizes = np.abs(array)
    fills = ~np.isfinite(array)
    large = sizes >= _MIN_FILL
    ordinary = sizes.max(initial=0, where=~(large | fills))
    if 0 < _GAP * ordinary <= sizes.min(initial=np.inf, where=large):
        fills |= large
    elif not (array >= _MIN_FILL).any(where=~fills):
        fills |= array <= _CERTAIN_FILL
    return fills if fills.any() else None
