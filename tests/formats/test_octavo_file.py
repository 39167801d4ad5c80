import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from safetensors import safe_open
from support.small_models import MODELS, encoder, model_of, stages
from support.targets import choosing

import octavo
from octavo.dtypes.elements import ONNX_NAMES, element
from octavo.errors import InvalidModelError, UnsupportedError
from octavo.formats.container import read_container, write_container
from octavo.formats.octavo_file import read_octavo
from octavo.formats.onnx_reader import read_onnx
from octavo.formats.packed_weights import Packed
from octavo.jit import targets

VERSION_1 = Path(__file__).parent / "version1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.octavo"


def same(got, want):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def rewritten(path, change):
    """Let `change` edit a file's metadata and its description of the model."""
    stored = read_container(path)
    description = json.loads(stored.metadata["octavo.model"])
    change(stored.metadata, description)
    arrays = {name: entry.array() for name, entry in stored.entries.items()}
    write_container(path, arrays, stored.metadata | {"octavo.model": json.dumps(description)})


@pytest.mark.parametrize("name", MODELS)
def test_a_packed_model_gives_the_same_bits(name, path):
    model, feeds = MODELS[name]()
    octavo.pack(model, path)
    for fuse in (True, False):
        expected = octavo.InferenceSession(model, fuse=fuse).run(None, feeds)
        for source in (path, path.read_bytes()):
            same(octavo.InferenceSession(source, fuse=fuse).run(None, feeds), expected)
    with safe_open(path, "numpy") as file:
        assert file.metadata()["octavo.version"] == "1"


@pytest.mark.parametrize("name", MODELS)
def test_the_original_constants_come_back(name, path):
    model, _ = MODELS[name]()
    octavo.pack(model, path)
    values = {value.name: value for value in read_octavo(path)[1].values}
    for tensor in model.graph.initializer:
        same([values[tensor.name].constant], [numpy_helper.to_array(tensor)])


@pytest.mark.parametrize(
    ("name", "packed", "kept"),
    [
        ("encoder", "w", ""),
        ("convolutions", "w last", ""),
        ("blocks", "w ws v vs u us", ""),
        ("narrow_weights", "w v vs", ""),
        ("stages", "w tied", "tied"),
    ],
)
def test_weights_are_stored_packed_and_used_from_the_mapping(name, packed, kept, path):
    model, feeds = MODELS[name]()
    octavo.pack(model, path, [feeds] * (name == "stages"))
    session = octavo.InferenceSession(path)
    session.run(None, feeds)
    loads = {v.name: v.load for v in session._loaded.identity.values if isinstance(v.load, Packed)}
    assert set(loads) == set(packed.split())
    assert {name for name, load in loads.items() if load.kept} == set(kept.split())

    def addresses(program):
        for variant in program.variants:
            yield from (array.ctypes.data for array in variant.executor._constants)
            for inner in variant.programs:
                yield from addresses(inner)

    mapped = loads["w"].array
    assert not mapped.flags.writeable and mapped.ctypes.data % 64 == 0
    assert mapped.ctypes.data in set(addresses(session._engine))


def test_products_in_bodies_are_packed_without_samples(path):
    octavo.pack(stages()[0], path)
    assert {v.name for v in read_octavo(path)[1].values if isinstance(v.load, Packed)} == {
        "w",
        "tied",
    }


@pytest.mark.parametrize("name", ["convolutions", "blocks"])
def test_the_file_is_the_same_from_every_target_and_runs_on_each(name, path):
    model, feeds = MODELS[name]()
    octavo.pack(model, path)
    contents = path.read_bytes()
    for target in (targets.runnable()[0], targets.named("generic")):
        with choosing(target):
            expected = octavo.InferenceSession(model).run(None, feeds)
            same(octavo.InferenceSession(contents).run(None, feeds), expected)
            octavo.pack(model, path, [feeds])
            assert path.read_bytes() == contents
            octavo.pack(contents, path)
            assert path.read_bytes() == contents


def test_ends_and_constants_of_every_dtype(path):
    nodes, tensors, inputs, outputs, feeds, expected = [], [], [], [], {}, []
    for code, name in list(enumerate(ONNX_NAMES))[1:]:
        array = np.array(["a", "é", ""], object) if name == "object" else np.array([1, 0, 1])
        feeds[name] = array = array.astype(element(name))
        tensors.append(numpy_helper.from_array(array, f"{name} constant"))
        nodes.append(helper.make_node("Concat", [name, tensors[-1].name], [f"{name}!"], axis=0))
        inputs.append(helper.make_tensor_value_info(name, code, [3]))
        outputs.append(helper.make_tensor_value_info(f"{name}!", code, [6]))
        expected.append(np.concatenate([array, array]))
    octavo.pack(helper.make_model(helper.make_graph(nodes, "g", inputs, outputs, tensors)), path)
    for got, want in zip(octavo.InferenceSession(path).run(None, feeds), expected, strict=True):
        assert (got.dtype, repr(got.tolist())) == (want.dtype, repr(want.tolist()))
    for entry in read_container(path).entries.values():
        assert np.frombuffer(entry.data, np.uint8).ctypes.data % 64 == 0


