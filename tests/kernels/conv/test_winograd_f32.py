"""Float convolutions by minimal filtering."""

import numpy as np
import pytest
from support.kernels import HOST, TWO_TARGETS, check
from support.nets import Net, normal

from octavo.kernels.conv.minimal_filtering import Filtering

F32 = np.float32


@pytest.mark.parametrize("taps", range(1, 12))
def test_the_terms_add_up_to_the_plain_sums_and_read_only_their_own_windows(taps):
    filtering = Filtering(taps, paired=True)
    for output, combination in enumerate(filtering.results):
        factors = np.zeros((filtering.inputs, taps))
        for plane, sign in combination.items():
            for inputs, weights in filtering.planes[plane]:
                assert all(output <= i < output + taps for i in inputs)
                for i, x in inputs.items():
                    factors[i, list(weights)] += sign * x * np.array([*weights.values()])
        np.testing.assert_array_equal(factors, np.eye(filtering.inputs, taps, -output))


def uses_winograd(net, y):
    constants = net.program(y).select(net.feeds)[0].executor.plan.constants
    return any(x.producer and x.producer.op == "octavo.PackFloatWinograd" for x in constants)


@pytest.mark.parametrize(
    ("shape", "attributes", "on"),
    [
        ((70, 32, 3, 3), {"pads": [1, 1, 1, 1]}, TWO_TARGETS),
        ((48, 37, 2, 5), {"pads": [0, 3, 2, 1], "dilations": [3, 2]}, [HOST]),
        ((64, 48, 3, 3), {"pads": [2, 0, 0, 1], "strides": [2, 1]}, [HOST]),
        ((64, 64, 7), {"pads": [9, 12], "dilations": [5]}, [HOST]),
    ],
)
def test_any_size_with_a_residual(shape, attributes, on):
    rng, net = np.random.default_rng(0), Net()
    sizes = [(2, 17, 19), (1, 4, 5), (3, 37, 12), (0, 5, 5)]
    first, *rest = (normal(rng, n, shape[1], *image[4 - len(shape) :]) for n, *image in sizes)
    rest = [x for x in rest if len(shape) == 4 or x.shape[-1] >= 10]
    x = net.input(first, "n _ a b")
    y, other = (net.Conv(x, normal(rng, *shape), normal(rng, shape[0]), **attributes) for _ in "ab")
    result = net.Relu(net.Add(y, other))
    assert uses_winograd(net, result)
    check(net, result, "conv", *([x] for x in rest), on=on, tolerance=1e-5)


@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan, 3e38, 1e30])
def test_an_odd_input_reaches_only_its_own_windows_and_as_the_plain_sum_has_it(odd):
    rng, net = np.random.default_rng(1), Net()
    image, w = normal(rng, 1, 32, 12, 13), normal(rng, 40, 32, 3, 3) / 100
    image[0, 5, 4, 6], image[0, 5, 4, 8], image[0, 31, 11, 0] = odd, -odd, odd
    y = net.Conv(net.input(image, "n _ a b"), w, pads=[1] * 4)
    assert uses_winograd(net, y)
    (got,), (wanted,) = net.program(y).run(net.feeds), net.unfused([y], net.feeds)
    is_ordinary = np.abs(wanted) < 1e3
    assert 0.7 < is_ordinary.mean() < 1
    np.testing.assert_allclose(got[is_ordinary], wanted[is_ordinary], atol=2e-6)
    np.testing.assert_allclose(got, wanted, atol=1e-7 * abs(odd) if np.isfinite(odd) else 1)


def test_a_block_of_patches_past_the_edge_writes_nothing():
    """There is one row of output, and three of patches: one for each of three threads."""
    rng, net = np.random.default_rng(2), Net()
    x = net.input(normal(rng, 1, 64, 10, 4), "n _ a b")
    y = net.Transpose(net.Conv(x, normal(rng, 32, 64, 4, 1), dilations=[3, 1]), perm=[0, 2, 3, 1])
    assert uses_winograd(net, y)
    check(net, y, "conv", on=[HOST], tolerance=1e-5)
