"""Each program runs on ONNX Runtime and on octavo, and must see the same."""

import copy
import dataclasses
import json
import pickle
import queue
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state
from support.onnx_text import floats
from support.small_models import model_of

import octavo
from octavo.compat import api, exceptions
from octavo.compat.torch_binding import IOBindingHelper, TypeHelper
from octavo.errors import ClosedError, InvalidTypeError, InvalidValueError, UnsupportedError

W = np.float32([1, 2, 3])
X = floats(2, 3)


def serialized(text, **constants):
    model = model_of(text, **constants)
    del model.graph.input[text.split("=>")[0].count("]") or 1 :]
    return model.SerializeToString()


ADD = serialized(
    "g (float[n, 3] x) => (float[n, 3] sum, float[n, 3] neg) { sum = Add(x, w)  neg = Neg(x) }", w=W
)


@pytest.fixture(params=["onnxruntime", "octavo"])
def ort(request):
    if request.param == "octavo":
        return SimpleNamespace(**vars(api), errors=exceptions)
    return SimpleNamespace(**vars(onnxruntime), errors=onnxruntime_pybind11_state)


def test_every_name_is_there():
    own = {"capi", "contextlib", "import_capi_exception", "onnxruntime_validation"}
    tools = {"backend", "quantization", "tools", "transformers"}
    assert {n for n in dir(onnxruntime) if n[0] != "_"} - own - tools <= set(api.__all__)
    for name in ("InferenceSession", "SessionOptions", "RunOptions", "OrtValue", "IOBinding"):
        assert {n for n in dir(getattr(onnxruntime, name)) if n[0] != "_"} <= {
            *dir(vars(api)[name])
        }
    kinds = vars(onnxruntime_pybind11_state).items()
    thrown = {n for n, kind in kinds if isinstance(kind, type) and issubclass(kind, Exception)}
    assert thrown == set(exceptions.__all__)


def test_what_is_absent_says_so():
    for use in (
        lambda: api.ModelCompiler(None),
        lambda: api.SparseTensor.sparse_coo_from_numpy(),
        lambda: api.SessionOptions().register_custom_ops_library("ops.so"),
    ):
        with pytest.raises(UnsupportedError, match="octavo does not provide"):
            use()
    with pytest.raises(UnsupportedError, match="cuda"):
        api.OrtValue.ortvalue_from_numpy(X, "cuda")


def test_values(ort):
    value = ort.OrtValue.ortvalue_from_numpy(x := X.copy())
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert (value.device_name(), value.is_tensor(), value.tensor_size_in_bytes()) == ("cpu", 1, 24)
    assert value.data_ptr() == x.ctypes.data == ort.OrtValue.from_dlpack(x.__dlpack__()).data_ptr()
    value.update_inplace(2 * X)
    np.testing.assert_array_equal(x, 2 * X)
    assert ort.OrtValue.ortvalue_from_shape_and_type([4, 0], np.int64).shape() == [4, 0]
    bits = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.zeros(2, np.uint16), 10)
    assert bits.data_type() == "tensor(float16)"
    session = ort.InferenceSession(ADD)
    np.testing.assert_array_equal(session.run(["neg"], {"x": value})[0], -x)
    (result,) = session.run_with_ort_values(["sum"], {"x": value})
    np.testing.assert_array_equal(result.numpy(), x + W)


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def test_a_binding_writes_into_the_callers_buffers(ort, level):
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    session, x, total = ort.InferenceSession(ADD, options), X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("neg")
    binding.bind_output("sum", "cpu", 0, onnx.TensorProto.FLOAT, total.shape, total.ctypes.data)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(total, x + W)
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [-x, x + W])
    assert binding.get_outputs()[1].data_ptr() == total.ctypes.data

    binding.clear_binding_outputs()
    state = ort.OrtValue.ortvalue_from_numpy(X.copy())
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("sum", state)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(state.numpy(), X + W)

    binding.bind_cpu_input("x", floats(5, 3))
    with pytest.raises((RuntimeError, octavo.OctavoError)):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(state.numpy(), X + W)


def test_bad_bindings():
    binding = octavo.InferenceSession(ADD).io_binding()
    for shape, address in (([2, -3], X.ctypes.data), ([2, 3], 0)):
        with pytest.raises(InvalidValueError):
            binding.bind_input("x", "cpu", 0, np.float32, shape, address)
    binding.bind_input("x", "cpu", 0, np.float32, [0, 3], 0)
    with pytest.raises(InvalidValueError, match="no output is bound"):
        binding.session.run_with_iobinding(binding)
    binding.bind_output("y", "cpu", 0, np.float32, [0, 3], 0)
    with pytest.raises(InvalidValueError, match='no output "y"'):
        binding.session.run_with_iobinding(binding)


