"""Products of the same rows run as one step, wherever that keeps their order."""

import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, normal, scales, step_kinds, whole_range
from support.targets import EVERY_TARGET

U8, I8, DEPTH = np.uint8, np.int8, 96


def products(net, *outputs):
    return step_kinds(net.program(*outputs), net.feeds).count("matmul")


def rows(draw):
    net = Net()
    return net, net.input(draw(7, DEPTH), "m"), [[draw(m, DEPTH)] for m in (1, 2, 130, 0)]


@pytest.mark.parametrize("columns", [(48, 48, 48), (200, 49, 64)])
@pytest.mark.parametrize("dtype", [I8, U8])
def test_each_matrix_bounds_the_inputs(columns, dtype):
    """The first matrix alone would allow any input, and runs of any length."""
    rng = np.random.default_rng(0)
    net, x, more = rows(lambda *s: rng.normal(128, 30, s).clip(0, 255).astype(U8))
    middle, zero_point = dtype(128 * (dtype == U8)), net.Identity(U8(128))
    weights = [np.full((DEPTH, columns[0]), middle + 1)]
    weights += [whole_range(rng, dtype, DEPTH, n) for n in columns[1:]]
    y = [net.MatMulInteger(x, w, zero_point, middle - dtype(dtype == U8)) for w in weights]
    check(net, y, "matmul", *more, on=["avx2"] if dtype == U8 else EVERY_TARGET)
    assert products(net, *y) < 3


def four_bit(net, rng, x, columns):
    weights, steps = whole_range(rng, U8, columns, 3, 16), scales(rng, columns, 3)
    sizes = {"K": DEPTH, "N": columns, "block_size": 32, "accuracy_level": 4}
    return net.node("com.microsoft.MatMulNBits", x, weights, steps, **sizes)


def floats(net, rng, x, columns):
    return net.MatMul(x, normal(rng, DEPTH, columns))


@pytest.mark.parametrize("product", [floats, four_bit])
def test_a_gate_reads_the_other_product_in_place(product):
    rng = np.random.default_rng(1)
    net, x, more = rows(lambda *s: normal(rng, *s))
    y = net.Mul(net.Relu(product(net, rng, x, 70)), product(net, rng, x, 70))
    check(net, y, "matmul", *more, tolerance=2e-5)
    assert products(net, y) == 1


@pytest.mark.parametrize("use", ["reversed", "one column", "range"])
def test_a_product_that_needs_all_of_another_waits(use):
    rng = np.random.default_rng(2)
    net, x, more = rows(lambda *s: normal(rng, *s))
    first = floats(net, rng, x, 64)
    if use == "reversed":
        other = net.Slice(first, [-1], [-65], [1], [-1])
    elif use == "one column":
        other = net.Slice(first, [63], [64], [1])
    else:
        other = net.node("DynamicQuantizeLinear", first, outputs=3)[1]
    y = net.Mul(other, floats(net, rng, x, 64))
    check(net, y, "matmul", *more[:-1], on=[HOST], tolerance=2e-5)
    assert products(net, y) == 2
