import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, normal, step_kinds


def embedding(weights, positions):
    net = Net()
    indices = net.input(np.int32([[0, 3, 6], [-1, 7, 2**31 - 1]])[..., None], "a b")
    rows = net.Cast(net.Equal(indices, positions), to=1)
    return net, net.MatMul(rows, weights)


def test_one_hot_rows_are_gathered_and_indices_outside_give_zeros():
    net, y = embedding(normal(np.random.default_rng(0), 7, 20), np.arange(7, dtype=np.int32))
    assert "matmul" not in step_kinds(net.program(y), net.feeds)
    (result,) = check(net, y, "gather", on=[HOST])
    assert result[0].all() and not result[1].any()


@pytest.mark.parametrize(("first", "positions"), [(np.inf, range(7)), (1, [0, 0, 2, 3, 4, 5, 6])])
def test_other_products_stay(first, positions):
    weights = np.ones((7, 20), np.float32)
    weights[0, 0] = first
    with np.errstate(invalid="ignore"):
        check(*embedding(weights, np.int32(positions)), "matmul", on=[HOST])
