import ctypes

import pytest

from octavo.graph.expression import operand
from octavo.jit import math, targets
from octavo.jit.compile import compile_object, link
from octavo.jit.values import F32, I32, LANES, Vec
from octavo.kernels.elementwise.expressions import Evaluator
from octavo.kernels.elementwise.reciprocals import quotient, suits

ONE = 0x3F800000


@pytest.mark.skipif(not targets.current().has_fma, reason="only targets with FMA use reciprocals")
def test_every_significand_rounds_as_the_division_does_beside_every_tie():
    """Exponents and signs change nothing, and further from a tie both are on the same side."""

    def generate(function):
        b = function("count", 0)
        evaluator = Evaluator(b, quotient(operand(0, F32), operand(1, F32)))
        wrong = b.variable(b.constant(0, I32, LANES))
        for first in b.range(ONE, ONE + 2**23, LANES):
            scale = (b.constant(list(range(LANES)), I32) + first.cast(I32)).view(F32)
            known, differs = evaluator.advance({}, {1: scale}), b.variable(scale < 0.0)
            for whole in b.range(257):
                tie = (scale * (whole.cast(F32) + 0.5)).view(I32)
                for x in ((tie + step).view(F32) for step in range(-3, 4)):
                    own = evaluator.advance(known, {0: x})[evaluator.root]
                    differs.value |= math.round_even(own).differs(math.round_even(x / scale))
            # Those turned away are counted above the faults, to show that the comparison works.
            wrong.value += differs.value.cast(I32) << suits(scale).select(0, b.constant(24, I32))
        b.ret(wrong.value.reduce(Vec.__add__))

    library = link(compile_object(generate, targets.current()), ["count"])
    assert divmod(ctypes.CFUNCTYPE(ctypes.c_int64)(library["count"])(), 2**24) == (12, 0)
