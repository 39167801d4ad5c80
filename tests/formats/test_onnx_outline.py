"""An ONNX model that was seen before opens without being parsed."""

import shutil
import sys

import numpy as np
import onnx
import pytest
from onnx import defs, helper, numpy_helper
from support import processes
from support.small_models import MODELS, model_of

import octavo
from octavo.dtypes.elements import ONNX_NAMES, element
from octavo.errors import FileAccessError, InvalidModelError, MissingFileError
from octavo.formats import onnx_reader
from octavo.formats.octavo_file import identify
from octavo.formats.onnx_schemas import USUAL_OUTPUTS
from octavo.session.sources import load, loading

SUM = "g (float[600] x) => (float[600] y) { y = Add(x, w) }"


@pytest.fixture
def reopen(monkeypatch):
    def load_unparsed(source):
        with monkeypatch.context() as patch:
            patch.setattr(onnx_reader, "read_onnx", None)
            return load(source)

    return load_unparsed


def added(source):
    return octavo.InferenceSession(source).run(None, {"x": np.zeros(600, np.float32)})[0][-1]


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_an_outline_gives_the_same_model(name, external, tmp_path, reopen):
    path = tmp_path / "model.onnx"
    onnx.save(MODELS[name]()[0], path, save_as_external_data=external, size_threshold=100)
    first, second = load(path), reopen(path)
    assert identify(second.model).digest == identify(first.model).digest
    assert second.identity.digest == first.identity.digest
    assert second.files == first.files


@pytest.mark.parametrize("count", [3, 2000])
@pytest.mark.parametrize("raw", [False, True])
def test_constants_of_every_type_and_spelling(raw, count, reopen):
    for code, name in list(enumerate(ONNX_NAMES))[1:]:
        array = (np.arange(count) % 2).astype(element(name))
        array = array.astype(str).astype(object) if name == "object" else array
        tensor = helper.make_tensor("w", code, [count], array)
        tensor = numpy_helper.from_array(array, "w") if raw else tensor
        nodes = [helper.make_node("Constant", [], ["c"], value=tensor)]
        outputs = [onnx.ValueInfoProto(name=name) for name in "wc"]
        model = helper.make_model(helper.make_graph(nodes, "g", [], outputs, [tensor]))
        contents = model.SerializeToString()
        is_outlined = count == 3 or name == "float32" or (raw and name != "object")
        for loaded in (load(contents), (reopen if is_outlined else load)(contents)):
            for value in loaded.model.graph.outputs:
                assert value.constant.dtype == array.dtype
                assert repr(value.constant.tolist()) == repr(numpy_helper.to_array(tensor).tolist())


@pytest.mark.parametrize("external", [False, True])
def test_a_change_to_the_weights_is_seen(external, tmp_path):
    def save(folder, weight):
        (folder := tmp_path / folder).mkdir()
        model = model_of(SUM, w=np.full(600, weight, np.float32))
        onnx.save(model, folder / "m", "protobuf", save_as_external_data=external, location="w")
        return folder / "m"

    one, two, changed = save("one", 1), save("two", 2), "w" if external else "m"
    assert [added(one), added(two), added(one)] == [1, 2, 1]
    shutil.copyfile(two.with_name(changed), one.with_name(changed))
    assert added(one) == 2
    if external:
        with pytest.raises(InvalidModelError, match="by its path"):
            added(one.read_bytes())
        one.with_name("w").unlink()
        with pytest.raises(MissingFileError):
            added(one)


@pytest.mark.parametrize("external", [False, True])
def test_weights_are_read_on_demand_only_while_a_model_opens(external, tmp_path):
    model, path = model_of(SUM, w=np.ones(600, np.float32)), tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=external, location="w")
    load(path)
    sessions = [octavo.InferenceSession(path, fuse=fuse) for fuse in (False, True)]
    with pytest.raises(FileAccessError, match="changed while"), loading(path) as loaded:
        (weight,) = (value for value in loaded.identity.values if value.is_constant)
        assert weight.constant[-1] == 1
        (tmp_path / "w" if external else path).write_bytes(bytes(9000))
        with pytest.raises(FileAccessError, match="changed while"):
            weight.load()
    assert [s.run(None, {"x": np.zeros(600, np.float32)})[0][-1] for s in sessions] == [1, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_original_weights_do_not_stay_beside_the_packed_ones(tmp_path):
    products = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(40))
    weights = {f"w{i}": np.full((512, 512), i + 0.1, np.float32) for i in range(40)}
    model = model_of(f"g (float[1, 512] x0) => (float[1, 512] x40) {{ {products} }}", **weights)
    onnx.save(model, tmp_path / "m.onnx")
    script = """
        from octavo import InferenceSession
        bytes(2**24) + b"glibc now keeps smaller blocks in its heap"
        before = status("RssAnon")
        session = InferenceSession(sys.argv[1])
        print(status("RssAnon") - before)
    """
    first, later = (int(processes.run(script, tmp_path / "m.onnx")) for _ in range(2))
    assert first < 42e6 + 30e6 and later < 42e6 + 15e6


def test_reading_imports_only_what_it_needs(tmp_path):
    for name in ("encoder", "convolutions", "stages"):
        onnx.save(MODELS[name]()[0], tmp_path / f"{name}.onnx")
    script = """
        from octavo.session.sources import load
        for path in sys.argv[1:]:
            load(path)
        print(*{"onnx", "ml_dtypes", "google.protobuf"}.intersection(sys.modules), "-")
        from octavo.formats import onnx_protobuf
        import onnx
        assert onnx.ModelProto is onnx_protobuf.ModelProto is onnx.onnx_ml_pb2.ModelProto
        onnx.checker.check_model(onnx.load(sys.argv[1]))
    """
    paths, cache = sorted(tmp_path.glob("*.onnx")), tmp_path / "cache"
    assert processes.run(script, *paths, OCTAVO_CACHE_DIR=cache) == "google.protobuf -"
    assert processes.run(script, *paths, OCTAVO_CACHE_DIR=cache) == "-"


def test_the_usual_outputs_are_those_of_the_schemas():
    schemas = [s for s in defs.get_all_schemas_with_history() if s.name in USUAL_OUTPUTS]
    assert {schema.name for schema in schemas} == set(USUAL_OUTPUTS)
    assert all(s.max_output == min(USUAL_OUTPUTS[s.name], 2**31 - 1) for s in schemas)