def test_what_a_model_says_of_itself_is_kept(path):
    text = "g (float[N, 2] x, float[2, 2] w) => (float[N, ?] y) { y = MatMul(x, w) }"
    model = model_of(text, w=np.eye(2, dtype=np.float32))
    helper.set_model_props(model, {"labels": "a,b"})
    octavo.pack(model, path)
    original, packed = map(octavo.InferenceSession, (model, path))
    for ask in ("get_inputs", "get_outputs", "get_overridable_initializers", "get_modelmeta"):
        assert getattr(packed, ask)() == getattr(original, ask)()
    x = np.float32([[1, 2]])
    assert packed.run(None, {"x": x})[0].tolist() == [[1, 2]]
    assert packed.run(None, {"x": x, "w": np.ones((2, 2), "f")})[0].tolist() == [[3, 3]]


def test_saving_over_an_open_file_is_safe(path):
    model, feeds = encoder()
    octavo.pack(model, path)
    session = octavo.InferenceSession(path)
    octavo.pack(MODELS["attention"]()[0], path)
    same(session.run(None, feeds), octavo.InferenceSession(model).run(None, feeds))


def test_a_newer_version_is_refused(path):
    octavo.pack(encoder()[0], path)
    rewritten(path, lambda metadata, _: metadata.update({"octavo.version": "2"}))
    with pytest.raises(UnsupportedError, match=r"format version 2.*upgrade octavo"):
        octavo.InferenceSession(path)


def test_a_file_of_tensors_is_not_a_model(path):
    write_container(path, {"x": np.zeros(3)}, {})
    with pytest.raises(InvalidModelError, match=r"octavo\.load"):
        octavo.InferenceSession(path)


def test_damaged_weights_are_noticed_before_they_are_compiled(path, tmp_path, monkeypatch):
    octavo.pack(encoder()[0], path)
    contents = path.read_bytes()
    monkeypatch.setenv("OCTAVO_CACHE_DIR", str(tmp_path / "empty"))
    with pytest.raises(InvalidModelError, match="checksum"):
        octavo.InferenceSession(contents[:-1] + bytes([contents[-1] ^ 1]))


def _set(*keys, to):
    def change(_, item):
        for key in keys[:-1]:
            item = item[key]
        item[keys[-1]] = to(item) if callable(to) else to

    return change


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_set("nodes", 1, 2, to=lambda node: [node[3][0]] * 3), "cycle"),
        (_set("nodes", 1, 2, to=[10**6]), "damaged"),
        (_set("nodes", 1, 0, to="octavo.PackPanels"), "not supported"),
        (_set("nodes", 0, 4, to={"axis": "0"}), "wrong type"),
        (_set("constants", to=[]), "not defined"),
        (_set("packed", 0, "sources", 0, "shape", to=[3700, 19]), "does not fit"),
        (_set("packed", 0, "sources", 0, "moves", to=[["fields", [8, 0]]]), "damaged"),
        (_set("packed", 0, "layout", to="tiles"), "upgrade octavo"),
        (_set("inputs", 0, "type", to="tensor(seq)"), "impossible type"),
        (_set("opset", to=999), "upgrade octavo"),
    ],
)
def test_inconsistent_graphs_are_refused(change, message, fuse, path):
    octavo.pack(encoder()[0], path)
    rewritten(path, change)
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.InferenceSession(path, fuse=fuse)


@pytest.mark.parametrize("file", sorted(VERSION_1.glob("*.octavo")), ids=lambda file: file.stem)
class TestVersion1:
    """These files must open for ever. Never write them again: a new layout needs a new name."""

    def test_runs(self, file):
        arrays = dict(np.load(file.with_suffix(".npz")))
        for fuse in (True, False):
            session = octavo.InferenceSession(file, fuse=fuse)
            feeds = {port.name: arrays[port.name] for port in session.get_inputs()}
            for port, got in zip(session.get_outputs(), session.run(None, feeds), strict=True):
                want = arrays[port.name]
                np.testing.assert_allclose(got, want, 0, 2e-3 * np.abs(want).max(), strict=True)

    def test_layouts_have_not_changed(self, file, path):
        octavo.pack(file, path)
        old, new = (
            {
                (value.name, value.load.packing.layout): value.load.array.tobytes()
                for value in read_octavo(source)[1].values
                if isinstance(value.load, Packed)
            }
            for source in (file, path)
        )
        assert old and all(new.get(key, stored) == stored for key, stored in old.items())


def test_an_onnx_file_is_told_by_its_contents(path):
    model, feeds = encoder()
    onnx.save(model, path, format="protobuf")
    assert [port.name for port in read_onnx(path).inputs] == list(feeds)
    assert octavo.InferenceSession(path).run(None, feeds)[0].shape == (2, 5, 19)
