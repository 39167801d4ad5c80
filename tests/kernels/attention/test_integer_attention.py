import numpy as np
import pytest
from support.kernels import check
from support.nets import Net, normal, scales, whole_range
from support.targets import VECTOR_TARGETS


def operands(rng, queries, keys, depth, value_depth):
    shapes = (queries, depth), (keys, depth), (keys, value_depth)
    codes = [whole_range(rng, np.uint8, 2, 3, *shape) for shape in shapes]
    bias = normal(rng, 2, 1, 1, keys)
    bias[0, ..., keys // 2 :] = -np.inf
    return [*codes, *(scales(rng, 2, 3, n, 1) / 6 for n in (queries, keys)), bias]


@pytest.mark.parametrize(("depth", "value_depth"), [(64, 32), (70, 21)])
def test_every_target_gives_the_same_bits_and_the_definition(depth, value_depth):
    rng, net = np.random.default_rng(0), Net()
    cases = [operands(rng, *sizes, depth, value_depth) for sizes in ((37, 51), (16, 64), (2, 1))]
    cases[1][-1][1, ..., 3] = np.nan
    names = ("_ _ q", "_ _ k", "_ _ k", "_ _ q", "_ _ k", "_ _ _ k")
    y = net.node("octavo.IntegerAttention", *map(net.input, cases[0], names))
    first, *_ = check(net, y, "attention", *cases[1:], on=VECTOR_TARGETS, tolerance=0.02)
    # Only a weight beside a tie may round the other way, which moves its row a little.
    assert (np.abs(first - net[y]) > 1e-4).mean() < 0.02
