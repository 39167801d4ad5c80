"""Control flow, sequences and optionals."""

import numpy as np
import pytest
from support.onnx_text import assert_matches_peer, assert_same, floats, parse, run

from octavo.errors import InvalidIndexError, InvalidTypeError, InvalidValueError
from octavo.ops.core.build import evaluate

LOOP = """g (int64 n, bool c, float[2] x, float[2] step, float limit)
    => (float[2] y, float[?, 2] all) {
    y, all = Loop(%s, x) <body = b (int64 i, bool go, float[2] a)
                                    => (bool more, float[2] sum, float[2] kept) {
        sum = Add(a, step)
        top = ReduceMax<keepdims = 0>(sum)
        more = Less(top, limit)
        kept = If(more) <then_branch = t () => (float[2] r) { r = Mul(sum, x) },
                         else_branch = e () => (float[2] r) { r = Neg(step) }>
    }> }"""
SUM = """body = b (float[2] s, float[2] item) => (float[2] t, float[2] u) {
    scaled = Mul(item, k)  t = Add(s, scaled)  u = Identity(t) }"""


@pytest.mark.parametrize("ends", ["n, c", 'n, ""', '"", c'])
@pytest.mark.parametrize(("n", "c"), [(2, True), (9, True), (0, True), (3, False)])
def test_loop_with_a_nested_body(ends, n, c):
    feeds = {"x": np.float32([1, 2]), "step": np.float32([1, 1]), "limit": np.array(6, np.float32)}
    assert_matches_peer(parse(LOOP % ends), n=np.array(n), c=np.array(c), **feeds)


@pytest.mark.parametrize("outer", ["", "[1]"])
@pytest.mark.parametrize(("counter", "condition"), [("", "[1]"), ("[1]", "")])
def test_the_counter_and_the_condition_have_the_ranks_that_the_body_declares(
    outer, counter, condition
):
    text = f"""g (int64{outer} n, bool{condition} c) => (int64[] y, bool[] z) {{
        y, z = Loop(n, c) <body = b (int64{counter} i, bool{condition} go) => (more, j, went) {{
            more = Identity(go)  j = Identity(i)  went = Identity(go) }}> }}"""
    n, c = np.full((1,) * bool(outer), 3), np.full((1,) * bool(condition), True)
    assert_matches_peer(parse(text), n=n, c=c)


def test_a_condition_is_one_bool():
    branches = "<then_branch = t () => (c) {}, else_branch = e () => (c) {}>"
    model = parse(f"g (c) => (y) {{ y = If(c) {branches} }}")
    with pytest.raises(InvalidValueError, match="If: the condition must be a tensor of one"):
        run(model, c=np.array([True, False]))
    with pytest.raises(InvalidTypeError, match="must be bool"):
        run(model, c=np.array(1))


@pytest.mark.parametrize(
    "settings",
    [
        "scan_input_axes = [0]",
        "scan_input_axes = [-1], scan_output_axes = [1]",
        "scan_input_directions = [1]",
        "scan_output_directions = [1], scan_output_axes = [-1]",
    ],
)
def test_scan(settings):
    text = f"""g (float[2] start, float[2, 2] x, float k) => (y, z) {{
        y, z = Scan(start, x) <num_scan_inputs = 1, {settings}, {SUM}> }}"""
    assert_matches_peer(parse(text), start=floats(2), x=floats(2, 2), k=np.array(3, np.float32))


@pytest.mark.parametrize("direction", [0, 1])
def test_scan_over_a_batch_of_lengths(direction):
    text = f"""g (int64[3] lengths, float[3, 2] start, float[3, 4, 2] x) => (y, z) {{
        y, z = Scan(lengths, start, x) <num_scan_inputs = 1, directions = [{direction}],
                                        {SUM}> }}"""
    model = parse(text, opset=8, k=np.float32([2, 3]))
    assert_matches_peer(model, lengths=np.int64([4, 1, 3]), start=floats(3, 2), x=floats(3, 4, 2))


def test_sequence_map_with_a_captured_value():
    text = """g (seq(float[?]) s, float k) => (seq(float[?]) y) {
        y = SequenceMap(s) <body = b (float[?] a) => (float[?] r) { r = Mul(a, k) }> }"""
    assert_same(run(parse(text), s=[floats(2), floats(3)], k=2), [[floats(2) * 2, floats(3) * 2]])
    assert run(parse(text), s=[], k=2) == [[]]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = SplitToSequence<axis = 1, keepdims = 0>(x)",
        "y = SplitToSequence<axis = -1>(x, two)",
        "s = SplitToSequence(x) t = SequenceErase(s) y = SequenceInsert(t, x, last)",
        "s = SplitToSequence(x) t = SequenceErase(s, last) y = SequenceAt(s, last)",
        "s = SequenceConstruct(x, x) y = ConcatFromSequence<axis = -1, new_axis = 1>(s)",
        "s = SequenceEmpty() t = SequenceInsert(s, x) u = Identity(t) y = SequenceLength(u)",
        "o = Optional(x) y = OptionalGetElement(o)",
    ],
)
def test_sequences(nodes):
    model = parse(f"g (float[3, 5] x) => (y) {{ {nodes} }}", two=np.array(2), last=np.array(-1))
    assert_matches_peer(model, x=floats(3, 5))


@pytest.mark.parametrize(
    ("name", "inputs", "error"),
    [
        ("SequenceAt", [[floats(1)], np.array(1)], InvalidIndexError),
        ("SequenceAt", [[floats(1)], np.array(-2)], InvalidIndexError),
        ("SequenceErase", [[]], InvalidIndexError),
        ("SequenceInsert", [[floats(1)], np.int8([1])], InvalidTypeError),
        ("SequenceLength", [floats(2)], InvalidTypeError),
        ("SplitToSequence", [floats(3), np.array([1, 1])], InvalidValueError),
        ("OptionalGetElement", [None], InvalidValueError),
    ],
)
def test_bad_sequences(name, inputs, error):
    with pytest.raises(error):
        evaluate(name, inputs, {})
