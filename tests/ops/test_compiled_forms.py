"""Operators whose compiled form differs from their definition."""

import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, normal
from support.peer import run_peer

from octavo.dtypes.elements import element, to_onnx
from octavo.errors import InvalidIndexError


def check_here(net, y, kind, *more_feeds, **options):
    return check(net, y, kind, *more_feeds, on=[HOST], **options)


@pytest.mark.parametrize(
    ("image", "block", "window"),
    [
        ([23], [4], {"strides": [2], "pads": [1, 2]}),
        ([7, 21], [3, 2], {"dilations": [1, 2], "pads": [1, 0, 2, 1]}),
        ([4, 5, 6], [2, 3, 2], {"strides": [2, 1, 3]}),
    ],
)
def test_columns_to_image(image, block, window):
    rng, net = np.random.default_rng(0), Net()
    one = np.ones((1, 1, *image), np.float32), np.ones((1, 1, *block), np.float32)
    columns = normal(rng, 2, 3 * one[1].size, run_peer("Conv", one, window)[0].size)
    y = net.Col2Im(net.input(columns, "n"), image, block, **window)
    (want,) = run_peer("Col2Im", [columns, np.int64(image), np.int64(block)], window)
    np.testing.assert_allclose(check_here(net, y, "scatter", tolerance=1e-6)[0], want, 1e-5, 1e-5)


@pytest.mark.parametrize("k", [-9, -2, 0, 3, 2**63 - 1, -(2**63)])
def test_eye_like(k):
    net = Net()
    y = net.EyeLike(net.input(np.zeros((4, 6), np.int32), "m n"), k=k)
    shapes = [(4, 6), (12, 2), (0, 3)]
    got = net.program(y)
    for shape in shapes:
        want = np.eye(*shape, k=max(-99, min(k, 99)), dtype=np.int32)
        np.testing.assert_array_equal(got.run([np.zeros(shape, np.int32)])[0], want, strict=True)


def test_bit_cast_is_a_view():
    net = Net()
    x = net.Transpose(net.input(normal(np.random.default_rng(0), 5, 20), "n"))
    check_here(net, net.BitwiseNot(net.BitCast(x, to=to_onnx(element("int32")))), "elementwise")


@pytest.mark.parametrize("dtype", ["int32", "float32", "int64", "float64"])
def test_hashing_numbers(dtype):
    net, keys = Net(), np.arange(-20, 20).astype(dtype) * 10**7
    y = net.node("com.microsoft.MurmurHash3", net.input(keys, "n"), seed=-7)
    (want,) = run_peer("com.microsoft.MurmurHash3", [keys], {"seed": -7})
    np.testing.assert_array_equal(check_here(net, y, "elementwise")[0], want, strict=True)


def test_blocking_ngrams_for_any_length():
    rng, net, name = np.random.default_rng(0), Net(), "com.microsoft.NGramRepeatBlock"
    feeds = [[rng.integers(0, 3, (6, n)), normal(rng, 6, 3)] for n in (12, 0, 1, 2, 3, 9)]
    feeds[0][1][:2] = np.nan
    y = net.node(name, net.input(feeds[0][0], "b s"), net.input(feeds[0][1], "b"), ngram_size=3)
    for got, inputs in zip(check_here(net, y, "scatter", *feeds[1:]), feeds, strict=True):
        np.testing.assert_array_equal(got, run_peer(name, inputs, {"ngram_size": 3})[0])
    for token in (-1, 3):
        with pytest.raises(InvalidIndexError):
            net.program(y).run([np.full((1, 5), token), normal(rng, 1, 3)])


def test_warping_moves():
    rng, net = np.random.default_rng(0), Net()
    costs = [np.round(normal(rng, *shape)) for shape in ((9, 40), (1, 5), (30, 1), (17, 17))]
    costs[-1][5, 3:9] = np.nan, np.inf, -np.inf, 0, np.inf, np.nan
    y = net.node("octavo.WarpingMoves", net.input(costs[0], "h w"))
    check_here(net, y, "rank", *([x] for x in costs[1:]))
    net = Net()
    path = net.node("com.microsoft.DynamicTimeWarping", net.input(costs[0], "h w"))
    np.testing.assert_array_equal(net.program(path).run(net.feeds)[0], net[path], strict=True)


def test_keys_that_lie_close_together():
    net, x = Net(), np.int64([-(2**63), -4, -3, -2, 0, 5, 6, 2**63 - 1])
    keys = {"keys_int64s": [5, -3, 0, 5], "values_int64s": [10, 20, 30, 40]}
    y = net.node("ai.onnx.ml.LabelEncoder", net.input(x, "n"), **keys)
    assert check_here(net, y, "gather")[0].tolist() == [-1, -1, 20, -1, 30, 40, -1, -1]


def test_a_small_max_pool_of_three_axes():
    rng, net = np.random.default_rng(0), Net()
    x = normal(rng, 2, 3, 5, 8, 37)
    x[0, 0, 0, 2, 1] = np.nan
    window = {"kernel_shape": [2, 2, 2], "strides": [2, 1, 2], "dilations": [1, 2, 1]}
    y = net.MaxPool(net.input(x, "n _ d h w"), **window)
    check_here(net, y, "elementwise", [normal(rng, 1, 3, 2, 3, 2)])


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_amounts_of_padding_may_be_data(mode):
    rng, net = np.random.default_rng(0), Net()
    x, pads = net.input(normal(rng, 2, 9, 8), "_ h w"), net.input([1, 2, 3, 4])
    y = net.Pad(x, pads, np.float32(7), [1, -1], mode=mode)
    program = net.program(y)
    for amounts in [*rng.integers(1, 5, (12, 4)), [0, -2, 30, 0], [0, -1, 25, 0]]:
        feeds = [normal(rng, 2, *rng.integers(6, 12, 2)), np.int64(amounts)]
        np.testing.assert_array_equal(
            program.run(feeds)[0], net.unfused([y], feeds)[0], strict=True
        )
    assert len(list(program.compiled())) <= 6


def test_float64_roots_and_roundings():
    net, edges = Net(), [0.5, 1.5, 2.0**52 - 0.5, 2.0**53 + 2, 1e-320, 0, np.inf, np.nan]
    x = net.input(np.outer([1, -1, 0.3], edges), "n")
    results = [net.node(name, x) for name in ("Sqrt", "Floor", "Ceil", "Round")]
    check(net, results, "elementwise", on=[HOST, "generic"])
