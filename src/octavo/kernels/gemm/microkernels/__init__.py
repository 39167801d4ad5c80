"""The microkernels, and the choice among them."""

from octavo.jit.targets.target import Target
from octavo.kernels.gemm.microkernel import Microkernel, Problem
from octavo.kernels.gemm.microkernels.amx import AmxMicrokernel
from octavo.kernels.gemm.microkernels.avx2.acc16 import Acc16Microkernel
from octavo.kernels.gemm.microkernels.avx2.q4_pairs import Q4PairsMicrokernel
from octavo.kernels.gemm.microkernels.avx2.widened import WidenedMicrokernel
from octavo.kernels.gemm.microkernels.dot_i8 import DotMicrokernel
from octavo.kernels.gemm.microkernels.f32 import (
    BFloat16Microkernel,
    Float16Microkernel,
    FloatMicrokernel,
)
from octavo.kernels.gemm.microkernels.mmla import MmlaMicrokernel, Q4MmlaMicrokernel
from octavo.kernels.gemm.microkernels.q4 import Q4DotMicrokernel
from octavo.kernels.gemm.microkernels.weight_only import WeightOnlyMicrokernel

# Best first.
MICROKERNELS: tuple[type[Microkernel], ...] = (
    AmxMicrokernel,
    MmlaMicrokernel,
    DotMicrokernel,
    WidenedMicrokernel,
    Acc16Microkernel,
    Q4MmlaMicrokernel,
    Q4DotMicrokernel,
    Q4PairsMicrokernel,
    WeightOnlyMicrokernel,
    FloatMicrokernel,
    Float16Microkernel,
    BFloat16Microkernel,
)


def choose_microkernel(target: Target, problem: Problem) -> type[Microkernel]:
    return next(kind for kind in MICROKERNELS if kind.supports(target, problem))
