"""Files, tensors and external data."""

import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from support.onnx_text import floats, parse
from support.small_models import model_of

import octavo
from octavo.errors import (
    FileAccessError,
    InvalidModelError,
    InvalidTypeError,
    MissingFileError,
    UnsupportedError,
)
from octavo.formats.onnx_document import read_document
from octavo.formats.onnx_reader import read_onnx

WEIGHT = floats(40, 30)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def holding(array=WEIGHT):
    return parse("g () => (w) {}", w=array)


def weight_of(source):
    return read_onnx(source).graph.outputs[0].constant


def save_external(folder, location="w.bin", **fields):
    folder.mkdir(parents=True, exist_ok=True)
    model = holding()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": location, **fields}.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("size", [0, 3, 9001])
@pytest.mark.parametrize(
    "dtype",
    [bool, np.int8, np.uint64, np.float16, np.complex64]
    + [getattr(ml_dtypes, n) for n in ("bfloat16", "int4", "uint2", "float6_e2m3fn")],
)
def test_every_source_gives_the_same_read_only_array(tmp_path, dtype, size):
    array = np.random.default_rng(0).integers(0, 4, size).astype(dtype)
    model = holding(array)
    onnx.save(model, path := tmp_path / "model.onnx")
    for source in (model, path, str(path), path.read_bytes(), bytearray(path.read_bytes())):
        weight = weight_of(source)
        assert (weight.dtype, weight.tolist()) == (array.dtype, array.tolist())
        assert not weight.flags.writeable


def test_large_weights_keep_their_names_among_small_and_typed_ones():
    arrays = {"a": floats(2), "b": floats(999), "c": floats(3), "d": floats(1000)}
    model = parse("g () => (a, b, c, d, e) {}", **arrays)
    model.graph.initializer.insert(1, onnx.helper.make_tensor("e", 1, [40, 30], WEIGHT))
    outputs = read_onnx(model.SerializeToString()).graph.outputs
    for value, array in zip(outputs, [*arrays.values(), WEIGHT], strict=True):
        np.testing.assert_array_equal(value.constant, array)


def test_a_weight_is_held_once_while_reading(tmp_path):
    onnx.save(holding(np.zeros(1 << 22, np.int8)), tmp_path / "model.onnx")
    weight_of(holding())
    tracemalloc.start()
    weight_of(tmp_path / "model.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * (1 << 22)


def test_weights_outlive_their_source(tmp_path):
    model = holding()
    onnx.save(model, path := tmp_path / "model.onnx")
    weights = [weight_of(model), weight_of(path)]
    model.graph.initializer[0].raw_data = bytes(WEIGHT.nbytes)
    path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_array_equal(weights, [WEIGHT, WEIGHT])


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializer(indices):
    model = parse("g () => (w) {}")
    values = onnx.numpy_helper.from_array(np.int8([7, 9]), "w")
    places = onnx.numpy_helper.from_array(np.int64(indices))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [2, 3]))
    assert weight_of(model).tolist() == [[0, 7, 0], [0, 0, 9]]


def test_unreadable_sources(tmp_path):
    with pytest.raises(MissingFileError, match=r"absent\.onnx.* does not exist"):
        read_onnx(tmp_path / "absent.onnx")
    with pytest.raises(FileAccessError, match="cannot be read"):
        read_onnx(tmp_path)
    with pytest.raises(InvalidTypeError, match="not int"):
        read_onnx(3)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (POINTER, "Git LFS pointer"),
        (b"<!DOCTYPE html><html></html>", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(40), "not an ONNX model"),
        (b'{"model": 1}', "not an ONNX model"),
        (b"\x08\x0a", "no graph"),
        (holding().SerializeToString()[:2000], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, contents, cause):
    (tmp_path / "model.onnx").write_bytes(contents)
    for source in (tmp_path / "model.onnx", contents):
        with pytest.raises(InvalidModelError, match=cause):
            read_onnx(source)


def test_a_cut_anywhere_in_the_graph_is_refused():
    model = parse("g (float x) => (float y) { y = Add(x, w) }", w=floats(300))
    data = model.SerializeToString()
    del model.opset_import[:]
    for length in range(model.ByteSize() + 2):
        with pytest.raises(InvalidModelError):
            read_onnx(data[:length])


@pytest.mark.parametrize(("size", "cause"), [(41, "holds 4,800 bytes"), (-40, "negative")])
def test_dimensions_must_fit_the_data(size, cause):
    model = holding()
    model.graph.initializer[0].dims[0] = size
    with pytest.raises(InvalidModelError, match=cause):
        read_onnx(model.SerializeToString())


def test_external_data_at_an_odd_offset(tmp_path):
    (tmp_path / "w.bin").write_bytes(b"abc" + WEIGHT.tobytes() + b"z")
    weight = weight_of(save_external(tmp_path, offset=3, length=WEIGHT.nbytes))
    np.testing.assert_array_equal(weight, WEIGHT)
    assert weight.flags.aligned