def test_run_async(ort):
    options, calls = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    text = "g (int64[1] i) => (float[1] y) { y = Gather(w, i) }"
    session = ort.InferenceSession(serialized(text, w=W), options)
    for index, expected in ((1, [[2]]), (7, [])):
        feeds = {"i": np.int64([index])}
        session.run_async(None, feeds, lambda *given: calls.put(given), "data")
        outputs, data, error = calls.get(timeout=60)
        assert ([y.tolist() for y in outputs], data, bool(error)) == (
            expected,
            "data",
            not expected,
        )


@pytest.mark.parametrize("fuse", [True, False])
def test_terminate_stops_a_run_that_has_begun(fuse):
    text = """g (float[4] x, int64 n) => (float[4] y) { y = Loop(n, "", x) <body =
        b (int64 i, bool go, float[4] a) => (bool on, float[4] t) {
            on = Identity(go)  t = Tanh(a) }> }"""
    session, options = octavo.InferenceSession(model_of(text), fuse=fuse), octavo.RunOptions()
    feeds = {"x": np.ones(4, np.float32), "n": np.array(2)}
    expected = session.run(None, feeds, options)
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(exceptions.Fail) as raised:
        session.run(None, feeds | {"n": np.array(2**62)}, options)
    assert isinstance(raised.value, ClosedError)
    options.terminate = False
    np.testing.assert_array_equal(session.run(None, feeds, options), expected)


def test_profiling(ort, tmp_path):
    assert ort.InferenceSession(ADD).end_profiling() == ""
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = ort.InferenceSession(ADD, options)
    for _ in range(2):
        np.testing.assert_array_equal(session.run(None, {"x": X}), [X + W, -X])
    path = Path(session.end_profiling())
    assert list(tmp_path.iterdir()) == [path] and session.get_profiling_start_time_ns() > 0
    events = json.loads(path.read_text())
    assert all(event["ph"] == "X" and min(event["ts"], event["dur"]) >= 0 for event in events)
    assert [event["name"] for event in events].count("model_run") == 2
    nodes = [event for event in events if event["cat"] == "Node"]
    assert nodes and all(event["name"].endswith("_kernel_time") for event in nodes)
    assert {event["args"]["op_name"] for event in nodes} <= {"Add", "Neg"}


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("g (float[2, 3] x) => (float[A, B] y) { y = Relu(x) }", [2, 3]),
        ("g (float[n, 3] x) => (float[A, B] y) { y = Relu(x) }", ["A", 3]),
        ("g (float[n, 3] x) => (float[] y) { y = Transpose(x) }", [3, "n"]),
        ("g (float[n, 3] x) => (y) { y = Add(x, w) }", ["n", 3]),
        ("g (float[n, 3] x) => (float[A, B] y) { y = Slice(x, start, end) }", ["A", 3]),
        ("g (float[n, m] x) => (int64[?] y) { y = Shape(x) }", [2]),
    ],
)
def test_inferred_output_shapes(ort, text, shape):
    model = serialized(text, w=W, start=np.int64([0]), end=np.int64([5]))
    for _ in range(2):
        (output,) = ort.InferenceSession(model).get_outputs()
        assert output.shape == shape and output.type.startswith("tensor(")


def test_loose_feeds_and_options(ort, tmp_path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = -1
    session = ort.InferenceSession(ADD, options, disabled_optimizers=["ConstantFolding"])
    session.disable_fallback()
    np.testing.assert_array_equal(session.run(["neg"], {"x": X, "unused": None})[0], -X)
    scalar = ort.InferenceSession(serialized("g (int64 x) => (int64 y) { y = Abs(x) }"))
    assert scalar.run(None, {"x": np.int64([-4])})[0].tolist() == [4]
    with pytest.raises(RuntimeError):
        options.get_session_config_entry("missing")

    path = tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(ADD), path, save_as_external_data=True, size_threshold=0)
    assert ort.InferenceSession(path)._model_path == str(path)
    entry = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(entry, str(tmp_path))
    in_memory = ort.InferenceSession(path.read_bytes(), options)
    np.testing.assert_array_equal(in_memory.run(["sum"], {"x": X})[0], X + W)

    options, weights = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(2 * W)
    options.add_external_initializers(["w"], [weights])
    for source in (path, path.read_bytes()):
        total = ort.InferenceSession(source, options).run(["sum"], {"x": X})[0]
        np.testing.assert_array_equal(total, X + 2 * W)


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(InvalidTypeError, match="no argument thread"):
        octavo.InferenceSession(ADD, thread=2)


def test_exceptions(ort, tmp_path):
    session = ort.InferenceSession(ADD)
    gather = ort.InferenceSession(serialized("g (int64[1] i) => (y) { y = Gather(w, i) }", w=W))
    for kind, fault in (
        ("NoSuchFile", lambda: ort.InferenceSession(tmp_path / "missing.onnx")),
        ("InvalidProtobuf", lambda: ort.InferenceSession(b"not a model")),
        (
            "InvalidGraph",
            lambda: ort.InferenceSession(serialized("g (float x) => (y) {y = No(x)}")),
        ),
        ("InvalidArgument", lambda: session.run(None, {"x": X.astype(float)})),
        ("InvalidArgument", lambda: session.run(None, {"x": X.T})),
        ("InvalidArgument", lambda: session.run(["y"], {"x": X})),
        ("InvalidArgument", lambda: gather.run(None, {"i": np.int64([7])})),
    ):
        with pytest.raises(getattr(ort.errors, kind)):
            fault()


