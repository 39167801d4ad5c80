"""Nothing writes over a file that it reads, and extensions mean the same in any letter case."""

import os

import numpy as np
import onnx
import pytest
from support.command import octavo
from support.small_models import model_of

from octavo import pack
from octavo.errors import InvalidValueError

TEXT = "g (float[N, 32] x) => (float[N, 32] y) { y = MatMul(x, w) }"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = model_of(TEXT, w=np.eye(32, dtype=np.float32))
    pack(model, "packed.octavo")
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights")
    np.savez("feeds.npz", x=np.ones((1, 32), np.float32))
    return tmp_path


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
@pytest.mark.parametrize("victim", ["model.onnx", "weights", "feeds.npz", "packed.octavo"])
def test_nothing_that_is_read_is_written(victim, link, folder):
    model, target = victim if victim == "packed.octavo" else "model.onnx", folder / victim
    if link:
        link(victim, target := folder / "alias")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for command in ("run", "pack"):
        assert octavo(command, model, "--inputs", "feeds.npz", "--output", target).code in (1, 2)
    if victim != "feeds.npz":
        with pytest.raises(InvalidValueError, match="is also read"):
            pack(model, target)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_upper_case_extensions(folder):
    assert octavo("run", "model.onnx", "--inputs", "feeds.npz", "--output", "OUT.NPY").code == 0
    assert np.load("OUT.NPY").tolist() == [[1] * 32]
    assert octavo("pack", "model.onnx", "OTHER.ONNX").code == 2
