"""Attention, for few queries and for many."""

import numpy as np
import pytest
from support.kernels import HOST, TWO_TARGETS, check
from support.nets import Net, normal, scales
from support.targets import EVERY_TARGET

# Images, queries and keys.
SIZES = [(1, 1, 1), (2, 1, 50), (1, 3, 16), (1, 4, 5), (2, 16, 17), (1, 33, 70), (1, 17, 0)]
SIZES += [(1, 7, 20), (1, 8, 9), (1, 2, 0), (0, 5, 5), (1, 0, 5)]


def operands(rng, batch, queries, keys, depth, value_depth, heads=(4, 2)):
    return [
        normal(rng, batch, heads[0], queries, depth),
        normal(rng, batch, heads[1], keys, depth),
        normal(rng, batch, heads[1], keys, value_depth),
    ]


def attention(net, q, k, v, *masks, depths=("_", "_")):
    names = (f"b _ q {depths[0]}", f"b _ k {depths[0]}", f"b _ k {depths[1]}")
    return net.node("octavo.Attention", *map(net.input, (q, k, v), names), *masks, scale=0.3)


@pytest.mark.parametrize(
    ("depths", "heads", "on"), [((64, 64), (2, 2), EVERY_TARGET), ((19, 85), (6, 2), TWO_TARGETS)]
)
def test_without_masks(depths, heads, on):
    rng, net = np.random.default_rng(0), Net()
    y = attention(net, *operands(rng, 2, 5, 7, *depths, heads))
    more = (operands(rng, *size, *depths, heads) for size in SIZES)
    check(net, y, "attention", *more, on=on, tolerance=2e-5)


def test_symbolic_depths():
    rng, net = np.random.default_rng(1), Net()
    y = attention(net, *operands(rng, 2, 5, 7, 3, 4), depths="de")
    depths = ((1, 1), (16, 64), (33, 83), (7, 130))
    more = (operands(rng, 2, queries, 9, *pair) for queries in (2, 18) for pair in depths)
    check(net, y, "attention", *more, tolerance=2e-5)


@pytest.mark.parametrize("axes", ["b _ _ k", "_ _ q k", "b _ q k", "_ _ q _"])
def test_bias_and_visible_keys(axes):
    rng, net = np.random.default_rng(2), Net()

    def masks(batch, queries, keys):
        sizes = {"b": batch, "q": queries, "k": keys}
        shape = [sizes.get(axis, 1) for axis in axes.split()]
        shape[1] = 4 if axes == "b _ q k" else 1
        bias = np.where(rng.random(shape) < 0.3, np.float32(-np.inf), normal(rng, *shape))
        return [bias, rng.integers(-1, keys + 3, (batch, queries), np.int32)]

    fed = map(net.input, masks(2, 5, 7), (axes, "b q"))
    y = attention(net, *operands(rng, 2, 5, 7, 8, 8), *fed)
    more = (masks(*size) + operands(rng, *size, 8, 8) for size in SIZES)
    check(net, y, "attention", *more, on=[HOST], tolerance=2e-5)


@pytest.mark.parametrize("queries", [1, 20])
def test_a_row_that_is_all_fill_is_uniform_and_nan_spreads(queries):
    rng, net = np.random.default_rng(3), Net()
    bias = np.zeros((3, 1, 1, 9), np.float32)
    bias[0], bias[1, ..., 4] = np.finfo(np.float32).min, np.nan
    y = attention(net, *operands(rng, 3, queries, 9, 8, 8), net.input(bias, "b _ _ k"))
    (result,) = check(net, y, "attention", on=[HOST], tolerance=2e-5)
    assert np.isfinite(result[[0, 2]]).all() and np.isnan(result[1]).all()


def test_long_contexts_are_split_and_merged():
    rng, net = np.random.default_rng(4), Net()

    def feeds(queries, keys):
        bias = normal(rng, 2, 1, 1, keys)
        bias[1, ..., :300] = -np.inf
        visible = rng.integers(0, keys + 1, (2, queries), np.int32)
        return [bias, visible, *operands(rng, 2, queries, keys, 40, 72, heads=(14, 2))]

    bias, visible, *rest = feeds(1, 257)
    y = attention(net, *rest, net.input(bias, "b _ _ k"), net.input(visible, "b q"))
    check(net, y, "attention", feeds(3, 256), feeds(2, 1100), feeds(19, 700), tolerance=2e-5)


