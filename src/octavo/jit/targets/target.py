"""What a kernel may ask of an instruction set. The defaults use no special instruction."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from octavo.dtypes.elements import Element

if TYPE_CHECKING:
    from octavo.jit.builder import Builder
    from octavo.jit.targets.amx import TileRegisters
    from octavo.jit.values import Vec


class Target:
    """The generic target, which runs on any processor that LLVM knows."""

    name = "generic"
    architecture = ""
    cpu = ""
    features: tuple[str, ...] = ()
    # Features whose instructions do nothing, harmlessly, on a processor that lacks them.
    hints: tuple[str, ...] = ()
    # The target to use instead, if the operating system may refuse this one to a process.
    fallback = ""

    # How many vectors of sixteen 32-bit lanes fit in the registers.
    registers = 4
    # LLVM's letter for a vector register in inline assembly, and that register's bytes.
    register_class = ("", 0)
    # Whether fused multiply-add, rounding and float16 conversion are instructions.
    has_fma = False
    # Element sizes that have masked loads and stores.
    masked_sizes: tuple[int, ...] = ()
    # Whether `dot` is as quick as any way to multiply bytes, and whether `pair_products` is one
    # instruction. Microkernels go by these.
    has_dot = True
    has_pair_products = False
    # How many steps along K a loop of `dot` takes in a turn. With one, a core that issues four
    # instructions a cycle could not keep up.
    dots_unrolled = 2
    # Whether a segment of 4-bit weights is quicker unrolled, with each product `pinned`.
    unrolls_segments = False
    # Whether converting int32 to float32 takes longer than a subtraction.
    converts_slowly = False
    # Whether `multiply_matrices` is one instruction.
    has_matrix_multiply = False
    # The registers that hold whole matrices, if there are any.
    tile_registers: type[TileRegisters] | None = None
    # The type of the first operand of `dot`; the second is int8.
    dot_input: Element = np.dtype(np.uint8)

    def __repr__(self) -> str:
        return self.name

    def is_supported(self) -> bool:
        """Whether the host, which has this architecture, has the features too."""
        return True

    def dot(self, total: Vec, x: Vec, y: Vec) -> Vec:
        """Add to each int32 lane the four products of its bytes in `x` and `y`."""
        x, y = (v.cast(np.dtype(np.int16)) for v in (x, y))
        pairs = self.pair_sums(x, y)
        return total + pairs[0::2] + pairs[1::2]

    def splat_for_dot(self, quad: Vec) -> Vec:
        """Repeat in every lane an int32 that has just been loaded, and that only `dot` will use."""
        return quad.splat()

    def multiply_matrices(self, total: Vec, x: Vec, y: Vec) -> Vec:
        """Add a 2 x 2 product to each four int32 lanes. Sixteen bytes of `x` are two rows of eight
        uint8, those of `y` are two rows of eight int8, and lane 2i + j gets row i times row j."""
        x_quads, y_quads = (v.view(total.dtype) for v in (x, y))
        for half in range(2):
            left = x_quads.shuffle([lane & -2 | half for lane in range(total.lanes)])
            right = y_quads.shuffle(
                [lane & -4 | lane << 1 & 2 | half for lane in range(total.lanes)]
            )
            total = self.dot(total, left.view(x.dtype), right.view(y.dtype))
        return total

    def pair_sums(self, x: Vec, y: Vec) -> Vec:
        """Multiply int16 lanes and add neighbouring products, giving int32."""
        x, y = (v.cast(np.dtype(np.int32)) for v in (x, y))
        return x[0::2] * y[0::2] + x[1::2] * y[1::2]

    def pair_products(self, x: Vec, y: Vec) -> Vec:
        """Multiply uint8 by int8 lanes and add neighbours, giving int16. The sums must fit."""
        x, y = (v.cast(np.dtype(np.int16)) for v in (x, y))
        return x[0::2] * y[0::2] + x[1::2] * y[1::2]

    def add_pair_products(self, total: Vec, x: Vec, y: Vec) -> Vec:
        return self.add_in_order(total, self.pair_products(x, y))

    def add_pair_sums(self, total: Vec, x: Vec, y: Vec) -> Vec:
        return self.add_in_order(total, self.pair_sums(x, y))

    def add_in_order(self, total: Vec, products: Vec) -> Vec:
        return total + products

    def pinned(self, x: Vec) -> Vec:
        """Return a vector that must be complete by this point. LLVM would otherwise reorder a long
        run of unrolled products until their accumulators no longer fit in registers."""
        from octavo.jit.values import join

        letter, size = self.register_class
        if not letter:
            return x
        lanes = size // x.dtype.itemsize
        parts = (x[i : i + lanes] for i in range(0, x.lanes, lanes))
        return join([x.b.assembly("", f"={letter},0", [part], [])[0] for part in parts])

    def byte_shuffle(self) -> Callable[[Vec, Vec], Vec] | None:
        """Return the instruction, if there is one, that picks within each sixteen bytes those that
        the low halves of int8 indices name, and gives 0 for a negative index."""
        return None

    def word_permutation(self) -> Callable[[Vec, Vec, Vec], Vec] | None:
        """Return the instruction, if there is one, that picks from the 64 words of its first and
        last operands those that the low six bits of the 32 words between them name."""
        return None

    def table_look_up(self) -> Callable[[Vec, Vec, Vec], Vec] | None:
        """Return the instruction, if there is one, that replaces those of sixteen bytes whose index
        is below 64 by their entries in a table of 64. It takes the bytes, the table and indices."""
        return None

    def to_bytes(self, x: Vec, zero_point: Vec, *, fits_int32: bool) -> Vec | None:
        """Round floats, add zero points and saturate to their 8-bit type, or return None if the
        portable way is as quick."""
        return None

    def pause(self, b: Builder) -> None:
        """Tell the processor that this thread is waiting in a loop."""

    def release_registers(self, b: Builder) -> None:
        """Tell the processor that this thread has run its last kernel for now."""

    def in_pieces(self, intrinsic: str, size: int, result: Element, *operands: Vec) -> Vec:
        """Apply an instruction that works on `size` bytes to operands of any multiple of that."""
        from octavo.jit.values import Vec, join, llvm_type

        b, lanes = operands[0].b, size // result.itemsize
        pieces = []
        for i in range(operands[0].lanes * operands[0].dtype.itemsize // size):
            widths = [size // x.dtype.itemsize for x in operands]
            parts = [x[i * n : (i + 1) * n].typed for x, n in zip(operands, widths, strict=True)]
            piece = b.intrinsic(intrinsic, llvm_type(result, lanes), parts)
            pieces.append(Vec(b, piece, result, lanes))
        return join(pieces)
