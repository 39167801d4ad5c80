"""Reductions, with vectors along the rows and across them."""

import numpy as np
import pytest
from support.kernels import HOST, TWO_TARGETS, check
from support.nets import Net, normal, whole_range
from support.targets import EVERY_TARGET

SHAPES = [(1, 1), (15, 16), (16, 17), (33, 2), (3, 5000), (700, 9), (0, 4), (4, 0)]


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax(axis):
    rng, net = np.random.default_rng(0), Net()
    y = net.Softmax(net.input(normal(rng, 5, 7), "m n"), axis=axis)
    extreme = np.float32(
        [[1e30, -1e30, 0], [-np.inf, 3, -np.inf], [np.nan, 1, -3e38], [88, 0, -88]]
    )
    more = [extreme, extreme.T, *(5 * normal(rng, *shape) for shape in SHAPES)]
    check(net, y, "rows", *([x] for x in more), on=EVERY_TARGET, tolerance=1e-5)


def test_layer_norm_with_a_residual_and_a_quantizer():
    rng, net = np.random.default_rng(1), Net()
    x, residual = (net.input(normal(rng, 5, 37), "m") for _ in range(2))
    y = net.LayerNormalization(net.Add(x, residual), *normal(rng, 2, 37))
    _, scale, _ = net.DynamicQuantizeLinear(y, outputs=3)
    more = [[normal(rng, m, 37), normal(rng, m, 37)] for m in (1, 300)]
    more.append([np.full((2, 37), 1024, np.float32)] * 2)
    check(net, [y, scale], "rows", *more, tolerance=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint64])
def test_integer_reductions_are_exact(dtype, axis):
    rng, net = np.random.default_rng(2), Net()
    x = net.input(whole_range(rng, dtype, 5, 7), "m n")
    names = ("ReduceMax", "ReduceMin", "ReduceSum")[: 2 if dtype().itemsize == 1 else 3]
    outputs = [net.node(name, x, [axis]) for name in names]
    more = ([whole_range(rng, dtype, *shape)] for shape in SHAPES)
    check(net, outputs, "rows", *more, on=TWO_TARGETS if dtype == np.int8 else [HOST])


@pytest.mark.parametrize("axes", [[0], [2], [0, 2], [0, 1, 2]])
def test_float_reductions(axes):
    rng, net = np.random.default_rng(3), Net()
    x = net.input(normal(rng, 3, 4, 5), "a b c")
    outputs = [net.node(name, x, axes, keepdims=0) for name in ("ReduceMean", "ReduceMax")]
    more = [normal(rng, *shape) + 3 for shape in ((1, 1, 1), (17, 2, 33), (2, 40, 1))]
    more.append(rng.choice(np.float32([np.nan, np.inf, -np.inf, *range(30)]), (4, 9, 3)))
    check(net, outputs, "rows", *([x] for x in more), on=[HOST], tolerance=2e-6)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 1), (1, 1)])
def test_fixed_sizes_that_are_degenerate(shape):
    net = Net()
    x = net.input(normal(np.random.default_rng(4), *shape))
    outputs = [net.ReduceSum(x, [1]), net.ReduceMax(x, [1]), net.Softmax(x)]
    check(net, outputs, "rows", on=[HOST])


@pytest.mark.parametrize("length", [5, 48, 197])
def test_short_rows_go_together_and_stay_apart(length):
    rng, net = np.random.default_rng(length), Net()
    first = normal(rng, 2, 9, length)
    first[0, 1, 0], first[1, 2] = np.nan, -np.inf
    x = net.input(first, "n m")
    outputs = [net.Softmax(net.Add(x, normal(rng, length))), net.ReduceSumSquare(x, np.array([2]))]
    more = ([normal(rng, *rows, length)] for rows in ((1, 1), (1, 3), (5, 101), (0, 2)))
    check(net, outputs, "rows", *more, tolerance=2e-6)


def test_rows_that_are_wanted_transposed_are_copied_afterwards():
    rng, net = np.random.default_rng(0), Net()
    y = net.Transpose(net.Softmax(net.input(normal(rng, 37, 40), "n")))
    check(net, y, "rows", on=[HOST], tolerance=1e-5)
    assert [step.kind for step in net.steps(y)] == ["rows", "copy"]
