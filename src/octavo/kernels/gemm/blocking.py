"""How a GEMM is cut into tasks, for any number of threads and size of cache.

The result is sizes of the plan, which the entry point works out once for each input shape. No sum
is ever split, so the division does not change a bit of the results.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

from octavo.graph.dims import Size, abbreviated, ceil_div, maximum, minimum, round_up
from octavo.graph.memoizing import memoized
from octavo.jit.indices import planned
from octavo.jit.values import Index
from octavo.kernels.gemm.microkernel import Microkernel, Tile
from octavo.runtime.frame import CYCLES_PER_THREAD
from octavo.runtime.kernel import even_tasks
from octavo.runtime.plan import CACHE_BYTES, THREADS
from octavo.runtime.staging import always_at_run_time

# The second-level cache, taken as 512 KB if it is not known.
_CACHE = abbreviated(CACHE_BYTES + (1 - minimum(1, CACHE_BYTES)) * 2**19)
_SHARED_BYTES, _UNSHARED_BYTES = 3 * _CACHE // 4, minimum(_CACHE // 2, 2**18)
_MAX_ROWS = 204
_SHORT_CHUNK_BYTES, _SHORT_BLOCK_BYTES = 256, 2**15
# Fetching a column takes as long as multiplying it by this many rows.
_COLUMN_COST = 3
# With fewer rows than this, a block's time goes into reading the weights.
_MIN_ROWS = 24
# How many threads to try on each block, besides one for each of its chunks.
_SHARERS = (1, 2, 4, 8, 16)
# Costs are compared with each candidate in their low bits, so the minimum names the best.
_MAX_WAYS = 2**10


@dataclass(frozen=True)
class Blocking:
    """Each task takes one block of rows and one chunk of columns."""

    max_rows: Index
    blocks: Index
    block_rows: Index
    chunks: Index
    chunk_columns: Index


@memoized
def blocking_for(
    batch: Index,
    m: Index,
    widths: tuple[Index, ...],
    k: Index,
    row_bytes: Index,
    row_cost: int,
    tile: Tile,
) -> Blocking:
    batch, m, k, row_bytes = (abbreviated(planned(x)) for x in (batch, m, k, row_bytes))
    n, columns = reduce(maximum, map(planned, widths)), planned(sum(widths))
    # A block shares three quarters of the cache with the weights in use and those being fetched.
    # If those are too large to stay anyway, it takes half, up to 256 KB.
    shared, alone = (x // maximum(1, row_bytes) for x in (_SHARED_BYTES, _UNSHARED_BYTES))
    fitting = abbreviated(maximum(alone, shared - 2 * tile.width))
    fitting = minimum(fitting, m) if tile.height == 1 else fitting
    if tile.vectors > 1:
        # Wide accumulators would push few weights out of the first-level cache, where they could
        # stay.
        fitting = minimum(fitting, maximum(48, k * n // 256))
    unit = math.lcm(2, tile.height)
    max_rows = maximum(2, minimum(_MAX_ROWS, fitting) // unit) * unit
    # With a short K a task takes a cache line of bytes, and with a long one it balances more
    # finely.
    chunk = tile.width * maximum(1, minimum(4 // tile.vectors, 1024 // maximum(1, k)))
    is_short = tile.height == 1 or (isinstance(m, int) and m <= min(2 * tile.height, 16))
    return _divided(
        batch, (m, n, k), columns, (max_rows, chunk), tile.row_unit, row_cost, is_short=is_short
    )


@memoized
def short_blocking_for(batch: Index, m: Index, n: Index, k: Index, row_bytes: Index) -> Blocking:
    """With a short K, a task takes several tiles of columns, or it would be over too soon. Its rows
    and their results about fill the first-level cache."""
    batch, m, n, k, row_bytes = (abbreviated(planned(x)) for x in (batch, m, n, k, row_bytes))
    widest = 64 * maximum(1, _SHORT_CHUNK_BYTES // maximum(1, row_bytes))
    chunk = abbreviated(round_up(ceil_div(n, ceil_div(n, widest)), 64))
    max_rows = maximum(1, _SHORT_BLOCK_BYTES // 16 // (row_bytes + minimum(n, chunk))) * 16
    return _divided(
        batch, (m, n, k), n, (abbreviated(max_rows), chunk), Tile.row_unit, Microkernel.row_cost
    )


def even_blocks(patches: Index, max_patches: int, tiles: Index) -> Index:
    """Return how many blocks to cut Winograd's patches into, so that the tasks, each of a block and
    a tile of columns, come out even among the threads. Threads that share a block each transform
    it, which is little beside two tiles."""
    return even_tasks(patches, max_patches, maximum(1, THREADS // maximum(1, planned(tiles) // 2)))


def _divided(
    batch: Size,
    sizes: tuple[Size, Size, Size],
    columns: Size,
    task: tuple[Size, Size],
    row_unit: int,
    row_cost: int,
    *,
    is_short: bool = False,
) -> Blocking:
    """`sizes` are M, the largest N and K. `task` is a block's most rows and a chunk's columns."""
    (m, n, k), (max_rows, chunk) = sizes, task
    chunks = abbreviated(ceil_div(n, chunk))
    min_blocks = abbreviated(maximum(1, ceil_div(m, max_rows)))
    search = _Search(batch, m, min_blocks, columns, maximum(1, chunks), row_unit, row_cost)
    # No more threads will come than the step has work for.
    work = abbreviated(batch * (m + 4)) * abbreviated(columns * k) // (40 * CYCLES_PER_THREAD)
    ways = 1 if is_short else search.best_ways(abbreviated(minimum(THREADS, maximum(1, work))))
    return Blocking(*map(always_at_run_time, (max_rows, *search.cut(ways), chunks, chunk)))


@dataclass(frozen=True)
class _Search:
    """Threads that share a block each fetch and pack all of it, and those with different blocks
    each fetch all their columns. This finds the cut that takes the busiest thread least time."""

    batch: Size
    m: Size
    min_blocks: Size
    columns: Size
    chunks: Size
    row_unit: int
    row_cost: int

    def best_ways(self, threads: Size) -> Size:
        chunks = self.chunks
        sharers = [*(x for x in _SHARERS if not isinstance(chunks, int) or x < chunks), chunks]
        candidates = (ceil_div(threads, abbreviated(x * maximum(1, self.batch))) for x in sharers)
        ranks = [
            abbreviated(self._cost(ways, threads) * _MAX_WAYS + ways)
            for ways in (1, *(abbreviated(minimum(x, _MAX_WAYS - 1)) for x in candidates))
        ]
        return abbreviated(abbreviated(reduce(minimum, ranks)) % _MAX_WAYS)

    def cut(self, ways: Size) -> tuple[Size, Size]:
        """Return the number of blocks, near a multiple of `ways`, and their number of rows."""
        blocks = ways * abbreviated(ceil_div(self.min_blocks, ways))
        rows = self.row_unit * abbreviated(maximum(1, ceil_div(self.m, self.row_unit * blocks)))
        return abbreviated(ceil_div(self.m, rows)), rows

    def _cost(self, ways: Size, threads: Size) -> Size:
        blocks, rows = self.cut(ways)
        tasks = abbreviated(ceil_div(self.batch * blocks * self.chunks, threads))
        multiplying = tasks * ceil_div(self.columns, self.chunks)
        multiplying *= abbreviated(maximum(rows, _MIN_ROWS) + _COLUMN_COST)
        return multiplying + ceil_div(tasks, self.chunks) * rows * self.row_cost
