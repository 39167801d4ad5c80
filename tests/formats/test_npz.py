"""Files of inputs as users save them, and files of outputs as they load them."""

import zipfile

import ml_dtypes
import numpy as np
import pytest

from octavo import OctavoError
from octavo.formats.npz import read_feed_rows, read_feeds, write_outputs
from octavo.graph.model import Port


def ports(**dtypes):
    return [Port(name, f"tensor({dtype})", None, dtype) for name, dtype in dtypes.items()]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "arrays.npz"


def test_arrays_go_by_name_or_by_position(path):
    inputs = ports(ids="int64", mask="int64")
    for save in (np.savez, np.savez_compressed):
        for named, unnamed in (({"mask": [2], "ids": [1]}, ()), ({}, ([1], [2]))):
            save(path, *unnamed, **named)
            assert read_feeds(path, inputs) == {"ids": [1], "mask": [2]}


def test_appended_arrays_are_not_dropped(path):
    with path.open("wb") as file:
        np.save(file, [1, 2])
        np.save(file, [3, 4])
    with pytest.raises(OctavoError, match="several arrays one after another"):
        read_feeds(path, ports(ids="int64"))
    with pytest.raises(OctavoError, match="several arrays one after another"):
        list(read_feed_rows(path, ports(ids="int64"), lambda _: True))


def test_an_archive_made_on_macos(path):
    np.savez(path, data=[3])
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/._data.npy", b"\0\5")
    assert read_feeds(path, ports(ids="int64")) == {"ids": [3]}


def test_a_single_array_may_have_any_name(path):
    np.savez(path, data=[3])
    np.save(path.with_suffix(".npy"), [3])
    for file in (path, path.with_suffix(".npy")):
        assert read_feeds(file, ports(x="int64")) == {"x": [3]}


def test_extra_arrays_are_named_and_missing_ones_refused(path):
    np.savez(path, x=[1], bias=[2], labels=[3])
    with pytest.warns(UserWarning, match='does not take "labels"'):
        assert list(read_feeds(path, ports(x="int64"), ports(bias="int64"))) == ["x", "bias"]
    with pytest.raises(OctavoError, match='no array for "y"; it holds "x", "bias", "labels"'):
        read_feeds(path, ports(x="int64", y="int64"))


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.array([0.1, np.inf, np.nan]), "float32"),
        (np.array([-5, 7], np.int32), "int64"),
        (np.array([[1, 2], [3, 4]], ">i8").T, "int64"),
        (np.array([True, False]), "int64"),
        (np.array([0, 1]), "bool"),
        (np.array([1.0, 0.0]), "int64"),
        (np.array([255], np.uint8), "float32"),
        (np.array(3), "int32"),
        (np.array([1.5, -2], ml_dtypes.bfloat16), "bfloat16"),
        (np.array([-8, 7], ml_dtypes.int4), "int4"),
    ],
)
def test_types_are_converted(path, array, dtype):
    np.savez(path, x=array)
    read = read_feeds(path, ports(x=dtype))["x"]
    assert (read.dtype, read.shape) == (np.dtype(dtype), array.shape)
    np.testing.assert_array_equal(read, array.astype(dtype))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (0.5, "int64"),
        (2**40, "int32"),
        (-1, "uint64"),
        (2, "bool"),
        (1e300, "float32"),
        (np.nan, "int8"),
    ],
)
def test_a_conversion_that_changes_a_value_is_refused(path, value, dtype):
    np.savez(path, x=[value])
    with pytest.raises(OctavoError, match=f'"x" takes {dtype}, which cannot hold'):
        read_feeds(path, ports(x=dtype))


def test_pickles_and_damaged_files_are_refused(path):
    np.savez(path, {"x": [1]})
    with pytest.raises(OctavoError, match="pickled"):
        read_feeds(path, ports(x="int64"))
    np.savez_compressed(path, x=np.arange(1000))
    whole = path.read_bytes()
    for damaged in (b"", whole[:100], whole[:200] + bytes(50) + whole[250:]):
        path.write_bytes(damaged)
        with pytest.raises(OctavoError, match="cannot read"):
            read_feeds(path, ports(x="int64"))


def test_outputs_of_any_name_and_type_load_without_pickle(path):
    outputs = {
        "file": np.array([1.5], ml_dtypes.bfloat16),
        "/a/b:0": np.array([-8], ml_dtypes.int4),
        "tiny": np.array([0.5], ml_dtypes.float8_e5m2),
        "text": np.array(["é"], object),
        "scores": [{"cat": 0.25}],
        "absent": None,
    }
    write_outputs(path, outputs)
    assert {name: array.tolist() for name, array in np.load(path).items()} == {
        "file": [1.5],
        "/a/b:0": [-8],
        "tiny": [0.5],
        "text": ["é"],
        "scores.0.cat": 0.25,
    }


def test_an_npy_file_takes_one_output(tmp_path):
    write_outputs(tmp_path / "y.npy", {"y": np.arange(2)})
    with pytest.raises(OctavoError, match="can hold one array"):
        write_outputs(tmp_path / "y.npy", {"y": np.arange(3), "z": np.arange(3)})
    assert np.load(tmp_path / "y.npy").tolist() == [0, 1]


def test_a_failed_write_keeps_the_old_file(path, monkeypatch):
    write_outputs(path, {"y": np.array([1])})

    def fill_the_disk(file, *_, **__):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "save", fill_the_disk)
    with pytest.raises(OctavoError, match="No space left"):
        write_outputs(path, {"y": np.array([2])})
    assert list(path.parent.iterdir()) == [path]
    assert np.load(path)["y"] == [1]
