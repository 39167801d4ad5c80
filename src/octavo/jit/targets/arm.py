"""64-bit Arm with the dot product extension, and with the 8-bit matrix extension too."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np

from octavo.dtypes.elements import Element, integer_limits
from octavo.jit.targets.target import Target

if TYPE_CHECKING:
    from octavo.jit.builder import Builder
    from octavo.jit.values import Vec

# From Linux's elf.h and hwcap.h, and from Windows's winnt.h.
_AT_HWCAP2, _HWCAP2_I8MM, _PF_ARM_V82_I8MM = 26, 1 << 13, 66


def _narrowed(x: Vec, dtype: Element) -> Vec:
    low, high = integer_limits(dtype)
    return x.at_least(low).at_most(high).cast(dtype)


class NeonDot(Target):
    name = "neondot"
    architecture = "aarch64"
    cpu = "generic"
    features: tuple[str, ...] = ("neon", "dotprod")
    registers = 8
    register_class = ("w", 16)
    has_fma = True
    unrolls_segments = True
    converts_slowly = True
    dots_unrolled = 1  # With two, LLVM spills accumulators.
    dot_input = np.dtype(np.int8)  # A mixed-sign product needs i8mm, which many cores lack.

    def is_supported(self) -> bool:
        """NumPy asks the operating system. LLVM does not report this feature on all of them."""
        return import_module("numpy._core._multiarray_umath").__cpu_features__["ASIMDDP"]

    def dot(self, total: Vec, x: Vec, y: Vec) -> Vec:
        """Only the instruction's last operand can be a lane, and `x` is the one that may be."""
        return self.in_pieces("llvm.aarch64.neon.sdot.v4i32.v16i8", 16, total.dtype, total, y, x)

    def splat_for_dot(self, quad: Vec) -> Vec:
        """A dot product can read a lane of a register for free. LLVM would rather load with `ld1r`,
        which takes the time of a dot product, so an empty instruction hides the load from it."""
        (hidden,) = quad.b.assembly("", "=w,0", [quad.shuffle([0, 1, 1, 1])], [])
        return hidden.shuffle([0] * 16)

    def to_bytes(self, x: Vec, zero_point: Vec, *, fits_int32: bool) -> Vec | None:
        """LLVM makes one instruction of each saturating conversion."""
        from octavo.jit.values import I16, I32

        rounded = (x if fits_int32 else x.at_least(-1024.0)).apply("roundeven")
        whole = self.in_pieces("llvm.fptosi.sat.v4i32.v4f32", 16, I32, rounded)
        words = _narrowed(whole, I16).apply("sadd.sat", zero_point.cast(I16))
        return _narrowed(words, zero_point.dtype)

    def table_look_up(self) -> Callable[[Vec, Vec, Vec], Vec] | None:
        def extend(x: Vec, table: Vec, index: Vec) -> Vec:
            operands = [v.typed for v in (x, *(table[i : i + 16] for i in range(0, 64, 16)), index)]
            return x.like(x.b.intrinsic("llvm.aarch64.neon.tbx4.v16i8", x.type, operands))

        return extend

    def pause(self, b: Builder) -> None:
        b.intrinsic("llvm.aarch64.isb", "void", ["i32 15"])


class I8mm(NeonDot):
    """Adds products of unsigned and signed bytes, and one that does twice the work of a dot."""

    name = "i8mm"
    features = (*NeonDot.features, "i8mm")
    has_matrix_multiply = True
    dot_input = np.dtype(np.uint8)

    def is_supported(self) -> bool:
        """Neither NumPy nor LLVM reports this feature, so ask the operating system."""
        return super().is_supported() and _system_reports_i8mm()

    def dot(self, total: Vec, x: Vec, y: Vec) -> Vec:
        return self.in_pieces("llvm.aarch64.neon.usdot.v4i32.v16i8", 16, total.dtype, total, x, y)

    def multiply_matrices(self, total: Vec, x: Vec, y: Vec) -> Vec:
        return self.in_pieces("llvm.aarch64.neon.usmmla.v4i32.v16i8", 16, total.dtype, total, x, y)


def _system_reports_i8mm() -> bool:
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(_PF_ARM_V82_I8MM))
    if sys.platform == "darwin":
        present = ctypes.c_int(0)  # It stays 0 on a system too old to know the name.
        size, name = ctypes.c_size_t(ctypes.sizeof(present)), b"hw.optional.arm.FEAT_I8MM"
        ask = ctypes.CDLL(None).sysctlbyname
        ask(name, ctypes.byref(present), ctypes.byref(size), None, ctypes.c_size_t(0))
        return bool(present.value)
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP2)) & _HWCAP2_I8MM)
    return False
