"""What the GEMM driver asks of a microkernel, and what microkernels share.

A GEMM multiplies M rows of K activations by K rows of N weights. A microkernel says which problems
it supports, on which targets, and has its own tile and weight layout. `microkernels` lists them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Self, TypeAlias

from octavo.dtypes.elements import Element
from octavo.graph.dims import ceil_div, round_up
from octavo.jit.builder import Builder, Span
from octavo.jit.indices import is_constant, max_size, min_size
from octavo.jit.memory import Pointer, Variable
from octavo.jit.targets.target import Target
from octavo.jit.values import I32, I64, LANES, U8, Index, Vec
from octavo.kernels.access import Access
from octavo.kernels.gemm.layouts.nibble_panels import NibblePanels
from octavo.kernels.gemm.packing import MatrixLayout
from octavo.runtime.kernel import Regions
from octavo.runtime.staging import RunTimeSize, multiple_at_run_time

# For each row of a tile, a vector of accumulators for each panel.
Accumulators: TypeAlias = Sequence[Sequence[Variable]]
# Takes a block's rows, and the numbers of those to multiply.
DirectMultiplier: TypeAlias = Callable[[Access, Sequence[Index]], Accumulators]

# Each row of a tile takes a scalar register for its address.
_TALLEST = 8


@dataclass(frozen=True)
class Problem:
    """What decides among the microkernels. A size that depends on the inputs is a typical one."""

    activations: Element
    m: int
    n: int
    k: int
    # The layout of weights that have a scale for each block, and whether the model asks for the
    # activations to be quantized in blocks too.
    blocks: NibblePanels | None = None
    quantizes_activations: bool = False
    # The channels of the image, if the rows are windows of one.
    image_channels: int | None = None
    # "float16" or "bfloat16", if float32 weights are stored as that.
    narrow_weights: str = ""


@dataclass(frozen=True)
class Operands:
    """The packed weights, whose strides count bytes and are for the batch axes, and zero points.

    `zero_point` is a number, or has strides for the batch axes and rows. `weight_zero_points` are
    int32 for the weights as packed, with strides for the batch axes and columns, and are padded to
    whole panels. They are None if all are zero.
    """

    weights: Access
    zero_point: Access | int = 0
    weight_zero_points: Access | None = None


@dataclass(frozen=True)
class Tile:
    """The accumulators that stay in registers: `height` rows of `vectors` vectors."""

    height: int
    vectors: int
    # Whether to do with fewer heights, which is quicker to compile and costs little on many rows.
    coarse: bool = False
    # A block of rows wastes no work if their number is a multiple of this.
    row_unit: ClassVar[int] = 2

    @classmethod
    def fitting(cls, target: Target, n: Index) -> Tile:
        """Take three quarters of the registers, which leaves room for weights and an activation."""
        widest = max(1, target.registers // 8)
        panels = ceil_div(n, LANES) if isinstance(n, int) and n else widest
        vectors = ceil_div(panels, ceil_div(panels, widest))
        return cls(min(_TALLEST, target.registers * 3 // 4 // vectors), vectors)

    @property
    def width(self) -> int:
        return self.vectors * LANES

    def shared_n(self, n: Index) -> Index:
        """Leave N to run time if it is whole panels. Whole tiles need no code for a tail."""
        is_whole = isinstance(n, int) and self.vectors in (2, 4) and n % self.width == 0
        return multiple_at_run_time(n, self.width if is_whole else LANES)

    def spans(
        self, b: Builder, n: Index, column: Index, together: int
    ) -> Iterator[tuple[Index, Span]]:
        """Cover the real columns, giving each span's place in the tile too. Several spans will
        make up `together` lanes."""
        width = self.width
        lanes = LANES if together % width else width
        if lanes == width and is_constant(n % lanes, 0):
            yield 0, Span(column, lanes, None)
            return
        for span in b.spans(min_size(column + width, n), column, total=n, lanes=lanes):
            yield span.start - column, span

    @property
    def heights(self) -> list[int]:
        """The heights that get code. A last, short tile takes the lowest that covers it."""
        # With several vectors, loading the weights takes as long as two rows of products.
        shorter = (2,) if self.coarse else (2, 4) if self.vectors > 1 else (1, 2, 4)
        return [*(height for height in shorter if height < self.height), self.height]

    @property
    def short(self) -> int:
        """Tiles up to this height unpack narrow weights as they go. For a block with more rows, a
        panel is unpacked once."""
        return max((height for height in self.heights if height <= 2), default=0)


@dataclass(frozen=True)
class Block:
    """The rows that a task works on, and where it keeps things."""

    b: Builder
    tile: Tile
    k: Index
    # N, while the rows are multiplied. Packing them does not depend on it.
    n: Index
    first_row: Index
    rows: Index
    scratch: dict[str, Pointer]
    # The rows, if they are read where they lie instead of being gathered.
    in_place: Access | None = None
    # For an indirect microkernel, how many activations lie together at each address.
    piece_length: Index = 0
    # The address and size of what is needed next, or a size of 0 if that is the following panels.
    upcoming: tuple[Vec, Vec] | None = None

    def note_piece(self, row: Index, number: Index, first: Pointer) -> None:
        """Tell an indirect microkernel where a piece of a row lies."""
        self.scratch["addresses"][(self.rows + self.tile.height) * number + row] = first.address

    def pieces(
        self, top: Index, height: int, dtype: Element
    ) -> Iterator[tuple[Index, list[Pointer]]]:
        """Loop over the pieces of a tile's rows, giving where they start in K and in memory."""
        listed = self.b.variable((self.scratch["addresses"] + top).address)
        for start in self.b.range(0, self.k, self.piece_length):
            addresses = Pointer.at(listed.value, I64)
            yield start, [Pointer.at(addresses[row], dtype) for row in range(height)]
            listed.value = (addresses + (self.rows + self.tile.height)).address

    def row_in_place(self, row: Index) -> Pointer | None:
        if self.in_place is None:
            return None
        return self.in_place.at(self.b.index(row).at_most(self.rows - 1))

    def tile_height(self, top: Index) -> Vec:
        """Return the lowest of the tile's heights that covers the rows from `top` on."""
        height, left = self.b.index(self.tile.height), self.b.index(self.rows - top)
        for shorter in reversed(self.tile.heights[:-1]):
            height = (left <= shorter).select(shorter, height)
        return height

    def panel_numbers(self, column: Index) -> list[Index]:
        """The panels of a tile. Past the last one it repeats, and those results are not used."""
        last = ceil_div(self.n, LANES) - 1
        first = self.b.index(column // LANES)
        return [first, *((first + i).at_most(last) for i in range(1, self.tile.vectors))]

    def accumulators(self, top: Index) -> Pointer:
        """Where the accumulators wait for the epilogue, from row `top` on."""
        return self.scratch["accumulators"] + top * self.tile.width

    def store(self, top: Index, accumulators: Accumulators) -> None:
        first = self.accumulators(top)
        for row, row_accumulators in enumerate(accumulators):
            for vector, total in enumerate(row_accumulators):
                (first + (row * self.tile.width + vector * LANES)).store(total.value)


@dataclass(frozen=True)
class Microkernel(ABC):
    """Packs tiles of activations, and multiplies them by panels of weights into
    `Block.accumulators`. Subclasses are frozen dataclasses."""

    accumulator: ClassVar[Element]
    # The layout that plain matrices are packed in. Blocked weights come in `Problem.blocks`.
    layout: ClassVar[type[MatrixLayout]]
    # Whether `multiplier` finds its rows through `Block.pieces`, and so serves for any K.
    is_indirect: ClassVar[bool] = False
    # Fetching and packing a row takes as long as multiplying it by this many columns.
    row_cost: ClassVar[int] = 10

    weights: Access

    @classmethod
    @abstractmethod
    def supports(cls, target: Target, problem: Problem) -> bool:
        """Whether this can do a problem. Of those that can, the first in the list does."""

    @classmethod
    def of(cls, problem: Problem, operands: Operands) -> Self:
        return cls(operands.weights)

    @classmethod
    def tile(cls, target: Target, n: Index) -> Tile:
        return Tile.fitting(target, n)

    @classmethod
    def gemv_tile(cls) -> Tile | None:
        """The tile for a single row, if there is one. Its time goes into reading the weights, and
        the prefetcher runs one tile ahead, which for a usual K is the 8 KB or so that memory's
        latency asks for."""
        return Tile(height=1, vectors=2)

    def compiled_n(self, n: Index) -> Index:
        """Return N as `multiplier` gets it. Most need only the number of panels, at run time."""
        whole = round_up(n, LANES)
        return RunTimeSize(whole, LANES) if isinstance(whole, int) else whole

    def within(self, batch: Sequence[Index]) -> Self:
        """Return this for one position along the batch axes."""
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{k: x.within(batch) for k, x in own.items() if type(x) is Access})

    def for_any_k(self, b: Builder) -> Self:
        """Return this with any K among its own fields left to run time, for `multiplier`."""
        return self

    def packing_for(self, matrices: Sequence[tuple[Microkernel, Index]]) -> Microkernel:
        """Return what packs rows that will meet all of these, each given with its N."""
        return self

    def panel_bytes(self, k: Index) -> Index:
        return self.layout(k, LANES).panel_bytes

    @abstractmethod
    def row_bytes(self, k: Index) -> Index:
        """How much cache a packed row takes."""

    @abstractmethod
    def regions(self, tile: Tile, rows: Index, k: Index) -> Regions:
        """The scratch memory for a block of this many rows."""

    @abstractmethod
    def staging(self, block: Block, top: Index, row: Index) -> Pointer:
        """Where to gather a row of the tile that starts at row `top` of the block."""

    @abstractmethod
    def padding(self, block: Block) -> Vec:
        """The activation that stands for zero."""

    def reads_in_place(self, target: Target, piece_length: Index) -> bool:
        """Whether `multiplier` can take pieces of this length as they are, without copies."""
        return False

    def only_reads(self, k: Index) -> bool:
        """Whether only `pack_tile` uses a gathered row, and neither writes nor reads past it."""
        return False

    def pack_tile(self, block: Block, top: Index, height: Index) -> None:
        """Turn a tile's gathered rows into the form that `multiplier` reads."""
        return

    @abstractmethod
    def multiplier(self, block: Block, column: Index) -> Callable[[Index, int], None]:
        """Return a function of `top` and a height that multiplies one tile by these columns."""

    def keeps_in_registers(self) -> bool:
        """Whether this has a `direct_multiplier`."""
        return False

    def direct_multiplier(self, block: Block, column: Index) -> DirectMultiplier:
        """Return a function that multiplies rows by these columns, and stores nothing. The rows
        are as `pack_tile` leaves them, or in place if `reads_in_place` allows."""
        raise NotImplementedError

    def height(self, block: Block, top: Index) -> Vec:
        """Which of the tile's heights to multiply these packed rows at."""
        return block.tile_height(top)

    def complete(self, block: Block, column: Index) -> None:
        """Add whatever the tiles have left out of the block's accumulators for these columns."""
        return

    @classmethod
    def store_gemv_row(cls, row: Pointer, start: Index, activations: Vec) -> None:
        """Write activations as `gemv` reads them, from a multiple of their number on. The row has
        room for twice K, rounded up to 32. Only microkernels of plain matrices have a GEMV."""
        (row + start).store(activations)

    @classmethod
    def gemv(
        cls,
        row: Pointer,
        panels: Sequence[Pointer],
        k: Index,
        accumulators: Sequence[Variable],
        prefetcher: Prefetcher | None = None,
    ) -> None:
        """Add the products of one row and each panel to its accumulators."""
        raise NotImplementedError


