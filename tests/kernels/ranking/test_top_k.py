"""TopK, ArgMax and ArgMin, on rows full of ties and of numbers that are not finite."""

import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, whole_range


def awkward(dtype, *shape):
    rng = np.random.default_rng(shape)
    if np.dtype(dtype).kind != "f":
        return whole_range(rng, dtype, *shape)
    special = rng.choice([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1], shape)
    return np.where(rng.random(shape) < 0.1, special, rng.normal(size=shape).round(1)).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "largest"),
    [("f4", 1), ("f4", 0), ("f2", 1), ("f8", 0), ("i1", 0), ("u4", 1), ("i8", 1), ("u8", 0)],
)
def test_top_k_of_any_count(dtype, largest):
    net = Net()
    x, counted = net.input(awkward(dtype, 3, 131), "m n"), net.input(np.zeros(9, "u1"), "k")
    outputs = net.TopK(x, net.Shape(counted), largest=largest, outputs=2)
    sizes = [(2, 40, 40), (70, 17, 1), (2, 5, 0), (0, 5, 2), (1, 1, 1)]
    more = ([awkward(dtype, m, n), np.zeros(k, "u1")] for m, n, k in sizes)
    check(net, outputs, "rank", *more, on=[HOST])


def test_top_k_along_an_outer_axis():
    net = Net()
    check(net, net.TopK(net.input(awkward("f4", 2, 50, 3)), [7], axis=1, outputs=2), "rank")


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
@pytest.mark.parametrize(("name", "axis", "last"), [("ArgMax", 1, 0), ("ArgMin", 0, 1)])
def test_the_first_or_last_extreme(dtype, name, axis, last):
    net, x = Net(), awkward(dtype, 19, 37)
    y = net.node(name, net.input(x, "m n"), axis=axis, keepdims=0, select_last_index=last)
    found = getattr(np.flip(x, axis) if last else x, name.lower())(axis)
    (got,) = check(net, y, "rows", on=[HOST])
    np.testing.assert_array_equal(got, x.shape[axis] - 1 - found if last else found, strict=True)
