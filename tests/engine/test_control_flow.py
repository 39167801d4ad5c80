"""If, Loop and Scan inside plans, against ONNX Runtime."""

import threading

import numpy as np
import onnxruntime
import pytest
from support.onnx_text import assert_same, floats, parse
from support.random_control_flow import random_feeds, random_model

import octavo
from octavo.compiler import pipeline
from octavo.errors import ClosedError, InvalidIndexError, InvalidValueError

YES, NO = np.array(True), np.array(False)


def peer(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def agreeing(model, *feed_sets):
    ours, theirs = octavo.InferenceSession(model, threads=1), peer(model)
    for feeds in feed_sets:
        assert_same(ours.run(None, feeds), theirs.run(None, feeds))
    assert [step for step in ours.check_steps(feed_sets[-1]) if step.faults] == []
    return ours


def kinds(session, feeds):
    return [step.kind for step in session.profile(feeds, runs=1)]


def plans(session):
    return len(list(session._engine.compiled()))


@pytest.mark.parametrize("seed", range(24))
def test_random_control_flow(seed):
    rng = np.random.default_rng(seed)
    agreeing(random_model(seed), *(random_feeds(rng) for _ in range(4)))


CHOICE = """g (float[n, 4] x, %s) => (y) {
    %s
    y = If(c) <then_branch = t () => (r) { p = MatMul(x, w)  r = Relu(p) },
               else_branch = e () => (r) { r = ReduceSum(x) }> }"""
BY_RATE = parse(CHOICE % ("int64 rate", "c = Equal(rate, high)"), w=floats(4, 3), high=np.array(16))


def rates(*pairs):
    return [{"x": floats(n, 4), "rate": np.array(rate)} for n, rate in pairs]


def test_a_scalar_input_chooses_among_plans_without_branches():
    feeds = rates((1, 16), (5, 8), (3, 16), (1, 0), (2, 17))
    session = agreeing(BY_RATE, *feeds)
    assert plans(session) == 2
    assert [step.operators for step in session.profile(feeds[0], runs=1)] == [("MatMul", "Relu")]


def test_scalars_that_are_no_sizes_still_choose():
    agreeing(BY_RATE, *rates((2, -16), (2, 16), (3, 2**63 - 1), (3, -(2**63)), (2, 2**32 + 16)))


def test_a_scalar_that_decides_a_branch_still_wraps():
    test = "big = Mul(k, k)  wrapped = Less(big, zero)  used = Greater(k, zero)"
    test += "  c = And(wrapped, used)"
    model = parse(CHOICE % ("int32 k", test), w=floats(4, 3), zero=np.array(0, np.int32))
    agreeing(model, *({"x": floats(2, 4), "k": np.array(k, np.int32)} for k in (3, 50_000)))


def test_each_decision_has_its_own_cached_plan(monkeypatch):
    agreeing(BY_RATE, *rates((2, 8), (2, 16)))
    monkeypatch.setattr(pipeline, "compile_stage", None)
    agreeing(BY_RATE, *rates((4, 16), (4, 8)))


def test_a_shape_chooses_a_rank():
    text = """g (float[n, m] x) => (y) {
        m = Shape<start = 1>(x)  c = Equal(m, one)
        z = If(c) <then_branch = t () => (r) { r = Squeeze(x, one) },
                   else_branch = e () => (r) { r = Identity(x) }>
        y = Neg(z) }"""
    feeds = [{"x": floats(*shape)} for shape in ((3, 1), (3, 2), (7, 1), (1, 9), (2, 0))]
    session = agreeing(parse(text, one=np.int64([1])), *feeds)
    assert plans(session) == 2
    assert kinds(session, feeds[0]) == ["elementwise"]


GUARDED = """g (float[n] x) => (y) {
    top = ReduceMax<keepdims = 0>(x)  c = Greater(top, level)
    y = If(c) <then_branch = t () => (r) { r = Gather(x, far) },
               else_branch = e () => (r) { r = Neg(top) }> }"""


def test_a_branch_that_is_not_taken_cannot_fail():
    model = parse(GUARDED, level=np.array(5, np.float32), far=np.array(6))
    short, long = ({"x": np.arange(n, dtype=np.float32)} for n in (3, 9))
    session = agreeing(model, short, long, {"x": floats(4)}, {"x": floats(8)})
    assert "if" in kinds(session, long)
    assert "dynamic" not in kinds(session, long)
    with pytest.raises(InvalidIndexError):
        session.run(None, {"x": np.float32([9, 9])})


RECURRENT = """g (float[t, 1, 4] x, float[1, 4] start) => (last, all) {
    last, all = Scan(start, x) <num_scan_inputs = 1,
        body = b (float[1, 4] h, float[1, 4] item) => (float[1, 4] next, float[1, 4] row) {
            p = MatMul(h, w)  s = Add(p, item)  next = Tanh(s)  row = Identity(next) }> }"""


def test_bodies_are_fused_and_reported():
    feeds = [{"x": floats(t, 1, 4), "start": floats(1, 4)} for t in (1, 7)]
    session = agreeing(parse(RECURRENT, w=floats(4, 4)), *feeds)
    assert plans(session) == 1
    for steps in (session.steps(), session.profile(feeds[1], runs=2)):
        assert all(step.is_native for step in steps)
        (product,) = (step for step in steps if step.kind == "matmul")
        assert product.operators == ("MatMul", "Add", "Tanh")
        assert ("Scan",) in (step.operators for step in steps)
    assert product.multiply_adds == 7 * 16
    checked = {step.value: step.elements for step in session.check_steps(feeds[1])}
    assert checked["next"] == 7 * 4


def test_a_wrong_value_in_one_iteration_is_found():
    session = octavo.InferenceSession(parse(RECURRENT, w=floats(4, 4)))
    executor = session._engine.variants[0].executor

    def walk(*arguments, original=executor.walk):
        seen = 0
        for stop in original(*arguments):
            summary = executor.plan.steps[stop.step].summary
            if summary.kind == "matmul" and (seen := seen + 1) == 3:
                stop.read(summary.results[-1][1])[0, 0] += 1
            yield stop

    executor.walk = walk
    checked = session.check_steps({"x": floats(5, 1, 4), "start": floats(1, 4)})
    assert [(step.value, step.faults) for step in checked if step.faults] == [("next", 1)]


def counting(nodes, size=8, **arrays):
    text = f"""g (int64 n, float[{size}] x) => (y) {{
        y = Loop(n, yes, x) <body = b (int64 i, bool go, float[?] a) => (bool more, float[?] r) {{
            more = Identity(go)  {nodes} }}> }}"""
    return parse(text, yes=YES, **arrays)


@pytest.mark.parametrize(
    ("nodes", "copies"),
    [
        ("r = Add(a, x)", 1),
        ("at = Reshape(i, one)  new = Cast<to = 1>(at)  r = ScatterElements(a, at, new)", 1),
        ("p = Slice(a, back, far, zero, back)  r = Sub(a, p)", 2),
        ("p = Gather(a, zero)  r = Add(a, p)", 2),
    ],
)
def test_a_carried_value_is_overwritten_if_it_is_no_longer_read(nodes, copies):
    names = {"one": 1, "back": -1, "far": -(2**63), "zero": 0}
    model = counting(nodes, "m", **{name: np.int64([n]) for name, n in names.items()})
    feeds = [{"n": np.array(3), "x": floats(m)} for m in (5, 37, 20_001)]
    assert kinds(agreeing(model, *feeds), feeds[0]).count("copy") == copies


def test_a_loop_that_cannot_be_typed_leaves_no_assumption_behind():
    text = """g (float[n] x, float[m] z) => (y, d) {
        d = Sub(x, z)
        y = Loop(two, yes, d) <body = b (int64 i, bool go, float[?] a) => (more, r) {
            more = Identity(go)  r = Concat<axis = 0>(a, z) }> }"""
    model = parse(text, two=np.array(2), yes=YES)
    agreeing(model, *({"x": floats(n), "z": floats(n) + 1} for n in (3, 0, 5)))


@pytest.mark.parametrize(("hop", "width", "shift"), [(1, 1, 0), (3, 5, 0), (-2, 2, 6), (2, 3, -3)])
def test_a_window_that_the_counter_moves(hop, width, shift):
    text = """g (int64 n, float[2, m] x) => (y) {
        y = Loop(n, yes) <body = b (int64 i, bool go) => (bool more, float[2] r) {
            more = Identity(go)  moved = Mul(i, hop)
            from = Add(moved, shift)  to = Add(from, width)
            window = Slice(x, from, to, one)  r = ReduceSum<keepdims = 0>(window, one) }> }"""
    numbers = {"hop": hop, "width": width, "shift": shift, "one": 1}
    model = parse(text, yes=YES, **{name: np.int64([n]) for name, n in numbers.items()})
    inside = {"n": np.array(4), "x": floats(2, 14)}
    beyond = ({"n": np.array(n), "x": floats(2, m)} for n, m in ((4, 13), (5, 14), (4, 3), (0, 9)))
    session = agreeing(model, inside, *beyond, inside)
    assert ("dynamic" in kinds(session, inside)) == (shift < 0)


def test_each_iteration_observes_its_own_range():
    nodes = "h = Mul(a, tenth)  q, s, z = DynamicQuantizeLinear(h)  r = DequantizeLinear(q, s, z)"
    feeds = {"n": np.array(4), "x": floats(8) * 10_000}
    session = agreeing(counting(nodes, tenth=np.float32([0.1])), feeds)
    assert "dynamic" not in kinds(session, feeds)


def test_numpy_steps_and_bad_indices_inside_a_loop():
    model = counting("p = Gather(x, i)  q = Add(a, p)  r = Asinh(q)")
    session = agreeing(model, *({"n": np.array(n), "x": floats(8)} for n in (0, 8, 3)))
    with pytest.raises(InvalidIndexError, match="index 8 is out of range"):
        session.run(None, {"n": np.array(9), "x": floats(8)})
    agreeing(model, {"n": np.array(2), "x": floats(8)})


def test_an_endless_loop_can_be_cancelled():
    session, options = octavo.InferenceSession(counting("r = Tanh(a)")), octavo.RunOptions()
    threading.Timer(0.02, setattr, (options, "terminate", True)).start()
    with pytest.raises(ClosedError):
        session.run(None, {"n": np.array(2**62), "x": floats(8)}, options)


LIST = """g (float[n, 4] x, seq(float[4]) given) => (%s) {
    shape = Shape(x)  n = Gather(shape, zero)  empty = SequenceEmpty()
    list = Loop(n, yes, %s) <body = b (int64 i, bool go, seq(float[4]) s) => (more, longer) {
        more = Identity(go)  row = Gather(x, i)  item = Tanh(row)
        longer = SequenceInsert(s, item) }>
    stack = ConcatFromSequence<axis = 0, new_axis = 1>(list) }"""


def test_a_list_that_is_only_stacked_never_exists():
    model = parse(
        (LIST % ("stack", "empty")).replace(", seq(float[4]) given", ""), zero=np.array(0), yes=YES
    )
    session = agreeing(model, {"x": floats(1, 4)}, {"x": floats(9, 4)})
    assert plans(session) == 1
    assert "dynamic" not in kinds(session, {"x": floats(2, 4)})
    with pytest.raises(InvalidValueError, match="the sequence is empty"):
        session.run(None, {"x": floats(0, 4)})


def test_appending_leaves_the_given_list_alone():
    given = [floats(4)]
    model = parse(LIST % ("list, stack", "given"), zero=np.array(0), yes=YES)
    session = agreeing(model, *({"x": floats(n, 4), "given": given} for n in (0, 3, 5)))
    assert len(given) == 1
    assert "gather" in kinds(session, {"x": floats(2, 4), "given": given})


CACHED = """g (float[1, 2, t, 4] new, float[1, 2, p, 4] k, float[1, 2, p, 4] v, bool use)
    => (k2, v2) {
    k2, v2 = If(use) <
        then_branch = t () => (a, b) {
            a = Concat<axis = 2>(k, new)  other = Neg(new)  b = Concat<axis = 2>(v, other) },
        else_branch = e () => (a, b) { a = Abs(new)  b = Neg(new) }> }"""


def test_caches_grow_in_place_through_a_loop():
    cache = "float[1, 2, ?, 4]"
    text = f"""g (int64 n, float[1, 2, 1, 4] x, {cache} start) => (y, keys, values) {{
        y, keys, values = Loop(n, yes, x, start, start) <body =
            b (int64 i, bool go, float[1, 2, 1, 4] q, {cache} k, {cache} v) => (more, r, k2, v2) {{
                more = Identity(go)  t = Tanh(q)
                k2 = Concat<axis = 2>(k, q)  v2 = Concat<axis = 2>(v, t)
                turned = Transpose<perm = [0, 1, 3, 2]>(k2)  scores = MatMul(q, turned)
                shares = Softmax(scores)  r = MatMul(shares, v2) }}> }}"""
    feeds = [
        {"n": np.array(n), "x": floats(1, 2, 1, 4), "start": floats(1, 2, past, 4)}
        for n, past in ((90, 0), (5, 1), (3, 7))
    ]
    session = agreeing(parse(text, yes=YES), *feeds)
    assert plans(session) == 2
    assert kinds(session, feeds[0]).count("append") == 2
    assert "attention" in kinds(session, feeds[0])


def test_a_misnamed_axis_leaves_the_batch_size_free():
    model = parse(CACHED.replace("[1, 2, t", "[b, 2, p").replace("[1, 2, p", "[b, 2, p"))
    feeds = [
        {"new": floats(b, 2, 3, 4), **dict.fromkeys("kv", floats(b, 2, 0, 4)), "use": NO}
        for b in (1, 2, 5)
    ]
    assert plans(agreeing(model, *feeds)) == 1


def test_caches_grow_in_place_through_a_merged_decoder():
    model = parse(CACHED)
    ours, theirs = octavo.InferenceSession(model), peer(model)
    history = [[floats(1, 2, 0, 4)] * 2]
    for turn in range(5):
        k, v = history[-1]
        feeds = {"new": floats(1, 2, 1, 4) + turn, "k": k, "v": v, "use": np.array(turn > 0)}
        history.append(ours.run(None, feeds))
        assert_same(history[-1], theirs.run(None, feeds))
    assert all(map(np.shares_memory, history[-1], history[-2]))
    assert plans(ours) == 2
