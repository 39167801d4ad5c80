"""Matrix products: 8-bit, float32 and 4-bit."""

import itertools

import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, normal, scales, whole_range
from support.targets import EVERY_TARGET

U8, I8 = np.uint8, np.int8
PAIRINGS = list(itertools.product((U8, I8), repeat=2))
# Rows, depth and columns, on each side of a tile, a quad, a stretch, a panel and a block of rows.
SIZES = [
    *[(1, 1, 1), (2, 3, 15), (3, 4, 16), (4, 31, 33), (5, 32, 48), (6, 33, 64), (9, 65, 65)],
    *[(13, 7, 130), (97, 130, 17), (200, 5, 3), (25, 3000, 5), (0, 5, 3), (5, 0, 3), (5, 3, 0)],
]


@pytest.mark.parametrize(("left", "right"), PAIRINGS)
def test_operands_and_zero_points_that_are_all_fed(left, right):
    rng, net = np.random.default_rng(0), Net()

    def feeds(m, k, n):
        shapes = ((m, k), (k, n), (m,), (n,))
        return [whole_range(rng, d, *s) for d, s in zip((left, right) * 2, shapes, strict=True)]

    y = net.MatMulInteger(*map(net.input, feeds(7, 9, 11), ("m k", "k n", "m", "n")))
    check(net, y, "matmul", *(feeds(*size) for size in SIZES), on=EVERY_TARGET)


@pytest.mark.parametrize("spread", [2, 30, 300])
def test_every_depth(spread):
    rng, net = np.random.default_rng(8), Net()

    def feeds(depth):
        x = rng.normal(100, spread, (15, depth)).clip(0, 255).astype(U8)
        return [x, whole_range(rng, I8, depth, 5)]

    y = net.MatMulInteger(*map(net.input, feeds(9), ("m k", "k n")), U8(100))
    check(net, y, "matmul", *map(feeds, range(100)), on=["avx2", "avx512vnni"])


@pytest.mark.parametrize(
    ("left", "right", "zero_point", "weight_zero_point", "depth", "columns"),
    [
        (U8, I8, None, None, 64, 64),
        (U8, U8, 0, 128, 37, 83),
        (I8, I8, -128, 3, 130, 1),
        (I8, U8, None, None, 5, 40),
        (I8, I8, 127, "each", 96, 20),
    ],
)
def test_constant_weights(left, right, zero_point, weight_zero_point, depth, columns):
    rng, net = np.random.default_rng(1), Net()
    if weight_zero_point == "each":
        weight_zero_point = whole_range(rng, right, columns)
    y = net.MatMulInteger(
        net.input(whole_range(rng, left, 7, depth), "m"),
        whole_range(rng, right, depth, columns),
        None if zero_point is None else left(zero_point),
        None if weight_zero_point is None else right(weight_zero_point),
    )
    more = ([whole_range(rng, left, m, depth)] for m in (*range(14), 97, 200))
    check(net, y, "matmul", *more, on=EVERY_TARGET)


def test_a_sum_beyond_32_bits_wraps():
    net, depth = Net(), 40_000
    x, w = np.full((2, depth), 255, U8), np.full((depth, 3), -128, I8)
    y = net.MatMulInteger(net.input(x), w, U8(0), I8(127))
    (result,) = check(net, y, "matmul")
    assert (result == 2**32 - depth * 255 * 255).all()


@pytest.mark.parametrize(
    ("a", "b", "a_point", "b_point"),
    [
        ((2, 3, 5, 7), (2, 3, 7, 18), (2, 3, 5, 1), (2, 3, 1, 18)),
        ((2, 1, 5, 7), (3, 7, 18), (), (18,)),
        ((5, 7), (2, 1, 7, 18), (5,), ()),
        ((2, 3, 5, 7), (7, 18), (2, 3, 5, 1), (1,)),
        ((7,), (2, 7, 18), (), ()),
        ((2, 5, 7), (7,), (), ()),
    ],
)
def test_batches_broadcast(a, b, a_point, b_point):
    rng, net = np.random.default_rng(2), Net()
    x, w, zx, zw = (whole_range(rng, U8, *shape) for shape in (a, b, a_point, b_point))
    fed = net.MatMulInteger(*map(net.input, (x, w, zx, zw)))
    check(net, [fed, net.MatMulInteger(net.inputs[0], w, zx, zw)], "matmul", on=[HOST])


