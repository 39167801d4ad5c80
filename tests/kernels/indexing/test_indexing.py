"""Gathers, scatters and running sums, over strided operands."""

import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, normal, whole_range

from octavo.errors import InvalidIndexError


def permuted(net, array, names=""):
    """Return a value with these contents whose first axis is the contiguous one."""
    order = [array.ndim - 1, *range(array.ndim - 1)]
    return net.Transpose(net.input(np.moveaxis(array, 0, -1).copy(), names), perm=order)


def tuples(rng, sizes, *shape):
    return np.stack([rng.integers(-size, size, shape) for size in sizes], -1)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("strided", [False, True])
def test_gather_elements(axis, strided):
    rng, net = np.random.default_rng(0), Net()
    data, indices = normal(rng, 9, 8, 70), rng.integers(-8, 8, (7, 5, 61))
    x = permuted(net, data, "a b") if strided else net.input(data, "a b c")
    check(net, net.GatherElements(x, net.input(indices, "d e"), axis=axis), "gather", on=[HOST])


@pytest.mark.parametrize(("batch_dims", "count"), [(0, 1), (0, 2), (0, 4), (1, 1), (2, 2)])
def test_gather_nd(batch_dims, count):
    rng, net, shape = np.random.default_rng(1), Net(), (3, 4, 5, 33)
    indices = tuples(rng, shape[batch_dims:][:count], *shape[:batch_dims], 40, 7)
    x = net.input(whole_range(rng, np.int8, *shape), "a b c")
    y = net.GatherND(x, permuted(net, indices), batch_dims=batch_dims)
    check(net, y, "gather", on=[HOST])


def test_gather_keeps_the_order_of_its_source():
    rng, net = np.random.default_rng(2), Net()
    x = net.Transpose(net.input(normal(rng, 2, 6, 7, 20), "n h w"), perm=[0, 3, 1, 2])
    rows = net.Gather(x, net.input(rng.integers(0, 6, 11), "k"), axis=2)
    y = net.Transpose(net.Neg(rows), perm=[0, 2, 3, 1])
    check(net, y, "gather", on=[HOST])
    steps = net.program(y).select(net.feeds)[0].executor.plan.steps
    assert [step.summary.kind for step in steps] == ["gather", "elementwise"]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_scatter_nd_keeps_the_last_of_repeated_updates(count):
    rng, net, shape = np.random.default_rng(3), Net(), (4, 5, 19)
    x, indices = permuted(net, normal(rng, *shape)), tuples(rng, shape[:count], 6, 90)
    y = net.ScatterND(
        x, net.input(indices, "k"), net.input(normal(rng, 6, 90, *shape[count:]), "k")
    )
    check(net, [y, net.Neg(x)], "scatter", on=[HOST])


def test_scatter_elements():
    rng, net = np.random.default_rng(4), Net()
    x, indices = (
        net.input(whole_range(rng, np.int64, 6, 9, 5), "a b"),
        rng.integers(-9, 9, (4, 30, 5)),
    )
    updates = permuted(net, whole_range(rng, np.int64, 4, 30, 5))
    check(net, net.ScatterElements(x, net.input(indices), updates, axis=1), "scatter", on=[HOST])


@pytest.mark.parametrize(("reduction", "dtype"), [("add", "f4"), ("mul", "i1"), ("max", "f8")])
def test_scatters_that_combine(reduction, dtype):
    rng, net = np.random.default_rng(6), Net()
    x, updates = (net.input((normal(rng, n, 19) * 9).astype(dtype)) for n in (4, 30))
    rows = net.ScatterND(x, net.input(tuples(rng, [4], 30)), updates, reduction=reduction)
    places = net.input(rng.integers(-4, 4, (30, 19)))
    each = net.ScatterElements(x, places, updates, reduction=reduction)
    check(net, [rows, each], "scatter", on=[HOST])


@pytest.mark.parametrize("bad", [(0, 5), (0, -6), (4, 0), (2**62, 0), (0, -(2**63))])
@pytest.mark.parametrize("scatters", [False, True])
def test_each_coordinate_is_checked(bad, scatters):
    net, data = Net(), np.zeros((4, 5), np.float32)
    inputs = net.input(data), net.input(np.zeros((2, 2), np.int64))
    y = net.ScatterND(*inputs, np.ones(2, np.float32)) if scatters else net.GatherND(*inputs)
    with pytest.raises(InvalidIndexError, match=f"index {sum(bad)} is out of range"):
        net.program(y).run([data, np.array([(1, 1), bad])])


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
@pytest.mark.parametrize(("axis", "exclusive", "reverse"), [(0, 0, 0), (1, 1, 0), (-1, 1, 1)])
def test_running_sums(dtype, axis, exclusive, reverse):
    rng, net = np.random.default_rng(5), Net()

    def data(*shape):
        return normal(rng, *shape) if dtype is np.float32 else whole_range(rng, dtype, *shape)

    x = net.input(data(30, 41, 7), "a b c")
    y = net.CumSum(x, axis, exclusive=exclusive, reverse=reverse)
    check(net, y, "sum", [data(1, 1, 1)], [data(0, 3, 2)], on=[HOST])


@pytest.mark.parametrize("axis", [0, 1])
def test_running_products(axis):
    net = Net()
    x = net.input(normal(np.random.default_rng(7), 9, 70))
    check(net, net.CumProd(x, axis, exclusive=axis, reverse=1), "sum", on=[HOST])


def test_a_range_of_floats():
    net = Net()
    length = net.Cast(net.Gather(net.Shape(net.input(np.zeros(37, np.int8), "n")), 0), to=1)
    check(net, net.Range(np.float32(0), length, np.float32(1)), "sizes", on=[HOST])
