"""Products and convolutions that are large enough for AMX's tile registers."""

from unittest import mock

import numpy as np
import pytest
from support.kernels import check
from support.nets import Net, normal, scales, step_kinds, whole_range
from support.targets import EVERY_TARGET, choosing

from octavo.jit.targets import TARGETS
from octavo.kernels.gemm.driver import Gemm
from octavo.kernels.gemm.microkernel import Problem, Tile
from octavo.kernels.gemm.microkernels import choose_microkernel
from octavo.kernels.gemm.microkernels.amx import AmxMicrokernel, AmxTile
from octavo.kernels.gemm.microkernels.dot_i8 import DotMicrokernel

U8, I8 = np.uint8, np.int8
# On each side of every height of tile, alone and after a whole one, and of a block of rows.
ROWS = (0, 1, 2, 3, 4, 5, 16, 17, 32, 33, 36, 37, 48, 49, 65, 193)


@pytest.mark.parametrize(
    ("m", "n", "k", "kind"),
    [
        (5, 17, 64, AmxMicrokernel),
        (4, 999, 999, DotMicrokernel),
        (999, 16, 999, DotMicrokernel),
        (999, 999, 63, DotMicrokernel),
    ],
)
def test_small_products_keep_the_dot_product(m, n, k, kind):
    assert choose_microkernel(TARGETS["amx"], Problem(np.dtype(U8), m, n, k)) is kind


def check_on_tiles(net, outputs, kind, *more_feeds):
    """Return the results, and the tiles that the plan has."""
    with choosing(EVERY_TARGET["amx"]), mock.patch.object(Gemm, "of", wraps=Gemm.of) as planned:
        step_kinds(net.program(*outputs if isinstance(outputs, list) else [outputs]), net.feeds)
    tiles = [x for call in planned.call_args_list for x in call.args if isinstance(x, Tile)]
    assert any(isinstance(tile, AmxTile) for tile in tiles)
    return check(net, outputs, kind, *more_feeds, on=["amx"]), tiles


@pytest.mark.parametrize(
    ("left", "right", "zero_point", "weight_zero_point", "depth", "columns"),
    [
        (U8, I8, None, None, 128, 64),
        (U8, I8, 77, None, 65, 17),
        (I8, I8, None, None, 190, 40),
        (U8, U8, 200, 131, 64, 130),
        (I8, I8, -128, "each", 96, 100),
        (U8, I8, "each", None, 127, 96),
    ],
)
def test_every_height_and_kind_of_zero_point(
    left, right, zero_point, weight_zero_point, depth, columns
):
    rng, net = np.random.default_rng(0), Net()
    each_row = zero_point == "each"

    def feeds(m):
        return [whole_range(rng, left, m, depth), *[whole_range(rng, left, m)] * each_row]

    x, *points = (net.input(fed, "m") for fed in feeds(7))
    if weight_zero_point == "each":
        weight_zero_point = whole_range(rng, right, columns)
    y = net.MatMulInteger(
        x,
        whole_range(rng, right, depth, columns),
        *points or [None if zero_point is None else left(zero_point)],
        None if weight_zero_point is None else right(weight_zero_point),
    )
    check_on_tiles(net, y, "matmul", *map(feeds, ROWS))


def test_every_depth_of_weights_that_are_fed():
    """The last step of the last panel must read nothing beyond them."""
    rng, net = np.random.default_rng(1), Net()

    def feeds(depth):
        return [whole_range(rng, U8, 21, depth), whole_range(rng, I8, depth, 1 + depth % 70)]

    y = net.MatMulInteger(*map(net.input, feeds(9), ("m k", "k n")), U8(100))
    check_on_tiles(net, y, "matmul", *map(feeds, range(131)))


def test_a_sum_beyond_32_bits_wraps():
    net, depth = Net(), 70_000
    x, w = np.full((5, depth), 255, U8), np.full((depth, 17), -128, I8)
    (result,), _ = check_on_tiles(net, net.MatMulInteger(net.input(x), w), "matmul")
    assert (result == 2**32 - depth * 255 * 128).all()


def test_products_of_the_same_rows():
    rng, net = np.random.default_rng(2), Net()
    x = net.input(whole_range(rng, U8, 70, 100), "m")
    products = [net.MatMulInteger(x, whole_range(rng, I8, 100, n), U8(9)) for n in (192, 64, 64)]
    check_on_tiles(net, products, "matmul", [whole_range(rng, U8, 1, 100)])


def test_a_decoder_has_a_tile_for_one_row_too():
    rng, net = np.random.default_rng(4), Net()

    def feeds(m):
        return [whole_range(rng, U8, m, 72), normal(rng, 1, 2, 3, 8), normal(rng, 1, 2, m, 8)]

    x, past, new = map(net.input, feeds(40), ("m", "_ _ past", "_ _ m"))
    y = net.MatMulInteger(x, whole_range(rng, U8, 72, 256), U8(9), U8(100))
    _, tiles = check_on_tiles(net, [y, net.Concat(past, new, axis=2)], "matmul", feeds(1))
    assert min(tile.height for tile in tiles) == 1


@pytest.mark.parametrize(
    ("dtype", "shape", "attributes"),
    [
        (U8, (48, 32, 3, 3), {"pads": [1, 1, 1, 1]}),
        (I8, (40, 11, 3, 2), {"group": 2, "strides": [2, 1], "pads": [0, 3, 2, 1]}),
        (U8, (24, 144, 1, 1), {"strides": [2, 2]}),
    ],
)
def test_convolutions(dtype, shape, attributes):
    rng, net = np.random.default_rng(3), Net()
    filters, channels = shape[0], shape[1] * attributes.get("group", 1)
    x = net.input(whole_range(rng, dtype, 2, channels, 7, 9), "n _ h w")
    right = whole_range(rng, I8, *shape), scales(rng, filters), np.zeros(filters, I8)
    result = np.float32(0.3), dtype(100)
    y = net.QLinearConv(x, np.float32(0.02), dtype(77), *right, *result, **attributes)
    more = ([whole_range(rng, dtype, 1, channels, *size)] for size in ((2, 1), (15, 14)))
    check_on_tiles(net, y, "conv", *more)
