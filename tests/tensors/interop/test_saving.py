import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from support.tensors import PLAIN, QUANTIZED, SCHEMES, assert_identical, random_quantized

import octavo as oc

SAMPLE = Path(__file__).with_name("version_1.safetensors")


def sample():
    """What the checked-in file holds."""
    return {
        "nibbles": oc.tensor([-8, 7, 1], oc.int4),
        "counts": oc.tensor([[0, 2**64 - 1]], oc.uint64),
        "halves": oc.tensor([1.5, -2], oc.bfloat16),
        "tensor": oc.from_int_repr(np.uint8([0, 3, 255]), 0.1, 3),
        "channels": oc.from_int_repr(np.int8([[1, -2], [3, 4]]), [0.1, 2.0], [-1, 5], axis=1),
        "blocks": oc.from_int_repr(
            oc.tensor([[1, 15, 6]], oc.uint4), np.float32([[0.5, 4]]), [[8, 0]], 1, 2
        ),
    }


def everything():
    """Random bits, so that NaNs with payloads are among them."""
    rng = np.random.default_rng(0)
    tensors = {
        "bool": oc.tensor([True, False, True]),
        "scalar": oc.tensor(7),
        "empty": oc.ones((0, 3), oc.int4),
    }
    for dtype in PLAIN[1:]:
        tensors[dtype.name] = (
            oc.tensor(rng.integers(0, 256, (3, 64), np.uint8)).view(dtype)[:, :5].T
        )
    for dtype in QUANTIZED:
        for scheme in SCHEMES:
            tensors[f"{dtype.name} {scheme}"] = random_quantized(rng, dtype, scheme, (3, 7))[0].T
    return tensors


def test_every_dtype_and_scheme_is_kept_bit_for_bit(tmp_path):
    tensors, path = everything(), tmp_path / "all.safetensors"
    oc.save(tensors, path)
    loaded = oc.load(path)
    oc.save({}, path)
    assert (list(loaded), oc.load(path)) == (list(tensors), {})
    for name, x in tensors.items():
        assert_identical(loaded[name], x)
        loaded[name][...] = 1


def test_the_safetensors_library_opens_the_file(tmp_path):
    tensors, path = everything(), tmp_path / "all.safetensors"
    oc.save(tensors, path)
    entries = dict(safetensors.deserialize(path.read_bytes()))
    for name, x in tensors.items():
        bits = (x.int_repr() if x.is_quantized else x).copy().flatten()
        even = bits.pad((0, bits.size % 2 * (x.dtype.bits < 8)))
        assert bytes(entries[name]["data"]) == even.view(oc.uint8).numpy().tobytes(), name
    with safetensors.safe_open(path, "numpy") as file:
        scales = file.get_tensor("__scales__.qint8 first axis")
    assert scales.tolist() == tensors["qint8 first axis"].q_per_channel_scales().tolist()


def test_ordinary_safetensors_files_open(tmp_path):
    arrays = {d.name: np.arange(5).astype(d.numpy) for d in PLAIN if d.is_native}
    safetensors.numpy.save_file(arrays, tmp_path / "theirs", {"format": "np"})
    loaded = oc.load(tmp_path / "theirs")
    assert set(loaded) == set(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name].numpy(), array, strict=True)


def test_pytorch_s_narrow_floats_open(tmp_path):
    torch = pytest.importorskip("torch")
    names = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
    theirs = {name: torch.tensor([1.5, -2]).to(getattr(torch, name)) for name in names}
    pytest.importorskip("safetensors.torch").save_file(theirs, tmp_path / "theirs")
    for name, x in oc.load(tmp_path / "theirs").items():
        assert (x.dtype.name, x.tolist()) == (name, [1.5, -2])


def test_version_1_keeps_opening():
    loaded = oc.load(SAMPLE)
    assert list(loaded) == list(sample())
    for name, x in sample().items():
        assert_identical(loaded[name], x)


def rewritten(path, described):
    contents = SAMPLE.read_bytes()
    end = 8 + int.from_bytes(contents[:8], "little")
    header = json.loads(contents[8:end])
    header["__metadata__"]["octavo.tensors"] = json.dumps(described)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + contents[end:])
    return path


def test_a_newer_version_is_refused(tmp_path):
    with pytest.raises(NotImplementedError, match=r"version 2.*upgrade"):
        oc.load(rewritten(tmp_path / "newer", {"version": 2}))


@pytest.mark.parametrize(
    "quantized",
    [
        [],
        {"missing": {"axis": None, "block_size": 0}},
        {"tensor": {"axis": 0, "block_size": 0}},
        {"tensor": {"axis": None, "block_size": 2}},
        {"channels": {"axis": 2, "block_size": 0}},
        {"channels": {"axis": "1", "block_size": 0}},
        {"channels": {"axis": 1}},
        {"blocks": {"axis": 1, "block_size": 1}},
        {"blocks": {"axis": 1, "block_size": -2}},
    ],
)
def test_inconsistent_parameters_are_refused(tmp_path, quantized):
    with pytest.raises(ValueError, match="damaged") as caught:
        oc.load(rewritten(tmp_path / "damaged", {"version": 1, "quantized": quantized}))
    assert isinstance(caught.value, oc.OctavoError)


def test_what_cannot_be_saved_leaves_the_old_file(tmp_path):
    oc.save({"x": [1]}, tmp_path / "file")
    for tensors in (oc.ones(1), {1: [1]}, {"x": "text"}, {"__scales__.x": [1]}):
        with pytest.raises(oc.OctavoError):
            oc.save(tensors, tmp_path / "file")
    assert oc.load(tmp_path / "file")["x"].tolist() == [1]
    with pytest.raises(FileNotFoundError):
        oc.load(tmp_path / "nothing")
