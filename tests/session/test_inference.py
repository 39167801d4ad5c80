"""The session's interface, its feeds and its outputs."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import MappingProxyType

import numpy as np
import onnx
import onnxruntime
import pytest
from support.onnx_text import floats, parse

import octavo
from octavo import backend
from octavo.errors import (
    ClosedError,
    InvalidIndexError,
    InvalidTypeError,
    InvalidValueError,
    UnsupportedError,
)
from octavo.session.engines import Unfused
from octavo.session.feeds import input_types

ADD = parse(
    """g (float[n, 3] x, float[3] w) => (float[n, 3] sum, float[n, 3] product) {
        sum = Add(x, w)  product = Mul(x, w) }""",
    w=np.float32([1, 2, 3]),
)
X = floats(2, 3)
SUM, PRODUCT = X + np.float32([1, 2, 3]), X * np.float32([1, 2, 3])


@pytest.fixture(params=[False, True], ids=["unfused", "fused"])
def open_session(request):
    return partial(octavo.InferenceSession, fuse=request.param)


def echo(declared, data):
    model = parse(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}")
    return octavo.InferenceSession(model, fuse=False).run(None, {"x": data})[0]


def test_a_program_for_onnx_runtime_runs_unchanged(tmp_path):
    model = onnx.ModelProto.FromString(ADD.SerializeToString())
    model.producer_name, model.model_version = "test", 3
    model.metadata_props.add(key="labels", value="a,b")
    onnx.save(model, path := tmp_path / "model.onnx")

    def program(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
        options.log_severity_level = 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = ort.InferenceSession(
            path_or_bytes=str(path), sess_options=options, providers=["CPUExecutionProvider"]
        )
        ports = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        meta = session.get_modelmeta()
        (y,) = session.run(
            output_names=["product"], input_feed={"x": X}, run_options=ort.RunOptions()
        )
        return (
            [[(port.name, port.type, port.shape) for port in group] for group in ports],
            (meta.producer_name, meta.graph_name, meta.version, meta.custom_metadata_map),
            (session.get_providers(), ort.get_device(), y.tolist()),
        )

    assert program(octavo) == program(onnxruntime)


def test_choosing_outputs(open_session):
    run = partial(open_session(ADD).run, input_feed={"x": X})
    for names in (None, [], ["sum", "product"], ("sum", "product")):
        np.testing.assert_array_equal(run(names), [SUM, PRODUCT])
    outputs = run(["product", "sum", "product"])
    np.testing.assert_array_equal(outputs, [PRODUCT, SUM, PRODUCT])
    assert not np.shares_memory(outputs[0], outputs[2])
    with pytest.raises(InvalidValueError, match='no output "y"; the model gives "sum", "product"'):
        run(["y"])
    with pytest.raises(InvalidTypeError, match="list of names"):
        run("sum")


def test_an_override_lasts_for_one_run(open_session):
    session = open_session(ADD)
    np.testing.assert_array_equal(session.run(["sum"], {"x": X, "w": X[0]}), [X + X[0]])
    np.testing.assert_array_equal(session.run(["sum"], {"x": X}), [SUM])


def test_an_override_reaches_bodies(open_session):
    text = """g (bool c, float w) => (float y) { y = If(c) <
        then_branch = t () => (r) { r = Neg(w) }, else_branch = e () => (w) {}> }"""
    session = open_session(parse(text, w=np.array(1, np.float32)))
    assert session.run(None, {"c": True}) == [-1]
    assert session.run(None, {"c": True, "w": 5}) == [-5]


class Wrapped:
    def __array__(self, dtype=None, copy=None):
        return X


@pytest.mark.parametrize(
    "data",
    [
        np.asfortranarray(X),
        X.repeat(2, axis=1)[:, ::2],
        X[::-1].copy()[::-1],
        X.astype(">f4"),
        np.frombuffer(X.tobytes(), np.float32).reshape(2, 3),
        np.frombuffer(b"." + X.tobytes(), np.float32, offset=1).reshape(2, 3),
        X.tolist(),
        Wrapped(),
    ],
    ids=["column", "strided", "reversed", "big", "frozen", "unaligned", "list", "wrapped"],
)
def test_unusual_feeds(open_session, data):
    session = open_session(ADD)
    for feeds in ({"x": data}, {"x": X}, {"x": data}, MappingProxyType({"x": data})):
        np.testing.assert_array_equal(session.run(None, feeds)[0], SUM, strict=True)


@pytest.mark.parametrize(
    ("feeds", "error", "cause"),
    [
        ({}, InvalidValueError, 'input "x" is missing'),
        ({"y": X}, InvalidValueError, 'no input "y" and input "x" is missing; the model takes "x"'),
        ({"x": X, "y": X}, InvalidValueError, 'no input "y"'),
        ([X], InvalidTypeError, "must be a dict"),
        ({"x": None}, InvalidTypeError, "is None"),
        ({"x": X.astype(float)}, InvalidTypeError, r"is float64.*\.astype\(np\.float32\)"),
        ({"x": X[0]}, InvalidValueError, "rank must be 2, not 1"),
        ({"x": X.T}, InvalidValueError, r"\[3, 2\], but the model takes \[n, 3\]: axis 1"),
        ({"x": [[1, 2, 3], [4]]}, InvalidTypeError, "cannot be made into an array"),
        ({"x": [["a", "b", "c"]]}, InvalidTypeError, "takes float32"),
        ({"x": X, "w": X}, InvalidValueError, 'input "w" has shape'),
    ],
)
def test_bad_feeds(feeds, error, cause):
    session = octavo.InferenceSession(ADD, fuse=False)
    for _ in range(2):
        with pytest.raises(error, match=cause):
            session.run(None, feeds)
        np.testing.assert_array_equal(session.run(None, {"x": X})[0], SUM)


def test_python_numbers_must_fit_exactly():
    assert echo("uint64[2]", [1, 2**64 - 1]).tolist() == [1, 2**64 - 1]
    assert echo("int8[0]", []).dtype == np.int8
    with pytest.raises(InvalidValueError, match="outside uint8"):
        echo("uint8[2]", [1, 256])
    with pytest.raises(InvalidTypeError, match="holds float64"):
        echo("int64[1]", [1.5])


def test_strings_sequences_and_optionals():
    assert echo("string[2]", np.array(["a", "é"])).tolist() == ["a", "é"]
    assert echo("string[1]", [b"a"]).tolist() == ["a"]
    assert echo("optional(float[2])", None) is None
    assert not np.shares_memory(echo("seq(float[2, 3])", [X])[0], X)
    with pytest.raises(InvalidTypeError, match="takes strings"):
        echo("string[1]", np.array([1], object))
    with pytest.raises(InvalidTypeError, match='item 1 of input "x" is float64'):
        echo("seq(float[2, 3])", [X, X.astype(float)])
    with pytest.raises(InvalidTypeError, match="give a list"):
        echo("seq(float[2, 3])", X)


def test_an_index_out_of_range(open_session):
    session = open_session(parse("g (int64[n] i) => (y) { y = Gather(w, i) }", w=X))
    with pytest.raises(InvalidIndexError):
        session.run(None, {"i": np.int64([0, 2])})
    np.testing.assert_array_equal(session.run(None, {"i": np.int64([-1])})[0], X[1:])


def test_outputs_share_no_memory(open_session):
    text = "g (float[2, 3] x) => (x, w, a, b) { a = Neg(x)  b = Transpose(a) }"
    session = open_session(parse(text, w=X))
    outputs = [*session.run(None, {"x": X}), *session.run(None, {"x": X})]
    assert all(output.flags.writeable for output in outputs)
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations([X, *outputs], 2))


def test_many_threads_share_a_session(open_session):
    session = open_session(ADD)
    batches = [floats(rows % 5, 3) for rows in range(200)]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda x: session.run(None, {"x": x})[0], batches)
    for x, y in zip(batches, results, strict=True):
        np.testing.assert_array_equal(y, x + np.float32([1, 2, 3]))


def test_closing(open_session):
    with open_session(ADD) as session:
        session.run(None, {"x": X})
    session.close()
    assert session.get_inputs()[0].name == "x"
    with pytest.raises(ClosedError):
        session.run(None, {"x": X})


def test_options():
    options = octavo.SessionOptions()
    options.graph_optimization_level = octavo.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_free_dimension_override_by_name("n", 2)
    with pytest.warns(UserWarning, match="CUDAExecutionProvider is not available"):
        session = octavo.InferenceSession(ADD, options, [("CUDAExecutionProvider", {})])
    assert isinstance(session._engine, Unfused)
    session.get_inputs()[0].shape[0] = 7
    assert session.get_inputs()[0].shape == [2, 3]
    with pytest.raises(ClosedError, match="terminate"):
        session.run(None, {"x": X}, octavo.RunOptions(terminate=True))
    with pytest.raises(InvalidValueError, match="at least 1"):
        octavo.InferenceSession(ADD, threads=0)
    with pytest.raises(InvalidTypeError, match=r"octavo\.SessionOptions, not onnxruntime"):
        octavo.InferenceSession(ADD, onnxruntime.SessionOptions())


def test_only_dimensions_of_one_name_share_a_symbol():
    port = octavo.NodeArg("x", "tensor(float)", ["a + b", None, "a + b", None, 0], "float32")
    known, unranked = input_types([port, octavo.NodeArg("y", "tensor(float)", None, "float32")])
    assert (known.shape[2], known.shape[4], unranked) == (known.shape[0], 0, None)
    assert len(set(known.shape)) == 4


def test_backend():
    np.testing.assert_array_equal(backend.run_model(ADD, X, fuse=False)["product"], PRODUCT)
    node = onnx.helper.make_node("Unsqueeze", ["x"], ["y"], axes=[0])
    np.testing.assert_array_equal(backend.run_node(node, [X], opset_version=11), [X[None]])
    with pytest.raises(UnsupportedError, match="CUDA"):
        backend.prepare(ADD, "CUDA")


def test_importing_is_light():
    heavy = {"onnx", "onnx_ir", "ml_dtypes", "typer", "rich", "torch", "PIL"}
    script = f"""
import sys, octavo
assert "numpy" not in sys.modules
from octavo import InferenceSession, SessionOptions
from octavo.ops.core.table import operators
operators()
assert not {heavy} & sys.modules.keys(), {heavy} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
