"""A value that the graph discards, NaN and infinity included, never reaches an output.

OCTAVO_TEST_SEEDS=FIRST:STOP runs more of the random graphs.
"""

import os

import numpy as np
import pytest
from support.nets import Net, normal, whole_range
from support.random_graphs import RandomGraph

F32 = np.float32
SEEDS = range(*map(int, os.environ.get("OCTAVO_TEST_SEEDS", "0:12").split(":")))
JUNK = F32([np.nan, np.inf, -np.inf])


def check_planted(net, outputs, rng, rounds):
    """Plant junk in the float inputs. Where the graph's result is finite the fused one must be,
    and where the graph's does not move the fused one must not. Return how many did not move."""
    program, unmoved = net.program(*outputs), 0
    clean, fused_clean = net.unfused(outputs, net.feeds), program.run(net.feeds)
    for turn in range(rounds):
        feeds = [x.copy() for x in net.feeds]
        for x in (x for x in feeds if x.dtype == F32 and x.size):
            # One element, or every element at one position of an axis, often at its end.
            axis = rng.integers(x.ndim) if turn % 2 and x.ndim else None
            place = [rng.choice([0, n - 1, rng.integers(n)]) for n in x.shape]
            x[tuple(i if axis in (None, a) else slice(None) for a, i in enumerate(place))] = (
                rng.choice(JUNK)
            )
        results = zip(net.unfused(outputs, feeds), program.run(feeds), strict=True)
        for (want, got), before, fused_before in zip(results, clean, fused_clean, strict=True):
            assert np.isfinite(got[np.isfinite(want)]).all()
            if want.dtype.kind == "f":
                is_same = (want == before) & np.isfinite(want)
                limit = 0.05 * np.abs(before[np.isfinite(before)]).max(initial=0)
                np.testing.assert_allclose(got[is_same], fused_before[is_same], atol=limit)
                unmoved += is_same.sum()
    return unmoved


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(seed):
    graph = RandomGraph(seed)
    check_planted(graph.net, graph.outputs, graph.rng, rounds=12)


def rounded(net, x):
    parameters = F32(0.03), np.uint8(120)
    return net.DequantizeLinear(net.QuantizeLinear(x, *parameters), *parameters)


def int8_weights(net, rng, *shape):
    return net.DequantizeLinear(whole_range(rng, np.int8, *shape), F32(0.01))


def dynamic_product(net, x, rng):
    q, scale, zero_point = net.DynamicQuantizeLinear(x, outputs=3)
    sums = net.MatMulInteger(q, whole_range(rng, np.int8, 19, 5), zero_point)
    return net.Mul(net.Cast(sums, to=1), scale)


def block_product(net, x, rng, accuracy_level):
    weights = whole_range(rng, np.uint8, 5, 2, 8), normal(rng, 5, 2)
    layout = {"K": 19, "N": 5, "block_size": 16, "accuracy_level": accuracy_level}
    return net.node("com.microsoft.MatMulNBits", x, *weights, **layout)


def gated_pair(net, x, rng):
    gate, value = (net.MatMul(x, normal(rng, 19, 21)) for _ in range(2))
    return net.Mul(net.Mul(gate, net.Sigmoid(gate)), value)


def observed_product(net, x, rng):
    """The range for the second product must leave out the rows that are cut from the first."""
    rows = net.Relu(net.MatMul(x, normal(rng, 19, 19)))
    return dynamic_product(net, net.Slice(rows, [1], [-1], [2]), rng)


def recurrent(net, x, rng):
    steps, lengths = net.Reshape(x, [10, 7, 19]), np.int32([10, 9, 1, 5, 9, 9, 3])
    weights = normal(rng, 2, 12, 19), normal(rng, 2, 12, 3)
    return net.LSTM(steps, *weights, None, lengths, hidden_size=3, direction="bidirectional")


def masked_softmax(net, x, rng):
    return net.Softmax(net.Where(rng.random(19) < 0.5, x, F32(-np.inf)))


# Each takes `[2, 5, 7, 19]`, which leaves part of a vector over along every axis.
LAYERS = {
    "product": lambda net, x, rng: net.Gelu(net.MatMul(x, normal(rng, 19, 21))),
    "one row": lambda net, x, rng: net.MatMul(net.Slice(x, [1] * 3, [2] * 3), normal(rng, 19, 3)),
    "fed weights": lambda net, x, rng: net.MatMul(normal(rng, 3, 7), x),
    "gated pair": gated_pair,
    "integer product": lambda net, x, rng: net.MatMul(
        rounded(net, x), int8_weights(net, rng, 19, 5)
    ),
    "dynamic product": dynamic_product,
    "observed product": observed_product,
    "weight-only product": lambda net, x, rng: block_product(net, x, rng, 0),
    "block product": lambda net, x, rng: block_product(net, x, rng, 4),
    "convolution": lambda net, x, rng: net.Conv(x, normal(rng, 4, 5, 3, 3), pads=[1] * 4),
    "strided convolution": lambda net, x, rng: net.Conv(
        x, normal(rng, 4, 5, 1, 2), strides=[3, 4], dilations=[1, 2]
    ),
    "grouped convolution": lambda net, x, rng: net.Conv(x, normal(rng, 10, 1, 2, 2), group=5),
    "depthwise": lambda net, x, rng: net.Conv(x, normal(rng, 5, 1, 3, 3), group=5, strides=[2, 2]),
    "transposed convolution": lambda net, x, rng: net.ConvTranspose(
        x, normal(rng, 5, 3, 3, 3), strides=[2, 2], pads=[1, 2, 3, 0]
    ),
    "max pool": lambda net, x, _: net.MaxPool(x, kernel_shape=[2, 2], strides=[3, 3]),
    "average pool": lambda net, x, _: net.AveragePool(x, kernel_shape=[2, 3], strides=[2, 5]),
    "nearest": lambda net, x, _: net.Resize(x, None, F32([1, 1, 0.5, 0.3])),
    "linear": lambda net, x, _: net.Resize(x, None, F32([1, 1, 2, 0.3]), mode="linear"),
    "normalization": lambda net, x, rng: net.LayerNormalization(x, *normal(rng, 2, 19)),
    "masked softmax": masked_softmax,
    "reduction": lambda net, x, _: net.Add(net.ReduceMax(x, [1]), net.ReduceSum(x, [3])),
    "saturating": lambda net, x, _: net.Add(net.Tanh(x), net.Erf(net.Sigmoid(net.Exp(x)))),
    "clipping": lambda net, x, _: net.Pow(net.Clip(x, F32(0.1), F32(2)), F32(0.5)),
    "nan guard": lambda net, x, _: net.Where(net.Or(net.IsNaN(x), net.IsInf(x)), F32(0), x),
    "table": lambda net, x, _: rounded(net, net.Gelu(rounded(net, x))),
    "cumulative sum": lambda net, x, _: net.CumSum(x, 3, exclusive=1),
    "recurrent": recurrent,
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_fusion_between_a_slice_and_a_mask(name):
    rng, net = np.random.default_rng(0), Net()
    inner = net.Slice(net.input(normal(rng, 2, 7, 9, 21)), [1] * 3, [-1] * 3, [1, 2, 3])
    y = LAYERS[name](net, inner, rng)
    masked = net.Where(rng.random(net[y].shape) < 0.7, y, F32(1))
    assert check_planted(net, [masked], rng, rounds=40)
