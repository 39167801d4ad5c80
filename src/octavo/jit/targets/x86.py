"""x86-64: AVX2 and AVX-512, each with and without VNNI."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from octavo.jit.targets.target import Target

if TYPE_CHECKING:
    from octavo.jit.builder import Builder
    from octavo.jit.values import Vec

_U8, _I16, _I32 = map(np.dtype, "Bhi")


def _capped(x: Vec) -> Vec:
    """What is beyond int32 converts to its lowest value, which suits only negatives and NaN."""
    return (x > 1024.0).select(1024.0, x)


def _in_parts(lanes: int, x: Vec, zero_point: Vec, fits_int32: bool) -> Vec:
    from octavo.jit.values import join

    pairs = ((x[i : i + lanes], zero_point[i : i + lanes]) for i in range(0, x.lanes, lanes))
    parts: list[Any] = [x.b.target.to_bytes(*pair, fits_int32=fits_int32) for pair in pairs]
    return join(parts)


def _as_words(x: Vec, order: list[int]) -> Vec:
    """Widen bytes, with their groups of four in this order."""
    if x.scalar is not None:
        return x.scalar.cast(_I16).splat(x.lanes)
    return x.view(_I32).shuffle(order).view(x.dtype).cast(_I16)


def _pack_to_bytes(x: Vec, zero_point: Vec) -> Vec:
    from octavo.jit.values import join

    apply, dtype, fours = x.b.target.in_pieces, zero_point.dtype, x.lanes // 4
    whole = apply("llvm.x86.avx.cvt.ps2dq.256", 32, _I32, x)
    # A pack works on each half of its registers, so it leaves groups of four out of order.
    points = _as_words(zero_point, [i & 4 | (0, 2, 1, 3)[i & 3] for i in range(fours)])
    pairs = [(whole[i : i + 8], whole[i + 8 : i + 16]) for i in range(0, x.lanes, 16)]
    words = join([apply("llvm.x86.avx2.packssdw", 32, _I16, *pair) for pair in pairs])
    words = words.apply("sadd.sat", points)
    pack = f"llvm.x86.avx2.pack{'us' if dtype == _U8 else 'ss'}wb"
    packed = apply(pack, 32, dtype, words[:16], words[-16:])
    low, high = packed.view(_I32)[:4], packed.view(_I32)[4:]
    orders = [[0, 4, 1, 5], [2, 6, 3, 7]][: x.lanes // 16]
    return join([low.shuffle(order, high).view(dtype) for order in orders])


class Avx2(Target):
    name = "avx2"
    architecture = "x86_64"
    cpu = "x86-64-v3"
    features: tuple[str, ...] = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
    hints: tuple[str, ...] = ("prfchw",)
    registers = 8
    register_class = ("x", 32)
    has_fma = True
    masked_sizes: tuple[int, ...] = (4, 8)
    has_dot = False
    has_pair_products = True

    def is_supported(self) -> bool:
        """LLVM also checks that the operating system saves the wide registers."""
        from llvmlite.binding import get_host_cpu_features

        return all(map(get_host_cpu_features().get, self.features))

    def pair_sums(self, x: Vec, y: Vec) -> Vec:
        return self.in_pieces("llvm.x86.avx2.pmadd.wd", 32, _I32, x, y)

    def pair_products(self, x: Vec, y: Vec) -> Vec:
        return self.in_pieces("llvm.x86.avx2.pmadd.ub.sw", 32, _I16, x, y)

    def add_in_order(self, total: Vec, products: Vec) -> Vec:
        """Both products and then both sums, in the order written: Zen's pipes fill best that way,
        and LLVM would otherwise regroup an unrolled loop until its accumulators no longer fit."""
        from octavo.jit.targets import host_architecture

        if total.is_zero:
            return products
        # llvmlite has only the host's assembler, and one register has no order to keep.
        if host_architecture() != self.architecture or total.lanes * total.dtype.itemsize < 64:
            return total + products
        return self.add_whole_vector("vpaddw" if total.dtype == _I16 else "vpaddd", total, products)

    def add_whole_vector(self, instruction: str, total: Vec, products: Vec) -> Vec:
        from octavo.jit.values import join

        half = total.lanes // 2
        accumulators, terms = ([x[:half], x[half:]] for x in (total, products))
        text = f"{instruction} $2, $0, $0; {instruction} $3, $1, $1"
        return join(total.b.assembly(text, "=&x,=&x,x,x,0,1", accumulators, terms))

    def to_bytes(self, x: Vec, zero_point: Vec, *, fits_int32: bool) -> Vec | None:
        if x.lanes > 32:
            return _in_parts(32, x, zero_point, fits_int32)
        return _pack_to_bytes(x if fits_int32 else _capped(x), zero_point)

    def byte_shuffle(self) -> Callable[[Vec, Vec], Vec] | None:
        return partial(self.in_pieces, "llvm.x86.avx2.pshuf.b", 32, _U8)

    def pause(self, b: Builder) -> None:
        b.intrinsic("llvm.x86.sse2.pause", "void", [])


class AvxVnni(Avx2):
    name = "avxvnni"
    features = (*Avx2.features, "avxvnni")
    has_dot = True

    def dot(self, total: Vec, x: Vec, y: Vec) -> Vec:
        return self.in_pieces("llvm.x86.avx512.vpdpbusd.256", 32, _I32, total, x, y)

    def add_pair_sums(self, total: Vec, x: Vec, y: Vec) -> Vec:
        return self.in_pieces("llvm.x86.avx512.vpdpwssd.256", 32, _I32, total, x, y)


class Avx512(Avx2):
    """Skylake servers, which multiply bytes as AVX2 does, in registers twice as wide."""

    name = "avx512"
    cpu = "x86-64-v4"
    features = (*Avx2.features, *(f"avx512{x}" for x in ("f", "bw", "cd", "dq", "vl")))
    registers = 32
    register_class = ("v", 64)
    masked_sizes = (1, 2, 4, 8)

    def to_bytes(self, x: Vec, zero_point: Vec, *, fits_int32: bool) -> Vec | None:
        """Two or four vectors pack as they do on AVX2. One narrows in a single instruction."""
        from octavo.jit.values import join

        if x.lanes > 64 and x.lanes % 32 == 0:
            return _in_parts(64, x, zero_point, fits_int32)
        if x.lanes not in (32, 64):
            return None
        apply, dtype, fours = self.in_pieces, zero_point.dtype, x.lanes // 4
        whole = apply("llvm.lrint.v16i32.v16f32", 64, _I32, x if fits_int32 else _capped(x))
        pairs = [(whole[i : i + 16], whole[i + 16 : i + 32]) for i in range(0, x.lanes, 32)]
        words = join([apply("llvm.x86.avx512.packssdw.512", 64, _I16, *pair) for pair in pairs])
        points = _as_words(zero_point, [i & 8 | (i & 1) << 2 | i >> 1 & 3 for i in range(fours)])
        words = words.apply("sadd.sat", points)
        pack = f"llvm.x86.avx512.pack{'us' if dtype == _U8 else 'ss'}wb.512"
        packed = apply(pack, 64, dtype, words[:32], words[-32:])
        return packed.view(_I32).shuffle([(i & 3) << 2 | i >> 2 for i in range(fours)]).view(dtype)

    def pair_sums(self, x: Vec, y: Vec) -> Vec:
        if x.lanes < 32:
            return super().pair_sums(x, y)
        return self.in_pieces("llvm.x86.avx512.pmaddw.d.512", 64, _I32, x, y)

    def pair_products(self, x: Vec, y: Vec) -> Vec:
        if x.lanes < 64:
            return super().pair_products(x, y)
        return self.in_pieces("llvm.x86.avx512.pmaddubs.w.512", 64, _I16, x, y)

    def add_whole_vector(self, instruction: str, total: Vec, products: Vec) -> Vec:
        return total.b.assembly(f"{instruction} $1, $0, $0", "=v,v,0", [total], [products])[0]

    def byte_shuffle(self) -> Callable[[Vec, Vec], Vec] | None:
        return partial(self.in_pieces, "llvm.x86.avx512.pshuf.b.512", 64, _U8)

    def word_permutation(self) -> Callable[[Vec, Vec, Vec], Vec] | None:
        return partial(self.in_pieces, "llvm.x86.avx512.vpermi2var.hi.512", 64, np.dtype(np.uint16))


class Avx512Vnni(Avx512):
    name = "avx512vnni"
    features = (*Avx512.features, "avx512vnni")
    has_dot = True
    dots_unrolled = 1  # Its tiles have enough products in one step.

    def dot(self, total: Vec, x: Vec, y: Vec) -> Vec:
        return self.in_pieces("llvm.x86.avx512.vpdpbusd.512", 64, _I32, total, x, y)

    def add_pair_sums(self, total: Vec, x: Vec, y: Vec) -> Vec:
        return self.in_pieces("llvm.x86.avx512.vpdpwssd.512", 64, _I32, total, x, y)
