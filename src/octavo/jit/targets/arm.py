"""64-bit Arm with the dot product extension."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np

from octavo.dtypes.elements import Element, integer_limits
from octavo.jit.targets.target import Target

if TYPE_CHECKING:
    from octavo.jit.builder import Builder
    from octavo.jit.values import Vec


def _narrowed(x: Vec, dtype: Element) -> Vec:
    low, high = integer_limits(dtype)
    return x.at_least(low).at_most(high).cast(dtype)


class NeonDot(Target):
    name = "neondot"
    architecture = "aarch64"
    cpu = "generic"
    features = ("neon", "dotprod")
    registers = 8
    has_fma = True
    dots_unrolled = 1  # With two, LLVM spills accumulators.
    dot_input = np.dtype(np.int8)  # A mixed-sign product needs i8mm, which many cores lack.

    def is_supported(self) -> bool:
        """NumPy asks the operating system. LLVM does not report this feature on all of them."""
        return import_module("numpy._core._multiarray_umath").__cpu_features__["ASIMDDP"]

    def dot(self, total: Vec, x: Vec, y: Vec) -> Vec:
        return self.in_pieces("llvm.aarch64.neon.sdot.v4i32.v16i8", 16, total.dtype, total, x, y)

    def to_bytes(self, x: Vec, zero_point: Vec, *, fits_int32: bool) -> Vec | None:
        """LLVM makes one instruction of each saturating conversion."""
        from octavo.jit.values import I16, I32

        rounded = (x if fits_int32 else x.at_least(-1024.0)).apply("roundeven")
        whole = self.in_pieces("llvm.fptosi.sat.v4i32.v4f32", 16, I32, rounded)
        words = _narrowed(whole, I16).apply("sadd.sat", zero_point.cast(I16))
        return _narrowed(words, zero_point.dtype)

    def pause(self, b: Builder) -> None:
        b.intrinsic("llvm.aarch64.isb", "void", ["i32 15"])
