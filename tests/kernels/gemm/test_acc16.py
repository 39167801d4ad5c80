"""AVX2 sums in 16 bits where it has a proof. These inputs lie at the edges of that proof."""

import numpy as np
import pytest
from support.fences import fenced
from support.kernels import check
from support.nets import Net
from support.targets import EVERY_TARGET

DEPTH, COLUMNS = 576, 19


@pytest.fixture(params=["fed", "absent", "for each row"])
def multiply(request):
    """Return a function that checks one product, with the zero point given in one of its ways."""
    net, way = Net(), request.param
    operands = [net.input(np.zeros((2, DEPTH), np.uint8), "m")]
    operands.append(net.input(np.zeros((DEPTH, COLUMNS), np.int8)))
    if way != "absent":
        operands.append(net.input(np.zeros(2 if way == "for each row" else (), np.uint8), "m"))

    def checked(centred, w, zero_point):
        zero_point = 0 if way == "absent" else zero_point
        if way == "for each row":
            zero_point = (zero_point + 37 * np.arange(len(centred))) % 256
        shift = np.reshape(zero_point, (-1, 1))
        x, w = np.clip(centred + shift, 0, 255), np.broadcast_to(w, (DEPTH, COLUMNS))
        feeds = [x.astype(np.uint8), w.astype(np.int8), np.asarray(zero_point, np.uint8)]
        np.testing.assert_array_equal(program.run(feeds[: len(operands)])[0], (x - shift) @ w)

    with fenced(EVERY_TARGET["avx2"], after=True):
        program = net.program(net.MatMulInteger(*operands))
        yield checked


@pytest.mark.parametrize("quads", [1, 2, 4, 8, 16, 24, 128, 144])
def test_parallel_vectors_on_each_side_of_overflow(multiply, quads):
    """Cauchy-Schwarz is tight for these, and a lane of a run sums two products for each quad."""
    for weight in (-128, 127, 64, -33, 16, 1):
        edge = min(255, 32768 // (2 * quads * abs(weight)))
        for size in (edge - 1, edge, edge + 1):
            for sign, zero_point in ((1, 0), (1, 128), (-1, 128), (-1, 255)):
                multiply(np.full((7, DEPTH), sign * size), weight, zero_point)


def test_one_heavy_run_among_light_ones(multiply):
    rng = np.random.default_rng(0)
    for quads in (2, 4, 8, 16):
        for first in range(0, 128, 4 * quads):
            for pair in (0, 2):
                places = first + pair + (4 * np.arange(quads)[:, None] + [0, 1]).ravel()
                x, w = np.zeros((7, DEPTH), int), rng.integers(-1, 2, (DEPTH, COLUMNS))
                w[places, rng.integers(COLUMNS)] = -128
                x[rng.integers(7), places] = -(-32769 // (2 * quads * 128))
                multiply(x, w, int(rng.choice([0, 20, 128])))


def test_pairs_on_each_side_of_saturation(multiply):
    """One column's pairs add up to `total`, and a few neighbouring inputs are both near its cap."""
    rng = np.random.default_rng(3)
    for total in (128, 129, 160, 200, 254, -128, -129, -256):
        w = rng.integers(-3, 4, (DEPTH, COLUMNS))
        w[:, 5] = np.resize([total // 2, total - total // 2], DEPTH)
        for zero_point in (0, 64, 128, 200):
            x = np.zeros((7, DEPTH), int)
            x[3, ::4] = x[3, 1::4] = np.arange(DEPTH // 4) * (np.arange(DEPTH // 4) % 3 > 0)
            multiply(x, w, zero_point)


def test_every_zero_point(multiply):
    rng = np.random.default_rng(1)
    for zero_point in range(256):
        spread = rng.choice([3, 20, 40, 200])
        w = rng.normal(0, rng.choice([10, 50, 500]), (DEPTH, COLUMNS)).clip(-128, 127).astype(int)
        multiply(rng.normal(0, spread, (8, DEPTH)).astype(int), w, zero_point)


def test_from_no_outliers_to_many(multiply):
    rng = np.random.default_rng(2)
    for rows in (1, 6):
        room = rows * DEPTH // 24
        for count in (0, 1, room - 1, room, room + 1, 2 * room, rows * DEPTH):
            for zero_point, far in ((0, 255), (255, -255), (128, -128), (128, 64), (128, -65)):
                x = np.zeros(rows * DEPTH, int)
                x[rng.permutation(x.size)[:count]] = far
                multiply(x.reshape(rows, DEPTH), rng.choice([-128, 127], COLUMNS), zero_point)


def test_a_convolution_of_one_pixel_is_centred():
    """Convolutions have no code for a tile of one row, so this takes the runs of a taller one."""
    rng, net = np.random.default_rng(0), Net()
    x = net.input(rng.integers(125, 132, (1, 64, 1, 1), np.uint8))
    y = net.ConvInteger(x, rng.integers(-127, 128, (16, 64, 1, 1), np.int8), np.uint8(128))
    check(net, y, "conv", on=["avx2"])