class Prefetcher:
    """Reads the next panels into cache while these are used, spread evenly over the block's tiles,
    because the first tile to use weights would otherwise wait for memory while the others do
    not."""

    def __init__(
        self, block: Block, panels: Sequence[Pointer], size: Index, bytes_per_step: int
    ) -> None:
        b, tile = block.b, block.tile
        self._bytes = bytes_per_step * tile.vectors
        address, total = (panels[-1].view(U8) + size).address, b.index(self._bytes)
        if block.upcoming:
            other, wanted = block.upcoming
            address = (wanted > 0).select(other, address)
            total = (wanted > 0).select(wanted * bytes_per_step // max_size(1, size), total)
        self._pace = total // ceil_div(block.rows, tile.height) + 1
        self._next = b.variable(address)

    def step(self, height: int, steps: int = 1) -> None:
        self.stepper(height, steps)()

    def stepper(self, height: int, steps: int = 1, *, alone: bool = False) -> Callable[[], None]:
        """Return `step` with its division done, which LLVM would not move out of a loop. A tile
        that may be `alone` in its block, as a short one may, has to fetch every line by itself."""
        count = ceil_div(self._bytes * steps, 64 if alone or height <= 2 else 128)
        stride = ceil_div(self._pace * steps, count)
        level = 1 if height <= 4 else 2  # Few rows leave the first-level cache free.

        def step() -> None:
            for _ in range(count):
                Pointer.at(self._next.value, U8).prefetch(level=level)
                self._next.value += stride

        return step

    def line_stepper(self, steps: int) -> Callable[[], None]:
        """Like `stepper`, for steps that cover many lines: it asks for each of them once."""
        lines = (self._pace * steps + 63) // 64

        def step() -> None:
            for _ in lines.b.range(lines, nonempty=True):
                Pointer.at(self._next.value, U8).prefetch()
                self._next.value += 64

        return step


def accumulate(
    steps: Iterable[Index],
    accumulators: Accumulators,
    weights: Callable[[Index], Sequence[Vec]],
    activations: Callable[[Index, int], Vec],
    multiply_add: Callable[[Vec, Vec, Vec], Vec],
) -> None:
    """The inner loop of every microkernel: each activation meets each vector of weights."""
    for step in steps:
        vectors = weights(step)
        for row, row_accumulators in enumerate(accumulators):
            x = activations(step, row)
            for total, w in zip(row_accumulators, vectors, strict=True):
                total.value = multiply_add(total.value, x, w)


def quad_at(first: Pointer) -> Vec:
    """Load four bytes, repeated for each of sixteen columns."""
    return first.b.target.splat_for_dot(first.view(I32)[0]).view(first.dtype)
