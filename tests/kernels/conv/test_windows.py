"""Convolutions and pools."""

import numpy as np
import pytest
from support.kernels import HOST, TWO_TARGETS, check
from support.nets import Net, normal, scales, whole_range
from support.targets import EVERY_TARGET

U8, I8, F32 = np.uint8, np.int8, np.float32
# The weights' shape, and the attributes.
DENSE = {
    "padded": ((20, 5, 3, 3), {"pads": [1, 1, 1, 1]}),
    "uneven": ((3, 3, 2, 5), {"pads": [0, 3, 2, 1], "strides": [2, 3], "dilations": [3, 1]}),
    "pointwise": ((33, 16, 1, 1), {"strides": [2, 2]}),
    "only padding": ((2, 4, 1, 1), {"pads": [2, 0, 0, 2]}),
    "grouped": ((6, 3, 3, 3), {"group": 3, "auto_pad": "SAME_LOWER", "strides": [2, 1]}),
    "multiplied": ((8, 1, 3, 3), {"group": 4, "auto_pad": "SAME_UPPER", "dilations": [1, 1]}),
    "one axis": ((17, 6, 11), {"pads": [9, 12], "dilations": [2]}),
    "three axes": ((4, 2, 2, 3, 2), {"pads": [1, 1, 0, 0, 1, 1], "strides": [1, 2, 1]}),
}
DEPTHWISE = {
    "padded": ((70, 1, 3, 3), {"pads": [1, 1, 1, 1]}),
    "uneven": ((19, 1, 2, 5), {"pads": [0, 3, 2, 1], "strides": [3, 2], "dilations": [2, 1]}),
    "large": ((3, 1, 9, 9), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    "one axis": ((32, 1, 31), {"pads": [30, 0]}),
}
IMAGES = {1: [(2, 9), (1, 4), (3, 130), (0, 8)], 3: [(2, 3, 4, 5), (1, 1, 1, 1), (1, 6, 9, 7)]}
IMAGES[2] = [(2, 7, 9), (1, 2, 1), (1, 37, 5), (3, 4, 61), (0, 5, 5)]


def images(draw, channels, axes):
    """Return the net, its input with a symbol for each size, and more feeds."""
    first, *rest = (draw(n, channels, *sizes) for n, *sizes in IMAGES[axes])
    net = Net()
    return net, net.input(first, "n _ a b c"), [[x] for x in rest]


def integer_convolution(kind, shape, attributes, left, right, on=TWO_TARGETS):
    rng, channels = np.random.default_rng(0), shape[1] * attributes.get("group", 1)
    net, x, more = images(lambda *s: whole_range(rng, left, *s), channels, len(shape) - 2)
    points = left(77), whole_range(rng, right, shape[0])
    y = net.ConvInteger(x, whole_range(rng, right, *shape), *points, **attributes)
    check(net, y, kind, *more, on=on)


def float_convolution(kind, shape, attributes):
    rng, channels = np.random.default_rng(1), shape[1] * attributes.get("group", 1)
    net, x, more = images(lambda *s: normal(rng, *s), channels, len(shape) - 2)
    y = net.Conv(x, normal(rng, *shape), normal(rng, shape[0]), **attributes)
    check(net, y, kind, *more, on=[HOST], tolerance=1e-5)


@pytest.mark.parametrize("name", DENSE)
def test_dense(name):
    number = list(DENSE).index(name)
    integer_convolution("conv", *DENSE[name], (U8, I8)[number % 2], (I8, U8)[number // 2 % 2])
    float_convolution("conv", *DENSE[name])


@pytest.mark.parametrize(
    ("shape", "attributes", "dtype", "on"),
    [
        ((150, 1, 3, 3), {"pads": [1, 1, 1, 1]}, U8, EVERY_TARGET),
        (
            (80, 1, 5, 2),
            {"pads": [4, 3, 5, 1], "strides": [3, 2], "dilations": [2, 3]},
            I8,
            TWO_TARGETS,
        ),
        ((96, 1, 5, 5), {"pads": [2, 2, 2, 2], "strides": [2, 2]}, U8, ["avx512vnni", "avxvnni"]),
        ((24, 1, 7, 3), {"pads": [3, 1, 3, 1]}, I8, ["avx512vnni", "neondot"]),
        ((3, 1, 8, 7), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}, U8, TWO_TARGETS),
    ],
)
def test_depthwise_with_weights_that_fit_a_dot_product(shape, attributes, dtype, on):
    rng = np.random.default_rng(2)
    net, x, more = images(lambda *s: whole_range(rng, dtype, *s), shape[0], 2)
    y = net.ConvInteger(x, whole_range(rng, I8, *shape), dtype(77), group=shape[0], **attributes)
    check(net, y, "depthwise", *more, on=on)


@pytest.mark.parametrize("seed", range(6))
def test_depthwise_in_pairs_of_words(seed):
    """Each height of window, with weights whose zero points take them beyond int8."""
    rng, channels = np.random.default_rng(seed), (3, 16, 21, 64, 80, 131)[seed]
    left, right, shape = (U8, I8)[seed % 2], (I8, U8)[seed % 3 % 2], (3 + seed, rng.integers(2, 8))
    net, x, more = images(lambda *s: whole_range(rng, left, *s), channels, 2)
    w, points = whole_range(rng, right, channels, 1, *shape), whole_range(rng, right, channels)
    strides, dilations = rng.integers(1, 3, (2, 2)).tolist()
    attributes = {"strides": strides, "dilations": dilations, "pads": [9, 5, 6, 7]}
    y = net.ConvInteger(x, w, left(101), points, group=channels, **attributes)
    check(net, y, "depthwise", *more, on=["avx2"])


@pytest.mark.parametrize("name", DEPTHWISE)
def test_depthwise(name):
    number, (shape, attributes) = list(DEPTHWISE).index(name), DEPTHWISE[name]
    attributes = {**attributes, "group": shape[0]}
    on = TWO_TARGETS if number else EVERY_TARGET
    integer_convolution(
        "depthwise", shape, attributes, (U8, I8)[number % 2], (I8, U8)[number // 2], on
    )
    float_convolution("depthwise", shape, attributes)


@pytest.mark.parametrize("dilations", [[1, 1], [2, 3]])
def test_windows_that_are_read_where_they_lie(dilations):
    rng, attributes = np.random.default_rng(2), {"pads": [2, 1, 0, 3], "strides": [2, 1]}
    net, x, more = images(lambda *s: whole_range(rng, U8, *s), 36, 2)
    w = whole_range(rng, I8, 20, 36, 2, 2)
    y = net.ConvInteger(x, w, U8(77), dilations=dilations, **attributes)
    check(net, y, "conv", *more, on=["avx512vnni", "avxvnni"])


@pytest.mark.parametrize("bias", [2**24 - 9 * 255 * 255 - 1, 2**24, -(2**24) - 1, 2**31 - 1])
def test_a_depthwise_bias_on_each_side_of_what_floats_hold(bias):
    rng, net = np.random.default_rng(2), Net()
    x, w = net.input(whole_range(rng, U8, 1, 19, 5, 6)), whole_range(rng, I8, 19, 1, 3, 3)
    sums = net.ConvInteger(x, w, U8(3), group=19, pads=[1] * 4)
    biased = net.Add(sums, np.full((19, 1, 1), bias, np.int32))
    check(net, net.Cast(biased, to=1), "depthwise", on=[HOST])


@pytest.mark.parametrize("multiplier", [0.25, 0.26, 3e4])
def test_requantizing_saturates_beyond_int32(multiplier):
    net, one = Net(), F32(1)
    x, w = net.input(np.full((1, 2, 3, 20), 255, U8)), np.full((32, 2, 1, 1), 127, I8)
    bias = np.resize(np.int32([2**31 - 1, 2**20, -(2**31)]), 32)
    y = net.QLinearConv(x, one, U8(0), w, F32(multiplier), I8(0), one, U8(9), bias)
    check(net, y, "conv", on=EVERY_TARGET)


@pytest.mark.parametrize(("taps", "kind"), [(258, "depthwise"), (259, "conv")])
def test_the_longest_depthwise_sum_that_floats_hold(taps, kind):
    net = Net()
    x, w = net.input(np.full((1, 2, taps + 1), 255, U8)), np.full((2, 1, taps), 127, I8)
    check(net, net.ConvInteger(x, w, U8(0), I8(-128), group=2), kind, on=[HOST])


@pytest.mark.parametrize(("channels", "zero_point"), [(32, 0), (64, 131), (67, 255)])
def test_a_common_layer_at_the_ends_of_its_range(channels, zero_point):
    """Three by three with symmetric weights is the layer most likely to have a path of its own."""
    rng = np.random.default_rng(2)
    net, x, more = images(lambda *s: whole_range(rng, U8, *s), channels, 2)
    w = whole_range(rng, I8, 70, channels, 3, 3)
    w[0], w[1], w[2, :, ::2, ::2], w[2, :, 1], w[2, :, :, 1] = -128, 127, 127, -128, -128
    board = np.indices((1, channels, 18, 19))[2:].sum(0) % 2 * 255
    more += [[np.broadcast_to(fill, board.shape).astype(U8)] for fill in (0, 255, board)]
    more += [[rng.normal(zero_point, 9, (2, channels, 15, 14)).clip(0, 255).astype(U8)]]
    check(net, net.ConvInteger(x, w, U8(zero_point), pads=[1] * 4), "conv", *more)


@pytest.mark.parametrize(("channels", "columns"), [(16, 16), (33, 40), (96, 128)])
def test_winograd_with_one_group_of_patches_and_with_several(channels, columns):
    rng = np.random.default_rng(3)
    net, x, more = images(lambda *s: whole_range(rng, U8, *s), channels, 2)
    y = net.ConvInteger(x, whole_range(rng, I8, columns, channels, 3, 3), U8(9), pads=[1, 2, 1, 0])
    check(net, y, "conv", *more, on=["avx512vnni", "avxvnni" if channels > 16 else "avx512"])


@pytest.mark.parametrize(("channels", "size"), [(114, 128), (115, 128), (17, 227), (17, 228)])
def test_on_each_side_of_what_winograd_can_hold(channels, size):
    """Its sums must stay below 2**25, and its transformed weights within 16 bits."""
    net, full = Net(), np.full((1, channels, 19, 23), 255, U8)
    w = np.stack([np.full((channels, 3, 3), fill, U8) for fill in (size, 0)])
    y = net.ConvInteger(net.input(full), w, net.input(U8(0)), U8([0, size]), pads=[2, 0, 1, 1])
    check(net, y, "conv", [0 * full, np.array(255, U8)], on=["avx2", "avx512vnni"])


@pytest.mark.parametrize("group", [1, 2, 6])
def test_weights_that_are_fed(group):
    rng = np.random.default_rng(3)
    net, x, _ = images(lambda *s: whole_range(rng, U8, *s), 6, 2)
    rest = (whole_range(rng, U8, *shape) for shape in ((6, 6 // group, 3, 2), (), (6,)))
    y = net.ConvInteger(x, *map(net.input, rest), group=group, pads=[1, 0, 1, 1])
    check(net, y, "conv", on=[HOST])


@pytest.mark.parametrize("group", [1, 18])
def test_requantization_with_the_largest_biases(group):
    rng = np.random.default_rng(4)
    net, x, more = images(lambda *s: whole_range(rng, I8, *s), 18, 2)
    w, bias = whole_range(rng, I8, 18, 18 // group, 3, 3), whole_range(rng, np.int32, 18)
    bias[::2] >>= 18
    right, result = (w, scales(rng, 18), np.zeros(18, I8)), (F32(0.3), I8(-7))
    y = net.QLinearConv(x, F32(0.02), I8(5), *right, *result, bias, group=group, pads=[1] * 4)
    check(net, y, "conv" if group == 1 else "depthwise", *more)


POOLS = [
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
    {"kernel_shape": [2, 3], "strides": [3, 2], "pads": [0, 1, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 2], "dilations": [1, 2], "pads": [1, 1, 1, 1]},
    {"kernel_shape": [9], "strides": [4], "auto_pad": "SAME_LOWER"},
]


@pytest.mark.parametrize(("attributes", "dtype"), list(zip(POOLS, (U8, I8, F32, F32), strict=True)))
def test_max_pool(attributes, dtype):
    rng = np.random.default_rng(5)

    def draw(*shape):
        if dtype != F32:
            return whole_range(rng, dtype, *shape)
        return rng.choice(F32([-np.inf, np.inf, np.nan, *normal(rng, 60)]), shape)

    net, x, more = images(draw, 21, len(attributes["kernel_shape"]))
    check(net, net.MaxPool(x, **attributes), "pool", *more)


@pytest.mark.parametrize(("channels", "dtype"), [(64, U8), (120, I8), (96, U8), (64, F32)])
def test_max_pool_of_many_channels(channels, dtype):
    rng = np.random.default_rng(7)
    draw = lambda *s: normal(rng, *s) if dtype == F32 else whole_range(rng, dtype, *s)  # noqa: E731
    net, x, more = images(draw, channels, 2)
    real = net.Cast(net.MaxPool(x, **POOLS[0]), to=1)
    y, *_ = net.node("DynamicQuantizeLinear", net.Add(real, normal(rng, channels, 1, 1)), outputs=3)
    check(net, [y, net.MaxPool(x, kernel_shape=[6, 5], pads=[3, 2, 3, 2])], "pool", *more[:3])


@pytest.mark.parametrize("count_include_pad", [0, 1])
@pytest.mark.parametrize("attributes", POOLS)
def test_average_pool(attributes, count_include_pad):
    rng = np.random.default_rng(6)
    net, x, more = images(lambda *s: normal(rng, *s), 21, len(attributes["kernel_shape"]))
    y = net.AveragePool(x, count_include_pad=count_include_pad, **attributes)
    check(net, y, "pool", *more, on=[HOST], tolerance=2e-6)
