"""Loops as tf2onnx and PyTorch write `while`, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from support.onnx_text import assert_same, floats, parse

import octavo

RECURRENT = """g (float[t, 2, 4] x, float[2, 8] start, float[8] bias) => (last, all, w_after) {
    length = Shape<end = 1>(x)  wide = Squeeze(length)  steps = Cast<to = 6>(wide)
    real_steps = Cast<to = 1>(steps)  real_first = Cast<to = 1>(first)
    starts = Less(real_first, real_steps)
    t_after, w_after, last, u_after, n_after, b_after, all = Loop(%s, starts, first, w, start, u,
        steps, bias) <body = b (int64 i, bool c, int32 time, float[4, 8] kernel, float[2, 8] h,
        float[8, 8] recurrent, int32 n, float[8] added)
        => (again, next, same, state, recurrent, n, added, float[2, 8] row) {
        step = Gather(x, time)  p = MatMul(step, kernel)  q = MatMul(h, recurrent)
        sum = Sum(p, q, added)  state = Tanh(sum)  row = Identity(state)  same = Identity(kernel)
        next = Add(time, stride)  real_next = Cast<to = 1>(next)  real_n = Cast<to = 1>(n)
        %s }> }"""
AS_FLOATS = "again = Less(real_next, real_n)"


def run(limit='""', condition=AS_FLOATS, first=0, stride=1):
    counts = {"first": np.array(first, np.int32), "stride": np.array(stride, np.int32)}
    limits = {"three": np.array(3), "endless": np.array(2**63 - 1)}
    model = parse(
        RECURRENT % (limit, condition), w=floats(4, 8), u=floats(8, 8) / 4, **counts, **limits
    )
    ours = octavo.InferenceSession(model, threads=1)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    theirs = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for length in (1, 0, 2, 3, 9):
        feeds = {"x": floats(length, 2, 4), "start": floats(2, 8), "bias": floats(8)}
        assert_same(ours.run(None, feeds), theirs.run(None, feeds))
    assert not any(step.faults for step in ours.check_steps(feeds))
    return ours.profile(feeds, runs=1)


def test_carried_weights_are_packed_once_and_the_steps_multiplied_together():
    steps = run()
    assert not {"dynamic", "pack"} & {step.kind for step in steps}
    assert [step.shape for step in steps if step.kind == "matmul"] == [(9, 2, 8), (2, 8)]


@pytest.mark.parametrize(
    "form",
    [
        {"first": 2},
        {"limit": "three"},
        {"limit": "endless", "condition": "again = Less(next, n)"},
        {"condition": "a = Less(i, three)  b = Less(next, n)  again = And(a, b)"},
        {"condition": "a = Less(i, endless)  b = Less(next, n)  again = And(a, b)"},
    ],
    ids=str,
)
def test_a_counter_below_a_size_gives_the_length_of_the_stack(form):
    assert "dynamic" not in {step.kind for step in run(**form)}


def test_another_stride_is_counted_by_running():
    kinds = {step.kind for step in run(stride=2)}
    assert "dynamic" in kinds
    assert "pack" not in kinds


def test_a_feed_overrides_a_carried_weight():
    text = """g (float[3] x, float[3] w) => (y) {
        y, same = Loop(two, "", x, w) <body = b (int64 i, bool c, float[3] a, float[3] k)
            => (c, r, k) { r = Mul(a, k) }> }"""
    session = octavo.InferenceSession(parse(text, two=np.array(2), w=np.float32([1, 2, 3])))
    x = np.ones(3, np.float32)
    assert session.run(None, {"x": x})[0].tolist() == [1, 4, 9]
    assert session.run(None, {"x": x, "w": 5 * x})[0].tolist() == [25, 25, 25]
