"""One list chooses a microkernel for every problem on every target."""

import numpy as np
import pytest

from octavo.jit.targets import TARGETS
from octavo.kernels.gemm.layouts.nibble_panels import NibblePanels
from octavo.kernels.gemm.microkernel import Problem
from octavo.kernels.gemm.microkernels import choose_microkernel
from octavo.kernels.gemm.microkernels.amx import AmxTile

U8, F32 = np.dtype(np.uint8), np.dtype(np.float32)
BLOCKS = NibblePanels(depth=256, columns=256, block=32, scale_bytes=4, point_bytes=0, bits=4)
PROBLEMS = (
    Problem(U8, 128, 256, 256),
    Problem(U8, 128, 256, 16),
    Problem(F32, 128, 256, 256, BLOCKS, quantizes_activations=True),
    Problem(F32, 128, 256, 256, BLOCKS),
    Problem(F32, 128, 256, 256),
)
WITH_DOTS = "Dot Dot Q4Dot WeightOnly Float"
WITHOUT_DOTS = "Acc16 Widened Q4Pairs WeightOnly Float"
CHOICES = {"avx2": WITHOUT_DOTS, "avx512": WITHOUT_DOTS}
CHOICES["i8mm"] = "Mmla Mmla Q4Mmla WeightOnly Float"
CHOICES["amx"] = "Amx Dot Q4Dot WeightOnly Float"


@pytest.mark.parametrize("name", TARGETS)
def test_choices_and_that_their_tiles_fit_the_registers(name):
    target = TARGETS[name]
    chosen = [choose_microkernel(target, problem) for problem in PROBLEMS]
    names = " ".join(kind.__name__.removesuffix("Microkernel") for kind in chosen)
    assert names == CHOICES.get(name, WITH_DOTS)
    for tile in (kind.tile(target, n) for kind in chosen for n in (1, 24, 48, 1000)):
        assert isinstance(tile, AmxTile) or 0 < tile.height * tile.vectors < target.registers