def test_external_data_in_a_hugging_face_cache(tmp_path):
    save_external(tmp_path / "blobs").rename(tmp_path / "blobs" / "01")
    (tmp_path / "blobs" / "02").write_bytes(WEIGHT.tobytes())
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/01")
    (snapshot / "w.bin").symlink_to("../../blobs/02")
    np.testing.assert_array_equal(weight_of(snapshot / "model.onnx"), WEIGHT)


def test_external_data_stays_in_the_folder(tmp_path):
    (outside := tmp_path / "outside.bin").write_bytes(WEIGHT.tobytes())
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(outside)
    for location in ("../outside.bin", outside, "link"):
        with pytest.raises(InvalidModelError, match="inside the model's folder"):
            read_onnx(save_external(folder, location))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"offset": 1}, "truncated"),
        ({"offset": -1}, "offset -1"),
        ({"offset": "x"}, "refused"),
        ({"length": 8}, "length 8"),
        ({"location": ""}, "not a regular file"),
        ({"location": "pointer"}, "Git LFS"),
    ],
)
def test_bad_external_data(tmp_path, fields, cause):
    (tmp_path / "w.bin").write_bytes(WEIGHT.tobytes())
    (tmp_path / "pointer").write_bytes(POINTER)
    with pytest.raises(InvalidModelError, match=cause):
        read_onnx(save_external(tmp_path, **fields))


def test_missing_external_data(tmp_path):
    path = save_external(tmp_path)
    with pytest.raises(MissingFileError, match=r"w\.bin"):
        read_onnx(path)
    with pytest.raises(InvalidModelError, match="by its path"):
        read_onnx(path.read_bytes())


def lazy_weight(path):
    return read_document(path).model.graph.outputs[0]


@pytest.fixture(params=["model", "data", "model data"])
def hub_model(tmp_path, request):
    """A model in a Hub cache, where the files that the parameter names are shared blobs."""
    repository = tmp_path / "models--a--b"
    path = save_external(repository / "snapshots" / "0" / "onnx")
    path.with_name("w.bin").write_bytes(WEIGHT.tobytes())
    (repository / "blobs").mkdir()
    for role, file, digest in (("model", path, "ab"), ("data", path.with_name("w.bin"), "cd")):
        file.rename(blob := repository / "blobs" / (digest * 32))
        file.symlink_to(f"../../../blobs/{blob.name}")
        if role in request.param:
            (tmp_path / "blobs" / digest).mkdir(parents=True)
            blob.rename(tmp_path / "blobs" / digest / blob.name)
            blob.symlink_to(f"../../blobs/{digest}/{blob.name}")
    (tmp_path / "blobs" / ".huggingface-shared-blobs").write_text("1\n")
    return path


def test_external_data_among_shared_blobs(hub_model):
    np.testing.assert_array_equal(weight_of(hub_model), WEIGHT)
    np.testing.assert_array_equal(lazy_weight(hub_model).constant, WEIGHT)


def test_a_hub_cache_is_no_way_out(hub_model, tmp_path):
    (tmp_path / "blobs" / "ab").mkdir(exist_ok=True)
    for private in (tmp_path / "blobs" / "ab" / "other", tmp_path / "token"):
        private.write_bytes(WEIGHT.tobytes())
    (blob := tmp_path / "models--a--b" / "blobs" / ("cd" * 32)).unlink()
    blob.symlink_to("../../token")
    for location in ("w.bin", "../../../../blobs/ab/other", "../../../../token"):
        hub_model.write_bytes(save_external(tmp_path / "draft", location).read_bytes())
        with pytest.raises(InvalidModelError, match="inside the model's folder"):
            read_onnx(hub_model)


def test_a_model_is_never_a_mix_of_two_versions(tmp_path):
    (tmp_path / "w.bin").write_bytes(WEIGHT.tobytes())
    weight = lazy_weight(save_external(tmp_path))
    np.testing.assert_array_equal(weight.constant, WEIGHT)
    (tmp_path / "w.bin").write_bytes(bytes(WEIGHT.nbytes + 1))
    with pytest.raises(FileAccessError, match="changed while it was being read"):
        weight.load()


def test_an_ort_file_is_named_as_such(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    model = model_of("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    for source in (tmp_path / "model.ort", (tmp_path / "model.ort").read_bytes()):
        with pytest.raises(UnsupportedError, match=r"own \.ort format"):
            read_onnx(source)


def test_of_two_initializers_with_one_name_the_last_counts():
    model = model_of("g (float[1] x) => (float[1] y) { y = Add(x, w) }", w=np.float32([1]))
    model.graph.initializer.append(numpy_helper.from_array(np.float32([2]), "w"))
    for runtime in (onnxruntime, octavo):
        session = runtime.InferenceSession(model.SerializeToString())
        assert session.run(None, {"x": np.float32([0])})[0] == 2
    assert read_document(model).model.graph.nodes()[0].inputs[1].constant == 2
