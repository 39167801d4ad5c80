"""Integer division by tensors, and matrix products of wide integers, in kernels."""

import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, whole_range

from octavo.errors import DivisionByZeroError


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64, np.uint64])
def test_quotients_and_remainders(dtype):
    rng, net = np.random.default_rng(0), Net()
    a, b = whole_range(rng, dtype, 41, 1), whole_range(rng, dtype, 37)
    b[:6] = np.array([1, -1, 2, -2, 7, -7]).astype(dtype)
    a, b = net.input(a, "m"), net.input(np.where(b == 0, 3, b), "n")
    check(net, [net.Div(a, b), net.Mod(a, b), net.Mod(a, b, fmod=1)], "check", on=[HOST])


def test_a_zero_divisor_is_an_error_if_anything_is_divided():
    net = Net()
    program = net.program(net.Div(net.input([[6]], "m"), net.input([2, 3], "n")))
    with pytest.raises(DivisionByZeroError, match="division by zero"):
        program.run([np.int64([[6]]), np.int64([*[2] * 20, 0])])
    assert program.run([np.zeros((0, 1), np.int64), np.int64([0, 2])])[0].shape == (0, 2)
    assert program.run([np.int64([[6]]), np.int64([-1, 4])])[0].tolist() == [[-6, 1]]


@pytest.mark.parametrize("dtype", [np.int32, np.uint64])
def test_matrix_products_wrap(dtype):
    def operands(m, k, n):
        return [whole_range(rng, dtype, 2, 1, m, k), whole_range(rng, dtype, 3, k, n)]

    rng, net = np.random.default_rng(1), Net()
    y = net.MatMul(*map(net.input, operands(5, 19, 35), ("_ _ m k", "_ k n")))
    check(net, y, "rows", operands(1, 1, 1), operands(2, 0, 3), on=[HOST])
