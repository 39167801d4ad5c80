"""A min/max observer: the range of the values that a kernel stores, for dynamic quantization."""

from functools import reduce

from octavo.jit.builder import Builder, Span
from octavo.jit.values import F32, I32, LANES, Vec
from octavo.kernels.access import StagedPointer, emitted


class RangeObserver:
    """Tracks max(0, x) and max(0, -x), ignoring NaN. Does nothing if there is no `result`."""

    def __init__(self, b: Builder, result: StagedPointer | None, lanes: int = LANES) -> None:
        self._b, self._result = b, None if result is None else emitted(result)
        if result is not None:
            self._high, self._low = (b.variable(b.constant(0, F32, lanes)) for _ in range(2))

    def include(self, x: Vec, span: Span | None = None) -> None:
        if self._result is None:
            return
        if span and span.count is not None:
            x = self._b.first_lanes(span.count, x.lanes).select(x, 0.0)
        width = self._high.value.lanes
        for part in (x[i : i + width] for i in range(0, x.lanes, width)):
            self._high.value = part.at_least(self._high.value)
            self._low.value = part.at_most(self._low.value)

    def publish(self) -> None:
        """Merge into the zeroed result. Floats that are not negative order as their bits do.
        Few threads raise a bound, and the others only read its cache line, all at once."""
        if self._result is None:
            return
        for i, side in enumerate((self._high, self._low)):
            parts = [abs(side.value)[j : j + LANES] for j in range(0, side.value.lanes, LANES)]
            bound = self._result.view(I32) + i
            own = reduce(Vec.at_least, parts).reduce(Vec.at_least).view(I32)
            with self._b.when(own > bound.acquire()):
                bound.atomic("max", own)
