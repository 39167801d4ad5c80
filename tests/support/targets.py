"""Every target, on any host: the real one if the host runs it, and otherwise a stand-in."""

import copy
import re
from functools import cache
from unittest import mock

from octavo.jit import targets
from octavo.jit.values import I8, I16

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
    members |= {"name": f"{real.name} stand-in", "dot": dot, "in_pieces": in_pieces}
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
