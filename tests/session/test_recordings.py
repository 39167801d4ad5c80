"""The recorded folder, and the sample of feeds in it."""

import os

import numpy as np
import onnx
import pytest
from support.small_models import model_of

import octavo
from octavo.errors import InvalidModelError, InvalidValueError, MissingFileError, TooLargeError
from octavo.session import sampling
from octavo.session.recordings import add_recording, find_recording, recordings_in
from octavo.session.sources import load, model_files

TEXT = "g (float[600] x) => (float[600] y) { y = Add(x, w) }"


def saved(folder, weight, external=False):
    (folder / "data").mkdir(parents=True)
    model = model_of(TEXT, w=np.full(600, weight, np.float32))
    onnx.save(model, folder / "net.onnx", save_as_external_data=external, location="data/w")
    return folder / "net.onnx"


def recorded(folder, source):
    load(source, files := model_files(source))
    return add_recording(folder, source if isinstance(source, bytes) else None, files)


@pytest.mark.parametrize("external", [False, True])
def test_models_are_known_by_their_contents(external, tmp_path):
    paths = [
        saved(tmp_path / name, w, external) for name, w in zip("abcd", (1, 1, 2, 3), strict=True)
    ]
    one, again, two = (recorded(tmp_path / "work", path) for path in paths[:3])
    assert one == again != two
    assert {recording.name for recording in recordings_in(tmp_path / "work")} == {
        one.name,
        two.name,
    }
    assert [find_recording(tmp_path / "work", None, model_files(p)) for p in paths[2:]] == [
        two,
        None,
    ]
    if not external:
        assert recorded(tmp_path / "work", paths[0].read_bytes()) == one
    session = octavo.InferenceSession(two.model, fuse=False)
    assert session.run(None, {"x": np.zeros(600, np.float32)})[0][0] == 2


def test_folders_that_are_no_recordings(tmp_path):
    with pytest.raises(MissingFileError):
        recordings_in(tmp_path / "work")
    with pytest.raises(InvalidValueError, match="exec --record"):
        recordings_in(tmp_path)
    recording = recorded(tmp_path / "work", saved(tmp_path, 1))
    (recording.folder / "recording.json").write_text("[]")
    with pytest.raises(InvalidModelError, match="record again"):
        recordings_in(tmp_path / "work")


def test_the_sample_is_bounded_spread_and_private(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLES", 40)
    recording = recorded(tmp_path / "work", saved(tmp_path, 1))
    workers = sampling.Sampler(recording), sampling.Sampler(recording)
    for run in range(2000):
        workers[run % 2].offer({"x": np.full(3, run)})
    runs = [np.load(path)["x"][0] for path in recording.sample_files()]
    assert len(runs) == 40 and np.bincount(np.array(runs) // 500, minlength=4).min() >= 4
    if os.name == "posix":
        made = [tmp_path / "work", *(tmp_path / "work").rglob("*")]
        assert not any(path.stat().st_mode & 0o077 for path in made)


def test_the_sample_is_bounded_in_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_BYTES", 50_000)
    sampler = sampling.Sampler(recording := recorded(tmp_path / "work", saved(tmp_path, 1)))
    for run in range(100):
        sampler.offer({"x": np.full(1000, run)})
    assert 40_000 < sum(path.stat().st_size for path in recording.sample_files()) <= 50_000
    with pytest.raises(TooLargeError):
        sampling.Sampler(recording).offer({"x": np.zeros(10_000)})
