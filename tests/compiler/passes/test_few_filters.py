"""A convolution with few filters gives its taps filters of their own."""

import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, normal, whole_range

# The weights' shape, the attributes, and how many filters the kernel then has.
CASES = [
    ((3, 32, 9, 9), {"pads": [4, 3, 2, 5]}, 27),
    ((1, 128, 3, 3), {"auto_pad": "SAME_LOWER"}, 9),
    ((2, 64, 2, 5), {"dilations": [1, 2], "pads": [0, 9, 1, 0]}, 10),
    ((1, 64, 7), {"pads": [3, 3]}, 7),
    ((1, 64, 1, 3, 5), {}, 15),
    ((3, 32, 5, 5), {"strides": [1, 2]}, 3),
    ((3, 3, 3, 3), {}, 3),
]


def filters_of(net, y):
    return next(step.shape[1] for step in net.steps(y) if step.kind == "conv")


def images(draw, shape):
    sizes = [(2, 11, 12), (1, 9, 37)]
    return [draw(n, shape[1], *[2, *rest][5 - len(shape) :]) for n, *rest in sizes]


@pytest.mark.parametrize(("shape", "attributes", "filters"), CASES)
def test_floats(shape, attributes, filters):
    rng, net = np.random.default_rng(0), Net()
    first, second = images(lambda *s: normal(rng, *s), shape)
    x = net.input(first, "n _ a b c")
    y = net.Tanh(net.Conv(x, normal(rng, *shape) / 40, normal(rng, shape[0]), **attributes))
    check(net, y, "conv", [second], on=[HOST], tolerance=1e-5)
    assert filters_of(net, y) == filters


@pytest.mark.parametrize("points", [(), (3,)])
def test_integers_are_exact(points):
    rng, net, shape = np.random.default_rng(1), Net(), (3, 32, 7, 7)
    first, second = images(lambda *s: whole_range(rng, np.uint8, *s), shape)
    x, w = net.input(first, "n _ a b"), whole_range(rng, np.int8, *shape)
    y = net.ConvInteger(x, w, np.uint8(9), whole_range(rng, np.int8, *points), pads=[3, 3, 3, 3])
    check(net, y, "conv", [second], on=[HOST])
    assert filters_of(net, y) == 21


def test_an_infinite_input_reaches_only_its_own_windows():
    rng, net = np.random.default_rng(2), Net()
    image = normal(rng, 1, 64, 8, 20)
    image[0, 3, 4, 9] = np.inf
    y = net.Conv(net.input(image), normal(rng, 1, 64, 3, 3))
    (result,) = net.program(y).run(net.feeds)
    assert np.isinf(result).sum() == (~np.isfinite(result)).sum() == 9
