"""Sizes that pass through a model's arithmetic or its data need only a few plans in all."""

import numpy as np
import pytest
from support.nets import Net, normal

END = 2**63 - 1
LENGTHS = [*range(2, 30), 47, 48, 49, 96, 100]


def length_of(net, x, axis=0):
    return net.Shape(x, start=axis, end=axis + 1)


def padded(net, x, before, after, **attributes):
    return net.Pad(x, net.Concat(before, after, axis=0), None, [0], **attributes)


def centered(net, x, **attributes):
    gap = net.Sub([48], length_of(net, x))
    half = net.Div(gap, [2])
    return padded(net, x, half, net.Sub(gap, half), **attributes)


def to_a_multiple(net, x, mode):
    return padded(net, x, [0], net.Mod(net.Neg(length_of(net, x)), [8]), mode=mode)


def repeated_to_fill(net, x):
    repeats = net.Div(net.Add(length_of(net, x), [47]), length_of(net, x))
    return net.Slice(net.Tile(x, net.Concat(repeats, [1], axis=0)), [0], [48])


def split_at_twenty(net, x):
    head = net.Min(length_of(net, x), [20])
    parts = net.Concat(head, net.Sub(length_of(net, x), head), axis=0)
    return net.Concat(*net.Split(x, parts, outputs=2)[::-1], axis=0)


# Each takes [n, 3], and is listed with the most plans that it may need.
MODELS = {
    "pad or crop": (1, lambda net, x: padded(net, x, [0], net.Sub([48], length_of(net, x)))),
    "center": (1, centered),
    "center by edges": (1, lambda net, x: centered(net, x, mode="edge")),
    "center by wrapping": (2, lambda net, x: centered(net, x, mode="wrap")),
    "reflect to a multiple": (2, lambda net, x: to_a_multiple(net, x, "reflect")),
    "center crop": (1, lambda net, x: net.CenterCropPad(x, [48], axes=[0])),
    "first twenty": (2, lambda net, x: net.Slice(x, [0], [20])),
    "last twenty": (2, lambda net, x: net.Slice(x, [-20], [END])),
    "trim both ends": (2, lambda net, x: net.Slice(x, [9], [-9])),
    "from either end": (2, lambda net, x: net.Slice(x, net.Sub([48], length_of(net, x)), [END])),
    "up to either end": (2, lambda net, x: net.Slice(x, [0], net.Sub(length_of(net, x), [20]))),
    "repeat to fill": (1, repeated_to_fill),
    "split": (1, split_at_twenty),
    "count the rest": (2, lambda net, x: net.Range(net.Gather(net.Shape(x), 0), 48, 1)),
    "antialias": (1, lambda net, x: net.Resize(x, None, None, [8, 3], mode="linear", antialias=1)),
}


def plans_for(net, y, feed_sets):
    program = net.program(y)
    for feeds in feed_sets:
        (got,), (want,) = program.run(feeds), net.unfused([y], feeds)
        np.testing.assert_allclose(got, want, 1e-6, 1e-6, strict=True)
    return program


@pytest.mark.parametrize("name", MODELS)
def test_a_length_on_either_side_of_a_fixed_one(name):
    rng, net, (most, build) = np.random.default_rng(0), Net(), MODELS[name]
    y = build(net, net.input(normal(rng, 40, 3), "n"))
    program = plans_for(net, y, [[normal(rng, n, 3)] for n in LENGTHS])
    assert len(list(program.compiled())) <= most


def kinds_in(program):
    for variant in program.variants:
        yield from (step.summary.kind for step in variant.executor.plan.steps)
        for nested in variant.programs:
            yield from kinds_in(nested)


@pytest.mark.parametrize("way", ["sizes", "scales", "policy"])
def test_letterboxing(way):
    rng, net = np.random.default_rng(0), Net()
    x = net.input(normal(rng, 1, 3, 20, 30), "_ _ h w")
    sides = net.Cast(net.Shape(x, start=2), to=1)
    scale = net.ReduceMin(net.Div(np.float32(24), sides))
    given = {
        "sizes": lambda: (None, net.Cast(net.Round(net.Mul(sides, scale)), to=7)),
        "scales": lambda: (net.Concat(scale, scale, axis=0),),
        "policy": lambda: (None, [24, 24]),
    }[way]()
    policy = {"keep_aspect_ratio_policy": "not_larger"} if way == "policy" else {}
    resized = net.Resize(x, None, *given, axes=[2, 3], mode="linear", antialias=1, **policy)
    gaps = net.Sub([24, 24], net.Shape(resized, start=2))
    halves = net.Div(gaps, [2])
    y = net.Pad(resized, net.Concat(halves, net.Sub(gaps, halves), axis=0), None, [2, 3])
    shapes = [(h, w) for h in (7, 13, 33, 60) for w in (9, 31, 50)]
    program = plans_for(net, y, [[normal(rng, 1, 3, *shape)] for shape in shapes])
    kinds = list(kinds_in(program))
    assert len(list(program.compiled())) == 3
    assert "sample" in kinds and "numpy" not in kinds


def test_the_count_of_top_k_may_be_data():
    rng, net = np.random.default_rng(0), Net()
    _, y = net.TopK(net.input(normal(rng, 30), "n"), net.input([3]), outputs=2)
    program = plans_for(net, y, [[normal(rng, n), np.int64([n // 2])] for n in LENGTHS[2:]])
    assert list(kinds_in(program)) == ["rank"]


def test_suppression_compiles_once_for_any_count_of_boxes():
    def detections(count):
        return [rng.random((1, count, 4), np.float32), rng.random((1, 2, count), np.float32)]

    rng, net = np.random.default_rng(0), Net()
    boxes, scores = map(net.input, detections(9), ("_ n", "_ _ n"))
    y = net.NonMaxSuppression(boxes, scores, [END], np.float32([0.3]))
    assert list(kinds_in(plans_for(net, y, map(detections, [0, *LENGTHS])))) == ["rank"]


@pytest.mark.parametrize("mask_rank", [1, 2, 3])
def test_selecting_and_assigning_by_a_mask(mask_rank):
    def feeds(n):
        return [normal(rng, n, 3, 2), rng.random((n, 3, 2)[:mask_rank]) < 0.7]

    rng, net = np.random.default_rng(0), Net()
    x, mask = (net.input(array, "n") for array in feeds(9))
    places = net.Transpose(net.NonZero(mask))
    y = net.ScatterND(x, places, net.Neg(net.GatherND(x, places)))
    program = plans_for(net, y, map(feeds, LENGTHS[8:]))
    assert len(list(program.compiled())) == 2
    assert {"gather", "scatter"} <= set(kinds_in(program))
