"""Instance and group normalizations between convolutions keep channels last."""

import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, normal


def instance(rng, net, x):
    return net.InstanceNormalization(x, *normal(rng, 2, 24))


def group(rng, net, x):
    return net.GroupNormalization(x, *normal(rng, 2, 24), num_groups=4)


def exported_group(rng, net, x):
    rows = net.InstanceNormalization(net.Reshape(x, [0, 8, -1]), *normal(rng, 2, 8))
    return net.Mul(net.Reshape(rows, net.Shape(x)), normal(rng, 24, 1, 1))


@pytest.mark.parametrize("norm", [instance, group, exported_group])
def test_images_are_not_copied(norm):
    rng, net = np.random.default_rng(0), Net()
    x = net.Transpose(net.input(normal(rng, 2, 9, 11, 4), "n h w"), perm=[0, 3, 1, 2])
    x = net.Conv(x, normal(rng, 24, 4, 1, 1), 10 * normal(rng, 24))
    x = net.Conv(net.Relu(norm(rng, net, x)), normal(rng, 16, 24, 1, 1))
    y = net.Transpose(x, perm=[0, 2, 3, 1])
    check(net, y, "rows", [normal(rng, 1, 40, 3, 4)], on=[HOST], tolerance=5e-5)
    steps = net.steps(y)
    whole = [step.kind for step in steps if step.shape[2:] == steps[-1].shape[2:]]
    assert whole == ["conv", "elementwise", "conv"]


def test_global_pooling_sums_lines_first():
    rng, net = np.random.default_rng(1), Net()
    x = net.Conv(net.input(normal(rng, 2, 4, 9, 11), "n _ h w"), normal(rng, 24, 4, 1, 1))
    y = net.GlobalAveragePool(net.Relu(x))
    check(net, y, "rows", [normal(rng, 1, 4, 60, 1)], on=[HOST], tolerance=1e-5)
    assert [step.kind for step in net.steps(y)].count("rows") == 2
