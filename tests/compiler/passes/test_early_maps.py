"""Arithmetic after a movement joins the product before it."""

import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, normal, step_kinds, whole_range


def shuffled(rng, net, x):
    return net.DepthToSpace(net.Conv(x, normal(rng, 24, 8, 1, 1)), blocksize=2, mode="CRD")


def transposed(channels, size, pad):
    return lambda rng, net, x: net.ConvTranspose(
        x,
        normal(rng, 8, channels, size, size),
        normal(rng, channels),
        strides=[2, 2],
        pads=[pad] * 4,
    )


def joined(rng, net, x):
    return net.Concat(*(net.Conv(x, normal(rng, 6, 8, 1, 1)) for _ in range(2)), axis=2)


@pytest.mark.parametrize(
    "layer", [shuffled, transposed(6, 2, 0), transposed(6, 4, 1), transposed(32, 2, 0), joined]
)
def test_a_normalization_and_an_activation_are_the_epilogue(layer):
    rng, net = np.random.default_rng(0), Net()
    x = layer(rng, net, net.input(normal(rng, 2, 8, 5, 7), "n _ h w"))
    channels = net[x].shape[1]
    x = net.BatchNormalization(x, *normal(rng, 3, channels), 1 + normal(rng, channels) ** 2)
    y = net.Mul(x, net.Sigmoid(x))
    check(net, y, "conv", [normal(rng, 1, 8, 1, 20)], on=[HOST], tolerance=1e-5)
    assert "elementwise" not in step_kinds(net.program(y), net.feeds)


MOVES = {
    "reversed": lambda net, x: net.Slice(x, [-1], [-99], [2], [-1]),
    "cropped": lambda net, x: net.Slice(x, [1], [99], [2]),
    "regrouped": lambda net, x: net.Reshape(x, [4, 1, 9, 1, 8, 1]),
    "turned": lambda net, x: net.Transpose(net.Reshape(x, [1, 4, 6, 3, 4]), perm=[3, 0, 4, 1, 2]),
}


@pytest.mark.parametrize("move", MOVES)
def test_constants_keep_their_places(move):
    rng, net = np.random.default_rng(1), Net()
    x, outputs = net.input(normal(rng, 4, 6, 5)), []
    for axis in range(6):
        moved = MOVES[move](net, net.MatMul(x, normal(rng, 5, 12)))
        shape = net[moved].shape[axis:]
        outputs.append(net.Add(moved, normal(rng, *shape[:1], *[1] * len(shape[1:]))))
    check(net, outputs, "matmul", on=[HOST], tolerance=1e-5)


def test_a_last_pixel_shuffle_and_its_dequantization_are_one_step():
    rng, net = np.random.default_rng(2), Net()
    x = net.Transpose(
        net.input(whole_range(rng, np.int8, 1, 3, 37, 48), "n h w"), perm=[0, 3, 1, 2]
    )
    y = net.DepthToSpace(
        net.DequantizeLinear(x, np.float32(0.1), np.int8(3)), blocksize=4, mode="CRD"
    )
    check(net, y, "elementwise", [whole_range(rng, np.int8, 2, 1, 5, 48)])
    assert step_kinds(net.program(y), net.feeds) == ["elementwise"]


def test_maps_merge_across_a_transposition():
    rng, net = np.random.default_rng(3), Net()
    x = net.Relu(net.input(normal(rng, 20, 30), "n"))
    y = net.Add(net.Transpose(x), normal(rng, 30, 1))
    check(net, y, "elementwise", on=[HOST])
    assert step_kinds(net.program(y), net.feeds) == ["elementwise"]
