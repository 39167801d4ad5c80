"""Exact 8-bit GEMV, whose time goes into reading the weights.

The row is split into two 4-bit digits. Their products over a stretch fit in 16 bits whatever the
data, so the activations need no scan.
"""

from __future__ import annotations

from collections.abc import Sequence

from octavo.graph.dims import ceil_div
from octavo.jit.memory import Pointer, Variable
from octavo.jit.values import I16, LANES, Index, Vec
from octavo.kernels.gemm.layouts.byte_panels import QUADS, STRETCH
from octavo.kernels.gemm.microkernel import Prefetcher, accumulate, quad_at

# Both digits' 16-bit sums for this many panels fill the registers.
_PANELS_TOGETHER = 2


def store_digits(row: Pointer, start: Index, activations: Vec) -> None:
    """Write uint8 activations into a row that is `[stretch][digit][32]`."""
    first = row + (start + start // STRETCH * STRETCH)
    for digit, values in enumerate((activations & 15, activations >> 4)):
        (first + digit * STRETCH).store(values)


def add_digit_products(
    row: Pointer,
    panels: Sequence[Pointer],
    k: Index,
    accumulators: Sequence[Variable],
    prefetcher: Prefetcher | None,
) -> None:
    """Take both digits in one pass over the weights."""
    b = row.b
    for first in range(0, len(panels), _PANELS_TOGETHER):
        group = slice(first, first + _PANELS_TOGETHER)
        for span in b.spans(ceil_div(k, 4), lanes=QUADS):
            weights = [panel + span.start * 4 * LANES for panel in panels[group]]
            narrow = [
                [b.variable(b.constant(0, I16, 2 * LANES)) for _ in weights] for _ in range(2)
            ]
            digits = row + span.start * 8
            if prefetcher:
                prefetcher.step(1, QUADS)
            accumulate(
                range(QUADS) if span.count is None else b.range(span.count),
                narrow,
                lambda quad: [(panel + quad * 4 * LANES).load(4 * LANES) for panel in weights],
                lambda quad, digit: quad_at(digits + (digit * STRETCH + quad * 4)),
                b.target.add_pair_products,
            )
            for parts, factor in zip(narrow, (1, 16), strict=True):
                for accumulator, part in zip(accumulators[group], parts, strict=True):
                    accumulator.value += b.target.pair_sums(
                        part.value, b.constant(factor, I16, 2 * LANES)
                    )