@pytest.mark.parametrize("dtype", [U8, I8])
def test_a_quantizer_for_each_column_in_the_epilogue(dtype):
    rng, net = np.random.default_rng(7), Net()
    x = np.float32([0, 0.5, 1.5, -1, 0.01, 7, 300, -1e4, 3e9, -3e9, np.inf, -np.inf, np.nan])
    y = net.MatMul(net.input(x[:, None], "m"), np.arange(1, 113, dtype=np.float32)[None])
    q = net.QuantizeLinear(y, np.ones(112, np.float32), whole_range(rng, dtype, 112), axis=1)
    check(net, q, "matmul", on=EVERY_TARGET)


def test_requantization_with_a_scale_for_each_column():
    rng, net = np.random.default_rng(3), Net()
    x, w = net.input(whole_range(rng, U8, 9, 40), "m"), whole_range(rng, I8, 40, 37)
    right = (w, scales(rng, 37), np.zeros(37, I8))
    y = net.QLinearMatMul(x, np.float32(0.02), U8(120), *right, np.float32(0.2), U8(100))
    result, _ = check(net, y, "matmul", [whole_range(rng, U8, 50, 40)], on=EVERY_TARGET)
    assert {0, 255} < set(result.flat)


def test_floats_that_are_fed():
    rng, net = np.random.default_rng(4), Net()
    y = net.MatMul(net.input(normal(rng, 7, 9), "m k"), net.input(normal(rng, 9, 11), "k n"))
    more = [[normal(rng, m, k), normal(rng, k, n)] for m, k, n in SIZES]
    more.append([np.float32([[np.inf, 1], [np.nan, 1], [1, 1]]), np.float32([[1, 0], [1, 1]])])
    check(net, y, "matmul", *more, on=EVERY_TARGET, tolerance=2e-5)


def test_transposed_floats_with_an_epilogue():
    rng, net = np.random.default_rng(5), Net()
    x, residual = net.input(normal(rng, 19, 7), "_ m"), net.input(normal(rng, 7, 35), "m")
    y = net.Gemm(x, normal(rng, 35, 19), normal(rng, 35), transA=1, transB=1, alpha=0.5)
    more = ([normal(rng, 19, m), normal(rng, m, 35)] for m in (0, 1, 100))
    check(net, net.Relu(net.Add(y, residual)), "matmul", *more, tolerance=1e-5)


@pytest.mark.parametrize("accuracy_level", [0, 4])
@pytest.mark.parametrize(
    ("block", "depth", "columns", "shifted", "on"),
    [
        (16, 40, 1, True, [HOST, "avx512vnni"]),
        (32, 75, 37, False, EVERY_TARGET),
        (64, 192, 16, True, [HOST, "i8mm", "neondot"]),
        (128, 130, 70, True, [HOST, "avx512vnni"]),
        (256, 7, 20, False, [HOST, "i8mm"]),
    ],
)
def test_four_bit_weights(block, depth, columns, shifted, on, accuracy_level):
    rng, net, blocks = np.random.default_rng(6), Net(), -(-depth // block)
    steps = scales(rng, columns, blocks) * rng.choice(np.float32([-1, 1]), (columns, blocks))
    if block == 64:  # As from a bfloat16 checkpoint.
        steps = (steps.view(np.uint32) & 0xFFFF0000).view(np.float32)
    weights = whole_range(rng, U8, columns, blocks, block // 2)
    weights[0] = 255
    y = net.node(
        "com.microsoft.MatMulNBits",
        net.input(normal(rng, 7, depth), "m"),
        weights,
        steps,
        whole_range(rng, U8, columns, -(-blocks // 2)) if shifted else None,
        None,
        normal(rng, columns),
        **{"K": depth, "N": columns, "block_size": block, "accuracy_level": accuracy_level},
    )
    more = [[normal(rng, m, depth)] for m in (0, 1, 2, 3, 5, 13, 14, 100)]
    more += [[np.full((3, depth), fill, np.float32)] for fill in (0, 1, -1, 1e-42, 1e20, np.nan)]
    check(net, y, "matmul", *more, on=on, tolerance=2e-4 if columns == 1 else 2e-5)
