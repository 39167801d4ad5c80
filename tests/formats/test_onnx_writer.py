"""A model that is read and written again is valid, and gives ONNX Runtime the same results."""

import numpy as np
import onnx
import onnxruntime
import pytest
from support.onnx_text import assert_same, floats, parse, run

from octavo import OctavoError
from octavo.formats.onnx_document import read_document
from octavo.formats.onnx_writer import write_onnx

X = floats(2, 4, 3, 5)
ENDS = "g (float[2, 4, 3, 5] x) => (float[?, ?, ?, ?] y)"
STEP = "b (float[5] s, float[5] e) => (float[5] t, float[5] o) { t = Add(s, e)  o = Mul(t, k) }"
CASES = {
    "broadcast from an axis": (6, "y = Mul<broadcast = 1, axis = 1>(x, v)", {"v": floats(4)}),
    "slopes": (6, "y = PRelu(x, v)", {"v": floats(4)}),
    "softmax over trailing axes": (11, "y = LogSoftmax<axis = 2>(x)", {}),
    "upsample": (9, "y = Upsample(x, s)", {"s": np.float32([1, 1, 2, 3])}),
    "shrink": (10, "y = Resize(x, s)", {"s": np.float32([1, 1, 2, 0.6])}),
    "parameters by group": (
        18,
        "y = GroupNormalization<num_groups = 2>(x, v, v)",
        {"v": floats(2)},
    ),
    "attributes that became inputs": (
        9,
        """p = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 1], value = 2.0>(x)  c = Clip<min = -0.5>(p)
        a, b = Split<axis = 1>(c)  y = ReduceMean<axes = [2]>(b)""",
        {},
    ),
    "window": (17, "w = HammingWindow(n)  y = Mul(x, w)", {"n": np.array(5)}),
    "loop in a branch": (
        13,
        """k = Abs(x)  y = If<
            then_branch = t () => (float[?, ?, ?, ?] r) {
                r, all = Loop<body = b (int64 i, bool c, float[?, ?, ?, ?] s)
                    => (bool d, float[?, ?, ?, ?] u, float f) {
                        d = Identity(c)  f = Cast<to = 1>(i)  m = Mul(k, f)  u = Add(s, m) }
                >(n, yes, x) },
            else_branch = e () => (float[?, ?, ?, ?] r) { r = Identity(k) }>(yes)""",
        {"n": np.array(3), "yes": np.array(True)},
    ),
    "sequences and optionals": (
        18,
        """s = SplitToSequence(x)  o = Optional(s)  t = OptionalGetElement(o)
        y = ConcatFromSequence<axis = 1>(t)""",
        {},
    ),
}


def rewritten(model, path):
    write_onnx(read_document(model), path)
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("case", CASES)
def test_every_internal_form_is_written_as_standard_operators(case, path):
    opset, nodes, arrays = CASES[case]
    model = parse(f"{ENDS} {{ {nodes} }}", opset, **arrays)
    expected = run(model, x=X)
    assert_same(rewritten(model, path).run(None, {"x": X}), expected)
    assert_same(run(path, x=X), expected)


@pytest.mark.parametrize(("opset", "first", "batch"), [(8, '"", ', "2, "), (16, "", "")])
def test_scans(opset, first, batch, path):
    text = f"""g (float[{batch}5] h, float[{batch}3, 5] x, float[5] k)
        => (float[{batch}5] last, float[{batch}3, 5] y) {{
        last, y = Scan<num_scan_inputs = 1, body = {STEP}>({first}h, x) }}"""
    lead = [2] if batch else []
    model, feeds = parse(text, opset), {"h": floats(*lead, 5), "x": floats(*lead, 3, 5)}
    feeds["k"] = floats(5) + 1
    assert_same(rewritten(model, path).run(None, feeds), run(model, **feeds))


def test_a_scan_with_lengths_is_refused(path):
    text = f"""g (int64[2] n, float[2, 5] h, float[2, 3, 5] x, float[5] k) => (float[2, 5] last) {{
        last, y = Scan<num_scan_inputs = 1, body = {STEP}>(n, h, x) }}"""
    with pytest.raises(OctavoError, match="sequence_lens"):
        write_onnx(read_document(parse(text, 8)), path)


def test_ports_keep_their_names_whatever_computes_them(path):
    text = """g (float[n] x, float[2] default, float[2] unused)
        => (float[n] same, float[n] once, float[n] twice, float[2] stored) {
        same = local.Pass(x)  [act] a = local.Act(x)  [act] once = local.Act(a)
        twice = local.Pass(once)  stored = local.Pass(default) }
        <domain: "local", opset_import: ["" : 21]> Pass (a) => (b) { b = Identity(a) }
        <domain: "local", opset_import: ["" : 21]> Act (a) => (b) { [inner] b = Sin(a) }"""
    model = parse(text, default=floats(2), unused=floats(2))
    feeds = {"x": floats(3), "default": floats(2) + 1, "unused": floats(2)}
    assert_same(rewritten(model, path).run(None, feeds), run(model, **feeds))
    written = onnx.load(path)
    assert (written.graph.input, written.graph.output) == (model.graph.input, model.graph.output)
    assert not written.functions


def test_a_length_that_is_data_stays_data(path):
    text = """g (float[1, 2, 16] q, float[1, 2, 8] k, int32[1] last, int32 total)
        => (float[1, 2, 16] y) { y, keys, values = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1>(q, k, k, "", "", last, total) }"""
    model = parse(text)
    model.opset_import.add(domain="com.microsoft", version=1)
    feeds = {"q": floats(1, 2, 16), "k": floats(1, 2, 8), "last": np.int32([1])}
    feeds["total"] = np.array(2, np.int32)
    assert_same(rewritten(model, path).run(None, feeds), run(model, **feeds))
    assert len(onnx.load(path).graph.node) == 1
