"""Pools of few channels, or over three axes, an axis at a time."""

import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, normal, step_kinds

WINDOWS = [
    ((2, 1, 19, 23), {"kernel_shape": [5, 3], "pads": [2, 0, 1, 1], "strides": [2, 1]}),
    ((1, 3, 9, 8), {"kernel_shape": [2, 3], "auto_pad": "SAME_LOWER"}),
    ((1, 9, 5, 6, 7), {"kernel_shape": [2, 3, 2], "strides": [2, 2, 2], "ceil_mode": 1}),
]


@pytest.mark.parametrize(("shape", "window"), WINDOWS)
@pytest.mark.parametrize(
    ("name", "options"), [("MaxPool", {}), ("AveragePool", {"count_include_pad": 1})]
)
def test_one_step_for_each_axis(shape, window, name, options):
    net = Net()
    x = net.input(normal(np.random.default_rng(0), *shape), "n _ h")
    y = net.node(name, x, **window, **options)
    check(net, y, "pool", on=[HOST], tolerance=1e-6 * (name != "MaxPool"))
    assert step_kinds(net.program(y), net.feeds).count("pool") == len(shape) - 2
