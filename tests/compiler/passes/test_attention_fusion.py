"""Attention that a graph spells out."""

import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, normal, step_kinds

LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize("marks_kept", [False, True])
def test_a_fill_replaces_an_earlier_mask(marks_kept):
    rng, net = np.random.default_rng(0), Net()
    q, k, v = (net.input(normal(rng, 2, *shape)) for shape in ((6, 8), (8, 7), (7, 8)))
    padding, hidden = rng.random((2, 1, 7)) < 0.5, rng.random((6, 7)) < 0.3
    hidden[0], padding[1] = True, True
    scores = net.Add(net.MatMul(q, k), net.input(padding * LOWEST))
    ends = (scores, LOWEST) if marks_kept else (LOWEST, scores)
    weights = net.Softmax(net.Where(net.input(hidden ^ marks_kept), *ends), axis=-1)
    check(net, net.MatMul(weights, v), "attention", on=[HOST], tolerance=2e-5)


def spelled_out(net, feeds, fill, *, guarded):
    names = "b _ q", "b _ k", "b _ k", "b _ q k", "b _ q k"
    q, k, v, bias, keep = map(net.input, feeds, names)
    scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), np.float32(0.4))
    scores = net.Add(scores, bias)
    weights = net.Softmax(scores if fill is None else net.Where(keep, scores, np.float32(fill)))
    if guarded:
        weights = net.Where(net.IsNaN(weights), np.float32(0), weights)
    return net.MatMul(weights, v)


def planted(rng, queries, keys):
    """Return feeds with padding at either end, and junk in a few tokens, mostly the padded ones."""
    q, k, v = (normal(rng, 6, 2, length, 8) for length in (queries, keys, keys))
    starts, stops = rng.integers(0, 2, (6, 1)), keys - rng.integers(1, keys // 2, (6, 1))
    is_token = (starts <= np.arange(keys)) & (np.arange(keys) < stops)
    keep = is_token[:, None, None] & (rng.random((6, 1, queries, 1)) < 0.95)
    bias = np.where(keep, normal(rng, *keep.shape), np.float32(-np.inf))
    for row, junk in enumerate([np.nan, np.inf, -np.inf, 1e36, np.nan]):
        k[row, 0, ~is_token[row], row] = junk
        q[row, 1, rng.integers(queries), row] = junk if row < 3 else 0
    k[4, 1, keys // 3], v[5] = np.nan, 3e38
    return [q, k, v, bias, keep]


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("fill", [None, -np.inf, LOWEST, -1e4])
def test_a_finite_result_is_the_graphs_whatever_it_discards(fill, guarded):
    rng, net = np.random.default_rng(1), Net()
    program = net.program(y := spelled_out(net, planted(rng, 5, 9), fill, guarded=guarded))
    assert "attention" in step_kinds(program, net.feeds)
    for size in [(1, 9), (3, 600), (8, 10), (37, 100)]:
        feeds = planted(rng, *size)
        (got,), (want,) = program.run(feeds), net.unfused([y], feeds)
        is_finite = np.isfinite(want)
        assert is_finite[3].any()
        np.testing.assert_allclose(got[is_finite], want[is_finite], 1e-4, 1e-5)


@pytest.mark.parametrize("softmax_by_head", [False, True])
def test_heads_that_bmm_merges_with_the_batch(softmax_by_head):
    """As BART and BLOOM are exported: one mask is added with four axes, and one with three."""
    rng, net = np.random.default_rng(2), Net()

    def draw(batch, length):
        tokens = [normal(rng, batch, length, 3, 8) for _ in range(3)]
        return [*tokens, (rng.random((batch, 1, length, length)) < 0.3) * LOWEST]

    *tokens, mask = map(net.input, draw(2, 7), ["b t"] * 3 + ["b _ t t"])
    batch, length = (net.Shape(mask, start=i, end=i + 1) for i in (0, 2))
    merged = net.Mul(batch, [3])

    def shaped(x, *sizes):
        return net.Reshape(x, net.Concat(*sizes, axis=0))

    q, k, v = (shaped(net.Transpose(x, perm=[0, 2, 1, 3]), merged, length, [8]) for x in tokens)
    slopes = net.Transpose(net.ReduceMax(k, [2]), perm=[0, 2, 1])
    scores = net.Add(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])), slopes)
    scores = net.Add(shaped(scores, batch, [3], length, length), mask)
    if softmax_by_head:
        weights = shaped(net.Softmax(scores), merged, length, length)
    else:
        weights = net.Softmax(shaped(scores, merged, length, length))
    y = shaped(net.MatMul(weights, v), batch, [3], length, [8])
    check(net, y, "attention", draw(1, 1), draw(3, 20), on=[HOST], tolerance=2e-5)
