import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, normal

from octavo.errors import OctavoError
from octavo.graph.dims import product, typical

LOWEST = np.finfo(np.float32).min


def encoder(names, *, start=0, step=1, bound=0):
    """Attention under a padding mask, as transformers 5 exports it. The net has 20 tokens."""
    rng, net = np.random.default_rng(0), Net()
    x = net.input(normal(rng, 2, 3, 20, 8), names and "b _ n")
    padding = net.input(np.arange(20) < np.array([20, 7]).reshape(2, 1, 1, 1), names and "b _ _ n")
    length = net.Gather(net.Shape(x), 2)
    positions = net.Range(start, net.Add(net.Mul(length, step), start), step)
    everywhere = net.GreaterOrEqual(net.Unsqueeze(positions, [0, 1, 3]), bound)
    shape = net.Concat([1, 1], *[net.Unsqueeze(length, [0])] * 2, axis=0)
    mask = net.Expand(net.And(net.And(np.True_, everywhere), padding), shape)
    scores = net.MatMul(x, net.Transpose(x, perm=[0, 1, 3, 2]))
    scores = net.Add(scores, net.Where(mask, np.float32(0), LOWEST))
    return net, net.MatMul(net.Softmax(scores), x)


def has_square_step(net, y):
    shapes = [step.shape for step in net.steps(y)]
    return any(len(shape) == 4 and shape[2] == shape[3] != 1 for shape in shapes)


@pytest.mark.parametrize("names", ["symbols", ""])
def test_a_padding_mask_is_never_spread_over_the_queries(names):
    net, y = encoder(names)
    check(net, y, "attention", on=[HOST], tolerance=1e-5)
    assert not has_square_step(net, y)


@pytest.mark.parametrize("options", [{"bound": 1}, {"start": -3}, {"start": 5, "step": -1}])
def test_a_test_that_some_positions_fail_is_kept(options):
    net, y = encoder("symbols", **options)
    check(net, y, "attention", on=[HOST], tolerance=1e-5)
    assert has_square_step(net, y)


def test_arithmetic_runs_once_for_each_distinct_element():
    net = Net()
    x = net.input(normal(np.random.default_rng(0), 5, 1), "n")
    y = net.Exp(net.Mul(net.Expand(x, [3, 1, 40]), np.float32([2])))
    (result,) = check(net, y, "elementwise", on=[HOST], tolerance=1e-6)
    assert result.shape == (3, 5, 40)
    (step,) = (step for step in net.steps(y) if step.kind == "elementwise")
    assert typical(product(step.shape)) == typical(net.types[0].shape[0])


def test_a_divisor_of_zero_is_refused_only_where_it_divides():
    net = Net()
    rows, x = net.input(np.zeros((2, 1), np.int32), "n"), net.input(np.int32([3, 2]))
    program = net.program(net.Div(np.int32(6), net.Expand(x, net.Shape(rows))))
    assert program.run([np.zeros((0, 1), np.int32), np.int32([3, 0])])[0].shape == (0, 2)
    with pytest.raises(OctavoError, match="zero"):
        program.run([np.zeros((2, 1), np.int32), np.int32([3, 0])])