@pytest.mark.parametrize(("window", "dtype"), [(5, np.int8), (301, np.float16)])
def test_windows_caps_sinks_and_narrow_caches(window, dtype):
    rng, net = np.random.default_rng(window), Net()

    def feeds(queries, keys):
        q, k, v = operands(rng, 2, queries, keys, 24, 20, heads=(6, 2))
        visible = np.arange(keys - queries, keys, dtype=np.int32)[None] + 1
        lengths = np.int32([[keys], [keys - 7]])
        row_scales = scales(rng, 2, 2, 2, keys, 1)
        return [q, (k * 30).astype(dtype), (v * 30).astype(dtype), visible, *row_scales, lengths]

    names = "b _ q", "b _ k", "b _ k", "_ q", "b _ k", "b _ k", "b"
    q, k, v, visible, *rest = map(net.input, feeds(21, 30), names)
    inputs = q, k, v, None, visible, None, normal(rng, 6), *rest
    y = net.node("octavo.Attention", *inputs, scale=1.5, softcap=4.0, window=window)
    more = feeds(1, 3), feeds(2, 640), feeds(50, 500), feeds(9, 9)
    check(net, y, "attention", *more, tolerance=2e-5)


@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_a_query_owes_nothing_to_keys_and_values_that_it_does_not_see(junk):
    rng, net = np.random.default_rng(5), Net()
    q, k, v = operands(rng, 1, 20, 20, 8, 8)
    k[:, :, [2, 12]], v[:, :, [2, 12]] = np.nan, junk
    visible = np.arange(1, 21, dtype=np.int32)[None]
    *tensors, counts = map(net.input, (q, k, v, visible), ("_ _ q", "_ _ k", "_ _ k", "_ q"))
    y = net.node("octavo.Attention", *tensors, None, counts, scale=0.3, window=4)
    few = [q[:, :, 7:10], k, v, visible[:, 7:10]]
    many, few = check(net, y, "attention", few, on=[HOST], tolerance=2e-5)
    assert np.isfinite(many[:, :, [0, 1, *range(6, 12), *range(16, 20)]]).all()
    assert np.isfinite(few).all()


@pytest.mark.parametrize("junk", [None, np.nan])
def test_paired_strips_over_several_blocks(junk):
    """Enough strips to pair, whose ranges agree in some blocks of keys and differ in others."""
    rng, net = np.random.default_rng(6), Net()
    q, k, v = operands(rng, 2, 133, 301, 32, 24)
    k *= np.linspace(0.2, 3, 301, dtype=np.float32)[:, None]  # Later blocks raise the peaks.
    bias = np.zeros((2, 1, 1, 301), np.float32)
    bias[0, ..., :100], bias[1, ..., 200:] = np.finfo(np.float32).min, normal(rng, 101)
    visible = np.arange(169, 302, dtype=np.int32)[None]
    if junk:
        v[:, :, 250] = junk
    y = attention(net, q, k, v, net.input(bias, "b _ _ k"), net.input(visible, "_ q"))
    (result,) = check(net, y, "attention", tolerance=2e-5)
    assert np.isfinite(result[:, :, :82]).all()


def test_a_query_has_the_same_bits_in_any_chunk():
    rng, net = np.random.default_rng(7), Net()
    q, k, v = operands(rng, 1, 260, 260, 16, 16)
    visible = np.arange(1, 261, dtype=np.int32)[None]
    y = attention(net, q, k, v, None, net.input(visible, "_ q"))
    program = net.program(y)
    (whole,), (chunk,) = map(program.run, (net.feeds, [visible[:, 91:203], q[:, :, 91:203], k, v]))
    np.testing.assert_array_equal(chunk, whole[:, :, 91:203])


def test_sums_that_overflow_before_their_division_are_mended():
    rng, net = np.random.default_rng(8), Net()
    q, k, v = operands(rng, 1, 20, 200, 8, 8)
    y = attention(net, q * 0.01, k, np.full_like(v, 1e37))
    (result,) = check(net, y, "attention", on=[HOST], tolerance=2e-5)
    np.testing.assert_allclose(result, 1e37, 1e-5)
