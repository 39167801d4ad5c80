"""Values that must not decide a range, and constants that are no weights."""

import numpy as np
import pytest
from support.float_models import error, in_octavo, in_peer, linear, normal, quantize
from support.onnx_text import parse

GAINS = np.geomspace(0.005, 1, 8, dtype=np.float32).reshape(8, 1, 1, 1)
IMAGES = "(float[1, 8, 8, 8] x) => (float[1, 8, ?, ?] y)"
FILTERS = {"w": normal(0, 8, 8, 1, 1, scale=0.3), "v": normal(1, 8, 8, 1, 1, scale=0.3)}


def image(seed):
    return {"x": normal(seed, 1, 8, 8, 8)}


def groups_of_unlike_sizes():
    text = f"g {IMAGES} {{ t = ConvTranspose<group = 8, strides = [2, 2]>(x, w)  y = Mul(t, g) }}"
    return parse(text, w=normal(0, 8, 1, 4, 4) * GAINS, g=1 / GAINS[:, 0]), image


def dead_input():
    text = f"g {IMAGES} {{ a = Conv(x, w, low)  r = Relu(a)  y = Conv(r, v, b) }}"
    return parse(text, low=np.full(8, -50, np.float32), b=normal(2, 8) / 100, **FILTERS), image


def fill_before_pooling():
    text = f"""g {IMAGES} {{ a = Conv(x, w)  p = Pad(a, pads, fill)
        m = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(p)  y = Conv(m, v) }}"""
    pads = np.array([0, 0, 0, 0, 0, 0, 1, 1])
    return parse(text, pads=pads, fill=np.float32(-np.inf), **FILTERS), image


def slice_beside_large_channels():
    text = f"""g {IMAGES} {{ near = Slice(x, zero, four, one)  far = Slice(x, four, eight, one)
        a = Conv(near, w)  b = Conv(far, v)  y = Add(a, b) }}"""
    ends = {"zero": [0], "one": [1], "four": [4], "eight": [8]}
    filters = {"w": normal(0, 8, 4, 1, 1), "v": normal(1, 8, 4, 1, 1, scale=1e-3)}
    model = parse(text, **{name: np.array(x) for name, x in ends.items()}, **filters)
    sizes = np.float32([1, 1000]).repeat(4)[:, None, None]
    return model, lambda seed: {"x": image(seed)["x"] * sizes}


def table_of_indices():
    text = """g (float[6, 64] x, int64[6] at) => (float[6, 16] y) { t = Gather(table, at)
        i = Cast<to = 7>(t)  q = MatMul(x, w)  y = GatherElements<axis = 1>(q, i) }"""
    table = np.float32(np.random.default_rng(0).integers(0, 64, (40, 16)))
    model = parse(text, w=normal(0, 64, 64), table=table)
    return model, lambda seed: {"x": normal(seed, 6, 64), "at": np.arange(6) + seed}


def nan_in_padding():
    text = """g (float[6, 64] x, bool[6, 1] keep) => (float[6, 64] y) {
        m = Where(keep, x, nan)  p = MatMul(m, w)  y = Where(keep, p, zero) }"""
    model = parse(text, w=normal(0, 64, 64), nan=np.float32(np.nan), zero=np.float32(0))
    return model, lambda seed: {"x": normal(seed, 6, 64), "keep": np.arange(6)[:, None] < 4}


@pytest.mark.parametrize(
    "make",
    [
        *(groups_of_unlike_sizes, dead_input, fill_before_pooling),
        *(slice_beside_large_channels, table_of_indices, nan_in_padding),
    ],
)
def test_they_cost_no_accuracy_even_with_no_budget(make, target):
    model, sample = make()
    quantize(model, target, "static", map(sample, range(1, 15)), np.inf)
    for run in (in_octavo, in_peer):
        assert error(run(target, sample(20)), in_peer(model, sample(20))) < 0.04


def test_a_mask_does_not_hide_the_error(target):
    weights, allowed = normal(0, 64, 32), np.arange(32) % 8 > 0
    model, feeds = linear(weights, np.float32(np.where(allowed, 0, -1e9))), {"x": normal(0, 64, 64)}
    report = quantize(model, target, "int4", [feeds])
    real = error(in_octavo(target, feeds)[:, allowed], (feeds["x"] @ weights)[:, allowed])
    assert report.error == pytest.approx(real, rel=0.01)
