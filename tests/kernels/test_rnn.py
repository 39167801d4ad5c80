"""The loop of recurrent layers."""

import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, normal, scales, whole_range

from octavo.errors import InvalidIndexError

WIDTH = 10


def layer_inputs(rng, net, gates, count, size, states=1):
    """Return the inputs of a layer, and further feeds with other numbers of steps and rows."""

    def feeds(steps, batch):
        lengths = rng.integers(0, steps + 1, batch).astype(np.int32)
        lengths[:1] = steps
        initial = [normal(rng, count, batch, size) for _ in range(states)]
        return [normal(rng, steps, batch, WIDTH), lengths, *initial]

    x, lengths, *initial = feeds(9, 6)
    weights = (normal(rng, count, gates * size, depth) / 6 for depth in (WIDTH, size))
    inputs = [net.input(x, "t b"), *weights, normal(rng, count, 2 * gates * size)]
    inputs += [net.input(lengths, "b"), *(net.input(state, "_ b") for state in initial)]
    return inputs, [feeds(*sizes) for sizes in ((1, 1), (30, 2), (0, 3), (4, 0))]


@pytest.mark.parametrize(
    ("name", "gates", "size", "attributes"),
    [
        ("RNN", 1, 5, {"direction": "bidirectional", "activations": ["Softsign", "Tanh"]}),
        ("GRU", 3, 32, {"direction": "reverse", "linear_before_reset": 1}),
        ("GRU", 3, 21, {"direction": "bidirectional", "clip": 2.0}),
    ],
)
def test_layers_with_one_state(name, gates, size, attributes):
    rng, net = np.random.default_rng(0), Net()
    inputs, more = layer_inputs(rng, net, gates, 1 + attributes["direction"].startswith("b"), size)
    results = net.node(name, *inputs, outputs=2, **attributes)
    check(net, results, "recurrence", *more, on=[HOST], tolerance=2e-5)


def test_lstm_with_peepholes():
    rng, net = np.random.default_rng(1), Net()
    inputs, more = layer_inputs(rng, net, 4, 2, 37, states=2)
    y, *last = net.LSTM(*inputs, normal(rng, 2, 3 * 37) / 4, outputs=3, direction="bidirectional")
    check(net, [net.Transpose(y), *last], "recurrence", *more, tolerance=2e-5)


@pytest.mark.parametrize(("dtype", "shape"), [(np.int8, (2,)), (np.uint8, (2, 4 * 19))])
def test_a_quantized_lstm_has_the_bits_of_its_definition(dtype, shape):
    rng, net = np.random.default_rng(2), Net()
    inputs, more = layer_inputs(rng, net, 4, 2, 19, states=2)
    inputs[1:3] = (whole_range(rng, dtype, 2, depth, 4 * 19) for depth in (WIDTH, 19))
    parameters = [
        p for _ in "wr" for p in (scales(rng, *shape) / 9, whole_range(rng, dtype, *shape))
    ]
    results = net.node(
        "com.microsoft.DynamicQuantizeLSTM",
        *(*inputs, None, *parameters),
        outputs=3,
        direction="bidirectional",
    )
    check(net, results, "recurrence", *more, on=[HOST, "generic", "avx512vnni", "neondot"])


@pytest.mark.parametrize("length", [-1, 10])
def test_lengths_are_checked(length):
    net = Net()
    y = net.RNN(*layer_inputs(np.random.default_rng(3), net, 1, 1, 4)[0])
    net.feeds[1][-1] = length
    with pytest.raises(InvalidIndexError, match=str(length)):
        net.program(y).run(net.feeds)
