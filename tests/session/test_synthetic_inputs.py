"""Invented inputs are valid for the usual kinds of model."""

import numpy as np
import pytest
from support.onnx_text import floats, parse

import octavo
from octavo.graph.model import Port
from octavo.session.synthetic_inputs import invent_feeds


def invent(inputs, **dims):
    ports = [Port(name, "tensor", shape, dtype) for name, (dtype, shape) in inputs.items()]
    return invent_feeds(ports, dims)


def decoder(batch, new, past, total):
    return {
        "input_ids": ("int64", [batch, new]),
        "attention_mask": ("int64", [batch, total]),
        "position_ids": ("int64", [batch, new]),
        "past_key_values.0.key": ("float32", [batch, 3, past, 64]),
        "use_cache_branch": ("bool", [1]),
    }


def test_an_encoder_gets_tokens_and_a_full_mask():
    names = ("input_ids", "attention_mask", "token_type_ids")
    ids, mask, types = invent(dict.fromkeys(names, ("int32", ["b", "s"])), b=2).values()
    assert (ids.shape, ids.dtype) == ((2, 128), np.int32)
    assert 0 < ids.min() < ids.max() < 16
    assert mask.all()
    assert not types.any()


@pytest.mark.parametrize(
    "names",
    [
        ("batch_size", "sequence_length", "past_sequence_length", "total_sequence_length"),
        ("b", "n", "p", "p + n"),
        ("s0", "s1", "s2", "s3"),
    ],
)
def test_a_decoders_mask_and_positions_follow_its_cache(names):
    _, mask, positions, cache, cached = invent(decoder(*names)).values()
    assert (mask.shape, cache.shape, positions[0, 0], cached) == ((1, 128), (1, 3, 0, 64), 0, False)
    step = invent(decoder(*names), **{names[1]: 2, names[2]: 9})
    _, mask, positions, cache, cached = step.values()
    assert (mask.shape, cache.shape, cached) == ((1, 11), (1, 3, 9, 64), True)
    assert positions.tolist() == [[9, 10]]


@pytest.mark.parametrize(
    ("name", "declared", "shape"),
    [
        ("pixel_values", ["batch", "num_channels", "height", "width"], (1, 3, 224, 224)),
        ("image", [None, None, None, 3], (1, 224, 224, 3)),
        ("input_values", ["batch", "sequence"], (1, 16_000)),
        ("x", ["sequence", "batch", 4], (128, 1, 4)),
        ("x", [], ()),
    ],
)
def test_default_sizes(name, declared, shape):
    assert invent({name: ("float32", declared)})[name].shape == shape


def test_a_whole_shape_also_sets_its_named_dimensions():
    feeds = invent(
        {"x": ("uint8", ["n", None]), "y": ("float16", ["n"]), "z": ("bool", None)}, x=(5, 7), z=2
    )
    assert [array.shape for array in feeds.values()] == [(5, 7), (5,), (2,)]


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"m": 1}, 'named dimensions are "n"'),
        ({"n": (1, 2)}, "one size"),
        ({"x": (1, 2, 3)}, "2 dimensions, not 3"),
        ({"n": -1}, "at least 0"),
        ({"n": 2**60}, "bytes"),
    ],
)
def test_bad_sizes_are_refused(dims, message):
    with pytest.raises(octavo.OctavoError, match=message):
        invent({"x": ("float32", ["n", 4])}, **dims)


def test_a_size_that_the_weights_fix_is_found():
    model = parse("g (float[n, k] x) => (float[n, 3] y) { y = MatMul(x, w) }", w=floats(37, 3))
    session = octavo.InferenceSession(model)
    feeds = session.invent_feeds({"n": 2})
    assert feeds["x"].shape == (2, 37)
    np.testing.assert_array_equal(feeds["x"], session.invent_feeds({"n": 2})["x"])
    assert session.run(None, feeds)[0].shape == (2, 3)


def test_tokens_are_no_more_than_there_are_positions():
    text = """g (float[1, n] x, float[1, m] mask) => (float[1, n] y) {
        length = Shape<start = 1>(x)  positions = Slice(table, zero, length)
        placed = Add(x, positions)  y = Mul(placed, mask) }"""
    session = octavo.InferenceSession(parse(text, table=floats(77), zero=np.array([0])))
    assert session.run(None, session.invent_feeds())[0].shape == (1, 77)
    assert session.run(None, session.invent_feeds({"m": 9}))[0].shape == (1, 9)


def test_a_sequence_is_not_invented():
    model = parse("g (seq(float[n]) x) => (int64 y) { y = SequenceLength(x) }")
    with pytest.raises(octavo.OctavoError, match=r'"x" is seq.*cannot be invented'):
        octavo.InferenceSession(model).invent_feeds()
