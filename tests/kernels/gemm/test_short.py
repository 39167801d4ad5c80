"""Products with a short K, whose tiles go straight through the epilogue."""

import os

import numpy as np
import pytest
from support.kernels import HOST, TWO_TARGETS, check
from support.nets import Net, normal, scales, whole_range
from support.targets import EVERY_TARGET

from octavo.jit import targets
from octavo.kernels.gemm.short import ShortGemm

U8, I8, F32 = np.uint8, np.int8, np.float32
WITH_DOTS = ["avx512vnni", "avxvnni", "neondot"]


@pytest.fixture(autouse=True)
def is_used(monkeypatch):
    made, real = [], ShortGemm.of
    monkeypatch.setattr(ShortGemm, "of", lambda *given: made.append(given) or real(*given))
    yield
    # Emulation runs every check on one target, where bytes may take the usual GEMM.
    assert made or ("HOST_RESULTS" in os.environ and targets.current().name not in WITH_DOTS)


@pytest.mark.parametrize(
    ("depth", "columns", "dtype", "on"),
    [
        (24, 144, U8, EVERY_TARGET),
        (16, 96, I8, WITH_DOTS),
        (27, 5, U8, WITH_DOTS),
        (7, 24, I8, ["avx512vnni"]),
        (96, 333, U8, ["avx512vnni"]),
    ],
)
def test_bytes_with_a_residual(depth, columns, dtype, on):
    rng, net = np.random.default_rng(depth), Net()

    def feeds(rows):
        return [whole_range(rng, dtype, rows, depth), whole_range(rng, U8, rows, columns)]

    x, other = (net.input(array, "m") for array in feeds(37))
    right = whole_range(rng, I8, depth, columns), scales(rng, columns), np.zeros(columns, I8)
    y = net.QLinearMatMul(x, F32(0.02), dtype(77), *right, F32(0.3), dtype(5))
    sums = net.Add(net.DequantizeLinear(y, F32(0.3), dtype(5)), net.DequantizeLinear(other, F32(1)))
    result = net.QuantizeLinear(sums, F32(1.3), U8(9))
    check(net, result, "matmul", *map(feeds, (0, 1, 8, 9, 1100)), on=on)


@pytest.mark.parametrize(("dtype", "points"), [(U8, ()), (I8, (70,))])
def test_weights_with_zero_points(dtype, points):
    rng, net = np.random.default_rng(0), Net()
    x = net.input(whole_range(rng, dtype, 33, 21), "m")
    right = whole_range(rng, U8, 21, 70), dtype(100), whole_range(rng, U8, *points)
    more = ([whole_range(rng, dtype, rows, 21)] for rows in (1, 17, 18, 19, 700))
    check(net, net.MatMulInteger(x, *right), "matmul", *more, on=WITH_DOTS)


@pytest.mark.parametrize(("depth", "columns"), [(1, 16), (24, 83), (40, 32)])
def test_floats_whose_range_is_observed(depth, columns):
    rng, net = np.random.default_rng(depth), Net()
    x = net.input(normal(rng, 2, 35, depth), "n m")
    y = net.MatMul(x, normal(rng, depth, columns))
    scale = net.node("DynamicQuantizeLinear", y, outputs=3)[1]
    more = [normal(rng, 1, 1, depth)], [normal(rng, 3, 300, depth)]
    check(net, [y, scale], "matmul", *more, on=TWO_TARGETS, tolerance=1e-5)


@pytest.mark.parametrize("width", [1, 2, 3, 18, 40])
def test_runs_of_whole_windows_between_padded_ones(width):
    rng, net = np.random.default_rng(width), Net()
    x = net.input(whole_range(rng, U8, 2, 3, 7, width), "n _ h w")
    w = whole_range(rng, I8, 32, 3, 3, 3)
    y = net.ConvInteger(x, w, net.input(U8(114)), pads=[1, 2, 0, 1], strides=[1, 2])
    check(net, y, "conv", on=[HOST, "avx512vnni"])
