"""Row kernels with several results, and zero points that a model subtracts after a product."""

import numpy as np
import pytest
from support.nets import Net, normal, step_kinds, whole_range

from octavo.compiler.passes import row_zero_points
from octavo.compiler.rewriting import rewrite
from octavo.graph.nodes import Graph, TensorType, Value
from octavo.ops.core.build import op
from octavo.ops.core.interpreter import interpret


@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize("shape", [(3, 1), (19, 37), (40, 16)])
def test_one_step_gives_rows_and_their_statistics(shape, across):
    net = Net()
    x = net.input(normal(np.random.default_rng(0), *shape[:: -1 if across else 1]))
    x = net.Transpose(x) if across else x
    high = net.ReduceMax(x, [-1])
    shifted = net.Sub(x, high)
    low = net.ReduceMin(shifted, [-1])
    outputs = (high, shifted, low, net.Less(shifted, net.Mul(low, np.float32(0.5))))
    program = net.program(*outputs)
    for got, value in zip(program.run(net.feeds), outputs, strict=True):
        np.testing.assert_array_equal(got, net[value], strict=True)
    assert step_kinds(program, net.feeds).count("rows") == 1


def test_a_range_is_gathered_for_the_right_result():
    net = Net()
    x = net.input(normal(np.random.default_rng(0), 5, 40))
    first = net.Sub(x, net.ReduceMax(x, [-1]))
    second = net.Mul(first, np.float32(-3))
    outputs = (first, *net.DynamicQuantizeLinear(second, outputs=3))
    for got, value in zip(net.program(*outputs).run(net.feeds), outputs, strict=True):
        np.testing.assert_array_equal(got, net[value])


@pytest.mark.parametrize("offset", [0, 1])
def test_only_the_true_column_sums_are_absorbed(offset):
    rng = np.random.default_rng(0)
    feeds = [whole_range(rng, np.uint8, 7, 50), whole_range(rng, np.uint8, 7, 1)]
    q, z = (Value(type=TensorType(x.dtype, x.shape)) for x in feeds)
    w = whole_range(rng, np.uint8, 50, 20)
    sums = (w - np.int32(128)).sum(axis=0, dtype=np.int32)
    sums[-1] += offset
    product = op.MatMulInteger(q, w, None, np.uint8(128))
    graph = Graph([q, z], [op.Sub(product, op.Mul(sums, op.Cast(z, to=6)))])
    expected = interpret(graph, feeds)
    assert rewrite(graph, row_zero_points.absorb_row_zero_points) == (offset == 0)
    np.testing.assert_array_equal(interpret(graph, feeds), expected)
