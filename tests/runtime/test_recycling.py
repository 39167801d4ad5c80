"""The memory of large outputs is reused, but only once nothing refers to it."""

import numpy as np
import pytest
from support.nets import Net


@pytest.fixture
def negate():
    net = Net()
    program = net.program(net.Neg(net.input(np.zeros(4, np.float32), "n")))
    return lambda number, size=1 << 20: program.run([np.full(size, number, np.float32)])[0]


def test_a_dropped_output_is_reused(negate):
    address = negate(1).ctypes.data
    other = np.ones(1 << 20, np.float32)
    again = negate(2)
    assert again.ctypes.data == address != other.ctypes.data
    assert again.flags.writeable and again.flags.c_contiguous
    assert (again == -2).all()
    del again
    assert (negate(3, 1 << 21) == -3).all()


@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x[5:9].reshape(2, 2).T, memoryview, np.from_dlpack]
)
def test_any_view_keeps_an_output(negate, keep):
    kept = keep(negate(1))
    for number in (2, 3):
        negate(number)
    assert (np.asarray(kept) == -1).all()
