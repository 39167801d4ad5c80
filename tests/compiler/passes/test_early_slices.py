"""A Slice of a product's rows is taken before the product."""

import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, normal, whole_range

from octavo.engine.diagnostics.reports import profile


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("is_integer", [False, True])
def test_only_the_kept_rows_are_multiplied(is_integer, is_shared):
    rng, net = np.random.default_rng(0), Net()
    if is_integer:
        x, zero_points = (net.input(whole_range(rng, np.uint8, 2, 9, n)) for n in (8, 1))
        sums = net.MatMulInteger(x, whole_range(rng, np.int8, 8, 5), zero_points)
        product = net.Cast(sums, to=1)
    else:
        product = net.MatMul(net.input(normal(rng, 2, 9, 8)), normal(rng, 8, 5))
    scaled = net.Add(net.Mul(product, net.input(normal(rng, 9, 1))), normal(rng, 5))
    outputs = [net.Slice(scaled, [-2], [99], [1]), *[product] * is_shared]
    check(net, outputs, "matmul", on=[HOST], tolerance=1e-5)
    steps = profile(net.program(*outputs), net.feeds, 1)
    assert sum(step.multiply_adds or 0 for step in steps) == 2 * (9 if is_shared else 2) * 8 * 5
