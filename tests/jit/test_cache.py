import os
import sys
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import processes
from support.small_models import model_of

import octavo
from octavo.jit import cache, targets

KEY = "0" * 32
SERVE = """
    from octavo.jit import cache
    print(octavo.InferenceSession(sys.argv[1]).run(None, {"x": [-1.0, 2.0]})[0], cache.compilations)
"""
RESULT = "[0. 2.]"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "relu.octavo"
    octavo.pack(model_of("g (float[N] x) => (float[N] y) { y = Relu(x) }"), path)
    return path


def test_concurrent_writers_leave_a_whole_cache(folder, model):
    for process in [processes.start(SERVE, model) for _ in range(4)]:
        assert processes.finish(process).startswith(RESULT)
    assert processes.run(SERVE, model) == f"{RESULT} 0"
    assert not list(folder.glob("*.partial"))


def test_damaged_entries_are_replaced(folder, model):
    cold = processes.run(SERVE, model)
    first, second, *others = sorted(folder.iterdir())
    first.write_bytes(first.read_bytes()[:100])
    second.write_bytes(others[0].read_bytes())
    for path in others:
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert processes.run(SERVE, model) == cold != f"{RESULT} 0"
    assert processes.run(SERVE, model) == f"{RESULT} 0"


def test_a_home_that_cannot_be_written_only_costs_time(tmp_path, model):
    (tmp_path / "home").write_text("a file, so not even root can make a folder in it")
    environment = {"HOME": tmp_path / "home", "XDG_CACHE_HOME": None, "OCTAVO_CACHE_DIR": None}
    assert processes.run(SERVE, model, **environment).startswith(RESULT)


def test_without_a_home_nothing_is_written_to_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("OCTAVO_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    cache.write(KEY, b"code")
    assert cache.read(KEY) is None and not list(tmp_path.iterdir())


def test_processors_share_a_folder_but_no_entry(folder, model):
    assert (
        len({cache.key_of("", target) for target in targets.TARGETS.values()})
        == len(targets.TARGETS)
        > 5
    )
    assert processes.run(SERVE, model, OCTAVO_TARGET="generic") != f"{RESULT} 0"
    command = "from octavo.cli import main; main(['warm', sys.argv[1], '--target', 'all'])"
    assert "neondot" in processes.run(command, model)
    for target in targets.runnable():
        assert processes.run(SERVE, model, OCTAVO_TARGET=target.name) == f"{RESULT} 0"


def test_versions_in_zip_files_share_no_entry(tmp_path):
    package, keys = Path(octavo.__file__).parent, []
    script = """
        from octavo.jit import cache, targets
        assert ".zip" in octavo.__file__
        print(cache.key_of("", targets.named("generic")))
    """
    for name, edit in (("first", ""), ("same", ""), ("second", "# Another version\n")):
        with zipfile.ZipFile(path := tmp_path / f"{name}.zip", "w") as archive:
            for module in package.rglob("*.py"):
                added = edit if module == package / "kernels" / "gemm" / "driver.py" else ""
                entry = module.relative_to(package.parent).as_posix()
                archive.writestr(entry, module.read_bytes() + added.encode())
        keys.append(processes.run(script, PYTHONPATH=os.pathsep.join([str(path), *sys.path])))
    assert keys[0] == keys[1] == cache.key_of("", targets.named("generic")) != keys[2]


def test_builds_of_python_share_no_entry(monkeypatch):
    """The code reads arrays' structs, which start with a larger header if there is no GIL."""
    target = targets.named("generic")
    keys = {cache.key_of("", target)}
    other_header = SimpleNamespace(__basicsize__=object.__basicsize__ ^ 48)  # 16 or 32 bytes.
    monkeypatch.setattr(cache, "object", other_header, raising=False)
    keys.add(cache.key_of("", target))
    monkeypatch.setattr(sys.implementation, "cache_tag", "cpython-399")
    assert len({*keys, cache.key_of("", target)}) == 3


def test_entries_are_private_and_those_of_others_are_ignored(folder, monkeypatch):
    cache.write(KEY, b"code")
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    assert cache.read(KEY) == b"code"
    entry.chmod(0o602)
    assert cache.read(KEY) is None
    entry.chmod(0o600)
    if os.geteuid() == 0:
        os.chown(entry, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert cache.read(KEY) is None


def test_the_size_is_bounded_and_what_is_used_stays(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 200_000)
    monkeypatch.setattr(cache, "_bytes_until_sweep", 0)
    cache.write(KEY, b"used")
    (folder / "notes.txt").write_bytes(bytes(300_000))
    (folder / f".{KEY}.octavo-entry.1.partial").write_bytes(b"abandoned")
    for number in range(1, 60):
        for path in folder.iterdir():  # A day passes.
            os.utime(path, (time.time(), path.stat().st_mtime - 86_400))
        assert cache.read(KEY) == b"used"
        cache.write(f"{number:032}", np.random.default_rng(number).bytes(10_000))
        assert sum(path.stat().st_size for path in folder.glob("*-entry")) <= cache.LIMIT_BYTES
    assert cache.read(f"{59:032}") and not cache.read(f"{1:032}")
    assert (folder / "notes.txt").exists() and not list(folder.glob("*.partial"))
