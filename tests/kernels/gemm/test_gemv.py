"""One row has a tile of its own, and gives the bits that it would give among other rows."""

import numpy as np
import pytest
from support.kernels import TWO_TARGETS, assert_same_bits, check
from support.nets import Net, normal, scales, whole_range
from support.targets import EVERY_TARGET, choosing

U8, I8, DEPTH = np.uint8, np.int8, 72


def integers(net, rng, x, columns):
    q, _, zero_point = net.node("DynamicQuantizeLinear", x, outputs=3)
    return net.MatMulInteger(q, whole_range(rng, U8, DEPTH, columns), zero_point, U8(100))


def floats(net, rng, x, columns):
    return net.Relu(net.MatMul(x, normal(rng, DEPTH, columns)))


def four_bit(net, rng, x, columns, accuracy_level=4):
    weights, steps = whole_range(rng, U8, columns, 3, 16), scales(rng, columns, 3)
    sizes = {"K": DEPTH, "N": columns, "block_size": 32, "accuracy_level": accuracy_level}
    return net.node("com.microsoft.MatMulNBits", x, weights, steps, **sizes)


def weight_only(net, rng, x, columns):
    return four_bit(net, rng, x, columns, 0)


@pytest.mark.parametrize("product", [integers, floats, four_bit, weight_only])
@pytest.mark.parametrize("columns", [(256,), (259, 64, 69)])
def test_one_row(product, columns):
    def built(names):
        rng, net = np.random.default_rng(0), Net()
        x = net.input(normal(rng, 1, DEPTH), names)
        return net, [product(net, rng, x, n) for n in columns]

    single = check(*built(""), "matmul", tolerance=2e-5)
    net, outputs = built("m")
    with choosing(EVERY_TARGET[TWO_TARGETS[0]]):
        for got, want in zip(single, net.program(*outputs).run(net.feeds), strict=True):
            assert_same_bits(got, want)