def test_an_error_is_octavos_too_and_pickles():
    with pytest.raises(InvalidTypeError) as raised:
        octavo.InferenceSession(ADD).run(None, {"x": X.astype(float)})
    again = pickle.loads(pickle.dumps(raised.value))
    assert (type(again), str(again)) == (type(raised.value), str(raised.value))
    assert not isinstance(again, exceptions.Fail)


def test_a_subclass_may_pickle_in_its_own_way():
    class ByPath(octavo.InferenceSession):
        def __init__(self, contents):
            super().__init__(contents)
            self.contents = contents

        def __getstate__(self):
            return {"contents": self.contents}

        def __setstate__(self, state):
            self.__init__(state["contents"])

    np.testing.assert_array_equal(copy.deepcopy(ByPath(ADD)).run(["neg"], {"x": X})[0], -X)


def test_options_may_be_a_default_or_a_key(ort):
    @dataclasses.dataclass
    class Settings:
        options: object = ort.SessionOptions()

    assert len({Settings().options, Settings().options, ort.SessionOptions()}) == 2


@pytest.mark.parametrize("form", ["path", "bytes", "with weights"])
def test_the_optimized_model_opens_again(ort, form, tmp_path):
    options, weights = ort.SessionOptions(), W
    options.optimized_model_filepath = saved = str(tmp_path / "saved.onnx")
    (path := tmp_path / "model.onnx").write_bytes(source := ADD)
    if form == "with weights":
        model, weights = onnx.load(path), 2 * W
        onnx.external_data_helper.set_external_data(tensor := model.graph.initializer[0], "unused")
        tensor.ClearField("raw_data")
        value, source = ort.OrtValue.ortvalue_from_numpy(weights), model.SerializeToString()
        options.add_external_initializers(["w"], [value])
    ort.InferenceSession(path if form == "path" else source, options)
    (total,) = onnxruntime.InferenceSession(saved).run(["sum"], {"x": X})
    np.testing.assert_array_equal(total, X + weights)


def test_an_optimized_model_that_cannot_be_written_is_a_warning(tmp_path):
    options, path = octavo.SessionOptions(), tmp_path / "model.onnx"
    options.optimized_model_filepath = str(tmp_path / "saved.ORT")
    with pytest.warns(UserWarning, match=r"\.ort format"):
        octavo.InferenceSession(ADD, options)
    model = onnx.load_from_string(ADD)
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for name in ("saved.onnx", "weights", "model.onnx"):
        options.optimized_model_filepath = str(tmp_path / name)
        with pytest.warns(UserWarning, match="external data"):
            octavo.InferenceSession(path, options)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    assert len(before) == 2


def test_set_seed(ort):
    model, draws = serialized("g (float[8] x) => (float[8] y) { y = RandomNormalLike(x) }"), []
    for _ in range(2):
        ort.set_seed(5)
        session = ort.InferenceSession(model)
        draws.append([session.run(None, {"x": floats(8)})[0].tolist() for _ in range(2)])
    assert draws[0] == draws[1] and draws[0][0] != draws[0][1]


def test_the_torch_helpers():
    torch = pytest.importorskip("torch")
    from onnxruntime.transformers.io_binding_helper import TypeHelper as Theirs

    for name in ("float", "double", "float16", "bool", "uint8", "int32", "int64"):
        for convert in (
            "ort_type_to_numpy_type",
            "ort_type_to_torch_type",
            "ort_type_to_onnx_type",
        ):
            spelled = f"tensor({name})"
            assert getattr(TypeHelper, convert)(spelled) == getattr(Theirs, convert)(spelled)
    assert {n for n in dir(Theirs) if n[0] != "_"} <= set(dir(TypeHelper))
    assert TypeHelper.torch_type_to_numpy_type(torch.int16) is np.int16

    text = "g (int64[b, t] input_ids) => (float[b, t] logits) { logits = Gather(w, input_ids) }"
    session, shapes = octavo.InferenceSession(serialized(text, w=W)), {"logits": [1, 2]}
    buffers = IOBindingHelper.get_output_buffers(session, shapes, "cpu")
    ids = torch.tensor([[2, 0]])
    binding = IOBindingHelper.prepare_io_binding(session, ids, None, None, None, buffers, shapes)
    session.run_with_iobinding(binding)
    (logits,) = IOBindingHelper.get_outputs_from_io_binding_buffer(session, buffers, shapes)
    assert logits.tolist() == [[3, 1]]
