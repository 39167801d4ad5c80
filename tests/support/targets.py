"""Every target, on any host: the real one if the host runs it, and otherwise a stand-in."""

import copy
import re
from functools import cache
from unittest import mock

from octavo.jit import targets
from octavo.jit.targets.amx import TILE_COUNT, TILE_ROW_BYTES, TILE_ROWS, TileRegisters
from octavo.jit.values import I8, I16, I32, LANES, U8

_SHAPING = (
    "registers",
    "has_fma",
    "masked_sizes",
    "has_dot",
    "has_pair_products",
    "dot_input",
    "dots_unrolled",
    "converts_slowly",
    "has_matrix_multiply",
)


class _TilesInMemory(TileRegisters):
    """AMX's registers, on the stack. Until they are configured they have no rows."""

    def __init__(self, b):
        b.attributes += ' "no-stack-arg-probe"'  # Windows would want a library's function for that.
        self._b, self._rows = b, b.variable(0)
        self._memory = b.stack(U8, TILE_COUNT * TILE_ROWS * TILE_ROW_BYTES)

    def _row(self, tile, row):
        return self._memory + (tile * TILE_ROWS + row) * TILE_ROW_BYTES

    def configure(self):
        self._rows.value = TILE_ROWS

    def clear(self, tile):
        self._row(tile, 0).fill(self._b.constant(0, U8), TILE_ROWS * TILE_ROW_BYTES)

    def load(self, tile, first, pitch):
        for row in self._b.range(self._rows.value):
            self._row(tile, row).copy_from(first.view(U8) + row * pitch, TILE_ROW_BYTES)

    def store(self, tile, first, pitch):
        for row in self._b.range(self._rows.value):
            (first.view(U8) + row * pitch).copy_from(self._row(tile, row), TILE_ROW_BYTES)

    def multiply(self, total, x, y):
        assert len({total, x, y}) == 3
        for i in self._b.range(TILE_ROWS * LANES):
            sums = self._row(total, i % TILE_ROWS).view(I32)
            quad = self._row(x, i % TILE_ROWS).view(I32)[i // TILE_ROWS].splat().view(U8)
            weights = self._row(y, i // TILE_ROWS).view(I8).load(TILE_ROW_BYTES)
            sums.store(self._b.target.dot(sums.load(LANES), quad, weights))


def _stand_in(real):
    """Return a target that gets the kernels of `real`, written in the host's instructions."""
    host = type(targets.runnable()[0])

    def dot(self, total, x, y):
        # The instruction takes bits, whatever the kernel believes their type to be.
        x, y = x.view(real.dot_input).cast(I16), y.view(I8).cast(I16)
        low, high = ([i + j for i in range(first, x.lanes, 4) for j in (0, 1)] for first in (0, 2))
        return total + sum(self.pair_sums(x.shuffle(half), y.shuffle(half)) for half in (low, high))

    def in_pieces(self, intrinsic, size, *rest):
        # A 512-bit pack is the 256-bit one on each half of its registers.
        if pack := re.fullmatch(r"llvm\.x86\.avx512\.(pack\w+)\.512", intrinsic):
            intrinsic, size = f"llvm.x86.avx2.{pack[1]}", 32
        return host.in_pieces(self, intrinsic, size, *rest)

    members = {name: getattr(real, name) for name in _SHAPING}
    members |= {"name": f"{real.name} stand-in on {host.name}", "dot": dot, "in_pieces": in_pieces}
    members["tile_registers"] = real.tile_registers and _TilesInMemory
    compiles = real.architecture in (host.architecture, "aarch64")  # Arm's is portable IR.
    members["to_bytes"] = (type(real) if compiles else targets.Target).to_bytes
    return type("StandIn", (host,), members)()


EVERY_TARGET = {
    name: target if target in targets.runnable() else _stand_in(target)
    for name, target in targets.TARGETS.items()
}
VECTOR_TARGETS = [name for name, target in EVERY_TARGET.items() if target.has_fma]


@cache
def renamed(target, suffix):
    """Return the same target with entries of its own in the code cache."""
    other = copy.copy(target)
    other.name = f"{target.name} {suffix}"
    return other


def choosing(target):
    """Make programs compile for this target within a `with` block."""
    return mock.patch.object(targets, "current", lambda: target)
