"""Functions of one byte become tables, and widening waits for its reader."""

import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, scales, step_kinds, whole_range
from support.targets import EVERY_TARGET, choosing


def rounded(net, x, scale, zero_point):
    parameters = np.float32(scale), zero_point
    return net.DequantizeLinear(net.QuantizeLinear(x, *parameters), *parameters)


def silu(net, x, dtype):
    real = net.DequantizeLinear(x, np.float32(0.05), dtype(100))
    gate = rounded(net, net.Sigmoid(real), 1 / 255, dtype(np.iinfo(dtype).min))
    return net.QuantizeLinear(net.Mul(real, gate), np.float32(0.03), dtype(9))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_chain_of_roundings_is_one_exact_table(dtype):
    rng, net = np.random.default_rng(0), Net()
    y = silu(net, net.input(np.arange(256).astype(dtype), "n"), dtype)
    more = [[whole_range(rng, dtype, n)] for n in (0, 1, 63, 65, 40_001)]
    check(net, y, "table", *more, on=(HOST, "generic"))
    assert step_kinds(net.program(y), net.feeds) == ["table"]


def test_strided_operands():
    net = Net()
    x = net.input(whole_range(np.random.default_rng(1), np.uint8, 5, 9, 30), "a b")
    part = net.Transpose(net.Slice(x, [1], [30], [2], [3]), perm=[2, 0, 1])
    check(net, net.Concat(silu(net, part, np.uint8), part, axis=1), "table", on=[HOST])


def test_a_table_between_convolutions_needs_no_copy():
    rng, net = np.random.default_rng(2), Net()

    def convolved(x):
        inputs = x, np.float32(0.1), np.uint8(3), whole_range(rng, np.int8, 16, 16, 1, 1)
        return net.QLinearConv(*inputs, np.float32(0.01), np.int8(0), np.float32(1), np.uint8(99))

    x = net.Transpose(net.input(whole_range(rng, np.uint8, 1, 9, 9, 16)), perm=[0, 3, 1, 2])
    y = net.Transpose(convolved(silu(net, convolved(x), np.uint8)), perm=[0, 2, 3, 1])
    with choosing(EVERY_TARGET["avx2"]):
        assert step_kinds(net.program(y), net.feeds) == ["conv", "table", "conv"]


def test_what_is_not_a_function_of_one_byte_is_computed():
    rng, net = np.random.default_rng(3), Net()
    a, b = (net.input(whole_range(rng, np.uint8, 7, 20)) for _ in range(2))
    two = net.Mul(*(net.DequantizeLinear(x, np.float32(1 / 32)) for x in (a, b)))
    by_column = net.DequantizeLinear(a, scales(rng, 20))
    for real in (two, by_column):
        y = net.QuantizeLinear(net.Sqrt(net.Sqrt(real)), np.float32(1 / 64))
        check(net, y, "elementwise", on=[HOST])


def test_a_divisor_that_could_be_zero_is_no_error():
    net = Net()
    x = net.input(np.arange(1, 99, dtype=np.uint8))
    y = net.Div(np.uint8(200), x)
    np.testing.assert_array_equal(net.program(y).run(net.feeds)[0], net[y])


def test_a_mean_over_an_image_reads_the_bytes():
    net = Net()
    x = net.input(whole_range(np.random.default_rng(4), np.uint8, 2, 20, 6, 7), "n _ h w")
    y = net.GlobalAveragePool(net.DequantizeLinear(x, np.float32(0.1), np.uint8(7)))
    check(net, y, "rows", on=[HOST], tolerance=1e-6)
    assert "elementwise" not in step_kinds(net.program(y), net.feeds)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((40, 8, 1, 1), {}), ((24, 1, 3, 3), {"group": 24}), ((70, 16, 3, 3), {"strides": [2, 1]})],
)
def test_a_convolution_looks_its_bytes_up_as_it_stores_them(shape, attributes):
    rng, net, one = np.random.default_rng(1), Net(), np.float32(1)
    x = net.input(whole_range(rng, np.uint8, 2, shape[1] * attributes.get("group", 1), 9, 8), "n")
    right = whole_range(rng, np.int8, *shape), one / 1024, np.int8(0)
    y = net.QLinearConv(x, one, np.uint8(128), *right, one, np.uint8(100), **attributes)
    real = net.DequantizeLinear(y, one / 16, np.uint8(100))
    result = net.QuantizeLinear(net.Mul(real, net.Sigmoid(real)), one / 32, np.int8(-100))
    kind = "depthwise" if "group" in attributes else "conv"
    check(net, result, kind, on=("avx512vnni", "avx2"))
    with choosing(EVERY_TARGET["avx512vnni"]):
        assert "table" not in step_kinds(net.program(result), net.feeds)
        assert "table" in step_kinds(net.program(result, y), net.feeds)
