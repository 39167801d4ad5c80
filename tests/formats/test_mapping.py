"""Files that are damaged, or that change while a session has them open."""

import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from support import processes
from support.small_models import model_of

import octavo
from octavo.compiler import pipeline
from octavo.errors import FileAccessError, InvalidModelError
from octavo.formats import octavo_file

posix_only = pytest.mark.skipif(os.name != "posix", reason="Windows locks a mapped file")
FEEDS = {"x": np.ones((1, 256), np.float32)}
COPIED, MAPPED = 16, 2048  # Columns that make a file small enough to copy, and too large.


def packed(path, columns, weight=1):
    text = "g (float[N, 256] x) => (float[N, ?] y) { y = MatMul(x, w) }"
    octavo.pack(model_of(text, w=np.full((256, columns), weight, np.float32)), path)
    return path


def result(session):
    return set(session.run(None, FEEDS)[0].flat)


def damage(path):
    """Change the last weight, and leave the size and the time of modification as they were."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\x41")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("columns", [COPIED, MAPPED])
def test_a_good_copy_does_not_vouch_for_a_damaged_one(columns, tmp_path):
    good = packed(tmp_path / "good", columns)
    with octavo.InferenceSession(good) as session:
        assert result(session) == {256}
    damage(bad := Path(shutil.copy2(good, tmp_path / "bad")))
    sources = [bad, bad.read_bytes()]
    if os.name == "posix":  # Windows has no time that a program cannot set back.
        damage(good)
        sources.append(good)
    for source in sources:
        with pytest.raises(InvalidModelError, match="checksum"):
            octavo.InferenceSession(source)


@pytest.mark.parametrize("columns", [COPIED, MAPPED])
def test_a_file_is_hashed_once(columns, tmp_path, monkeypatch):
    path, hashed, digest = packed(tmp_path / "model", columns), [], octavo_file._digest

    def counting(parts):
        hashed.extend(map(len, parts := list(parts)))
        return digest(parts)

    monkeypatch.setattr(octavo_file, "_digest", counting)
    for fuse in (True, True, False):
        assert result(octavo.InferenceSession(path, fuse=fuse)) == {256}
    assert hashed.count(256 * columns * 4) == 1


def test_a_small_file_may_change_in_any_way(tmp_path):
    session = octavo.InferenceSession(packed(tmp_path / "served", COPIED))
    shutil.copyfile(packed(tmp_path / "other", COPIED, 2), tmp_path / "served")
    assert result(session) == {256}


@posix_only
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("columns", [COPIED, MAPPED, None])
def test_writing_to_a_mapped_file_is_an_error(columns, fuse, tmp_path):
    session = octavo.InferenceSession(served := packed(tmp_path / "served", MAPPED), fuse=fuse)
    assert result(session) == {256}
    if columns:
        shutil.copyfile(packed(tmp_path / "other", columns, 2), served)
    else:
        damage(served)
    for use in (result, result, *[lambda s: s.profile(FEEDS)] * fuse):
        with pytest.raises(FileAccessError, match="was overwritten"):
            use(session)


@posix_only
def test_what_leaves_the_contents_alone_does_no_harm(tmp_path):
    session = octavo.InferenceSession(served := packed(tmp_path / "served", MAPPED))
    for change in (
        served.touch,
        lambda: served.chmod(0o600),
        lambda: served.write_bytes(served.read_bytes()),
        lambda: os.link(served, tmp_path / "link"),
        lambda: packed(served, MAPPED, 2),
        (tmp_path / "link").unlink,
    ):
        change()
        assert result(session) == {256}


@posix_only
def test_a_plan_of_a_changing_file_is_not_cached(tmp_path, monkeypatch):
    served, compile_stage = packed(tmp_path / "served", MAPPED), pipeline.compile_stage

    def interrupted(*arguments):
        served.write_bytes(served.read_bytes())
        damage(served)
        return compile_stage(*arguments)

    monkeypatch.setenv("OCTAVO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(pipeline, "compile_stage", interrupted)
    with pytest.raises(FileAccessError, match="was overwritten"):
        octavo.InferenceSession(served)
    assert not any(b'"steps"' in entry.read_bytes() for entry in (tmp_path / "cache").iterdir())


@posix_only
def test_truncation_in_the_middle_of_a_run_and_other_bus_errors(tmp_path):
    script = """
        import mmap, resource
        from octavo.formats.mapping import MappedFile
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        feeds, begin = {"x": np.ones((512, 256), np.float32)}, MappedFile.begin
        bystander = octavo.InferenceSession(sys.argv[3])
        for path, fuse in zip(sys.argv[1:], (True, False)):
            session = octavo.InferenceSession(path, threads=2, fuse=fuse)
            session.run(None, feeds)
            MappedFile.begin = lambda self: (begin(self), os.truncate(path, 0))[0]
            try:
                session.run(None, feeds)
            except octavo.OctavoError as error:
                print(type(error).__name__, flush=True)
            MappedFile.begin = begin
        print(bystander.run(None, feeds)[0].min(), flush=True)
        with open(sys.argv[1], "w+b") as file:
            file.truncate(4096)
            unrelated = mmap.mmap(file.fileno(), 0)
            file.truncate(0)
            unrelated[0]
    """
    process = processes.start(script, *(packed(tmp_path / name, MAPPED) for name in "abc"))
    assert process.communicate(timeout=600)[0].split() == [*["FileAccessError"] * 2, "256.0"]
    assert process.returncode == -signal.SIGBUS


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("fuse", [True, False])
def test_closing_lets_go_of_the_file(fuse, tmp_path, monkeypatch):
    def held():
        descriptors = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        return str(path) in Path("/proc/self/maps").read_text() or str(path) in descriptors

    path = packed(tmp_path / "model", MAPPED)
    monkeypatch.setenv("OCTAVO_CACHE_DIR", str(tmp_path / "cache"))
    for _ in range(2):
        session = octavo.InferenceSession(path, fuse=fuse)
        outputs = session.run(None, FEEDS)
        assert held()
        session.close()
        assert not held() and outputs[0].shape == (1, MAPPED)
