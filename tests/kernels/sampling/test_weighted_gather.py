"""Resize, GridSample and DeformConv, in each layout that the kernel treats apart."""

import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, normal

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("shape", "sizes", "attributes"),
    [
        ((2, 3, 45, 70), [2, 3, 9, 19], {"mode": "linear"}),
        ((1, 2, 45, 70), [1, 2, 20, 11], {"mode": "cubic", "antialias": 1}),
        ((1, 19, 5, 6), [1, 19, 17, 9], {"mode": "cubic", "exclude_outside": 1}),
        ((1, 30, 41, 3), [1, 8, 7, 3], {"mode": "linear"}),
    ],
)
def test_resize(shape, sizes, attributes):
    net = Net()
    y = net.Resize(net.input(normal(RNG, *shape)), None, None, sizes, **attributes)
    check(net, y, "sample")


def test_antialiasing_bytes_of_any_size():
    def image(*size):
        return RNG.integers(0, 256, (1, *size, 3), np.uint8)

    net = Net()
    x = net.input(image(50, 61), "_ h w")
    y = net.Resize(x, None, None, [1, 7, 18, 3], mode="linear", antialias=1)
    check(net, y, "sample", [image(1, 1)], [image(3, 200)], on=[HOST])


@pytest.mark.parametrize(
    ("channels", "mode", "padding_mode"),
    [(3, "linear", "zeros"), (21, "cubic", "reflection"), (2, "nearest", "border")],
)
def test_grid_sample_stays_inside_the_image(channels, mode, padding_mode):
    net, grid = Net(), normal(RNG, 2, 5, 7, 2)
    grid[0, 0, :, 0] = [np.nan, np.inf, -np.inf, 1e30, -1e30, 1, -1]
    x = net.input(normal(RNG, 2, channels, 6, 4), "n _ h w")
    y = net.GridSample(x, net.input(grid, "n a b"), mode=mode, padding_mode=padding_mode)
    check(net, y, "gather" if mode == "nearest" else "sample", on=[HOST])


def test_a_pixel_of_no_weight_spreads_no_nan():
    net, x = Net(), np.float32([[[[1, np.nan], [np.inf, 2]]]])
    grid = np.float32([[[[-1, -1], [1, 1], [9, -1]]]])
    (y,) = check(net, net.GridSample(net.input(x), grid, align_corners=1), "sample", on=[HOST])
    assert y.ravel().tolist() == [1, 2, 0]


def test_deformable_convolution():
    net = Net()
    x, offsets = net.input(normal(RNG, 1, 32, 5, 6)), net.input(normal(RNG, 1, 16, 4, 5))
    y = net.DeformConv(x, normal(RNG, 6, 32, 2, 2), offsets, offset_group=2)
    check(net, y, "sample", on=[HOST], tolerance=1e-5)
