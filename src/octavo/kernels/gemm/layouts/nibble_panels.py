"""The layout of 2-, 4- or 8-bit weights that have a scale for each block of rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from octavo.jit.values import F32, I32, LANES, U8, U16, Index, Vec

if TYPE_CHECKING:
    from octavo.jit.memory import Pointer


@dataclass(frozen=True)
class NibblePanels:
    """Each panel has its unsigned weights, `[word of rows][16][4 bytes]` with the lowest bits
    first, then its scales, `[block][16]`, then any zero points, `[block][16]`.

    Scales are float32, or only their upper halves if `scale_bytes` is 2 because the rest are zero.
    Zero points are uint8 or float32, or if `point_bytes` is 0, the middle of the range.
    `depth` is K and `columns` is N: files store the fields under these names.
    """

    name: ClassVar[str] = "nibble-panels"

    depth: int
    columns: int
    block: int
    scale_bytes: int
    point_bytes: int
    bits: int

    @property
    def shifted(self) -> bool:
        return self.point_bytes > 0

    @property
    def blocks(self) -> int:
        return (self.depth + (self.block - 1)) // self.block

    @property
    def block_bytes(self) -> int:
        """What one block of a panel takes, with its scales and zero points."""
        return LANES * (self.block * self.bits // 8 + self.scale_bytes + self.point_bytes)

    @property
    def scales_at(self) -> int:
        return self.blocks * self.block * LANES * self.bits // 8

    @property
    def zero_points_at(self) -> int:
        return self.scales_at + self.blocks * LANES * self.scale_bytes

    @property
    def panel_bytes(self) -> int:
        return (self.blocks * self.block_bytes + 63) // 64 * 64

    @property
    def size(self) -> int:
        return -(-self.columns // LANES) * self.panel_bytes


class NibblePanel:
    """Reads one panel in generated code."""

    def __init__(self, first: Pointer, layout: NibblePanels) -> None:
        self.first, self._layout = first, layout
        # Where K is unknown these are generated code, which belongs outside the loops.
        self._scales_at, self._zero_points_at = layout.scales_at, layout.zero_points_at

    def word(self, k: Index) -> Vec:
        """Load four bytes of each column, from row k on."""
        return (self.first + k * (LANES * self._layout.bits // 8)).load(4 * LANES)

    def halves(self, k: Index) -> list[Vec]:
        """Load the low and the high four bits of a word's bytes."""
        packed = self.word(k)
        return [packed & 15, (packed.view(U16) >> 4).view(U8) & 15]

    def scales(self, block: Index) -> Vec:
        first = self.first + self._scales_at
        if self._layout.scale_bytes == 4:
            return (first.view(F32) + block * LANES).load(LANES)
        return ((first.view(U16) + block * LANES).load(LANES).cast(I32) << 16).view(F32)

    def zero_points(self, block: Index) -> Vec:
        if not self._layout.shifted:
            return self.first.b.constant(2 ** (self._layout.bits - 1), I32, LANES)
        first = self.first + self._zero_points_at
        if self._layout.point_bytes == 4:
            return (first.view(F32) + block * LANES).load(LANES)
        return (first + block * LANES).load(LANES).cast(I32)
