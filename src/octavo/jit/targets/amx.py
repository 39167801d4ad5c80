"""x86-64 with Intel's Advanced Matrix Extensions, which Xeons have from Sapphire Rapids on."""

from __future__ import annotations

import ctypes
import sys
from typing import TYPE_CHECKING

import numpy as np

from octavo.jit.targets.x86 import Avx512Vnni

if TYPE_CHECKING:
    from octavo.jit.builder import Builder
    from octavo.jit.memory import Pointer
    from octavo.jit.values import Index

TILE_COUNT, TILE_ROWS, TILE_ROW_BYTES = 8, 16, 64
# Linux's system call arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
PERMISSION_REQUEST = 158, 0x1023, 18

# What `ldtilecfg` reads: palette 1, and each register's bytes in a row and number of rows.
_CONFIGURATION = (
    bytes([1]).ljust(16, b"\0")
    + (TILE_ROW_BYTES.to_bytes(2, "little") * TILE_COUNT).ljust(32, b"\0")
    + (bytes([TILE_ROWS]) * TILE_COUNT).ljust(16, b"\0")
)


class TileRegisters:
    """Eight matrices of sixteen rows of 64 bytes, which are named by their numbers. They hold
    nothing from one function to the next."""

    def __init__(self, b: Builder) -> None:
        self._b = b

    def configure(self) -> None:
        """Give the registers their shape, unless they have it. That is the thread's state, which
        other libraries change too, and to read it takes a tenth as long as to set it."""
        from octavo.jit.memory import Pointer

        b, dtype = self._b, np.dtype(np.int64)
        wanted = b.constant(np.frombuffer(_CONFIGURATION, "<i8").tolist(), dtype)
        place = Pointer(b, b.allocate(f"{wanted.type}, align 64"), dtype)
        self._call("sttilecfg", f"ptr {place.ir}")
        difference = place.load(wanted.lanes) ^ wanted
        with b.when(difference.reduce(lambda x, y: x | y).differs(0), rarely=True):
            place.store(wanted)
            self._call("ldtilecfg", f"ptr {place.ir}")

    def clear(self, tile: int) -> None:
        self._call("tilezero", f"i8 {tile}")

    def load(self, tile: int, first: Pointer, pitch: Index) -> None:
        """`pitch` is the bytes from one row to the next, and may be 0."""
        self._call("tileloadd64", f"i8 {tile}", f"ptr {first.ir}", self._b.index(pitch).typed)

    def store(self, tile: int, first: Pointer, pitch: Index) -> None:
        self._call("tilestored64", f"i8 {tile}", f"ptr {first.ir}", self._b.index(pitch).typed)

    def multiply(self, total: int, x: int, y: int) -> None:
        """To each row of int32 in `total`, add the `Target.dot` of each quad of uint8 in that row
        of `x` with the row of int8 in `y` that has the quad's number."""
        self._call("tdpbusd", f"i8 {total}", f"i8 {x}", f"i8 {y}")

    def _call(self, instruction: str, *operands: str) -> None:
        self._b.intrinsic(f"llvm.x86.{instruction}", "void", operands)


class Amx(Avx512Vnni):
    name = "amx"
    features = (*Avx512Vnni.features, "amx-tile", "amx-int8")
    tile_registers = TileRegisters
    fallback = Avx512Vnni.name

    def is_supported(self) -> bool:
        return super().is_supported() and _system_allows_tiles()

    def release_registers(self, b: Builder) -> None:
        """Otherwise the system would save and restore 8 KB whenever it switched threads."""
        b.intrinsic("llvm.x86.tilerelease", "void", [])


def _system_allows_tiles() -> bool:
    """Linux kills a process that uses tiles without asking. Its answer holds for all threads and
    after a fork. It refuses if some thread's signal stack has no room for the registers."""
    if sys.platform == "linux":
        return not ctypes.CDLL(None).syscall(*map(ctypes.c_long, PERMISSION_REQUEST))
    return True
