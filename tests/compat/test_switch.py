"""`replace_onnxruntime` and `octavo exec`, each in a process of its own."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest
from support.command import octavo
from support.environments import python_without_onnxruntime
from support.small_models import model_of

from octavo.session.recordings import recordings_in

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links, fork and signals")

PROBES = """
import importlib.metadata, importlib.util, multiprocessing, subprocess, sys

def runtime():
    import onnxruntime
    return onnxruntime.InferenceSession.__module__.partition(".")[0]

def report():
    assert importlib.util.find_spec("onnxruntime")
    assert not importlib.util.find_spec("onnxruntime.training")
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
    from onnxruntime.transformers.io_binding_helper import TypeHelper
    assert onnxruntime.capi._pybind_state.InvalidArgument is InvalidArgument
    assert importlib.util.find_spec("onnxruntime")
    assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
    assert not [name for name, m in sys.modules.items() if "pybind11_state.c" in repr(m)]
    found = [runtime()]
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            found.append(pool.apply(runtime))
    code = "import onnxruntime; print(onnxruntime.InferenceSession.__module__.split('.')[0])"
    print(*found, subprocess.check_output([sys.executable, "-c", code], text=True))
"""


def run(folder, *command, python=sys.executable, **environment):
    return subprocess.run(
        [python, *map(str, command)],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )


def printed(*arguments, **options):
    done = run(*arguments, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def write(path, text):
    path.write_text(textwrap.dedent(text))


@posix_only
def test_the_function_reaches_workers(tmp_path):
    start = "if __name__ == '__main__':\n import octavo; octavo.replace_onnxruntime(); report()"
    write(tmp_path / "app.py", PROBES + start)
    assert printed(tmp_path, "app.py").split() == ["octavo"] * 4


@posix_only
def test_the_command_works_without_onnx_runtime(tmp_path):
    python = python_without_onnxruntime(tmp_path / "env")
    assert "No module named" in run(tmp_path, "-c", "import onnxruntime", python=python).stderr
    write(tmp_path / "app.py", PROBES + "if __name__ == '__main__': report()")
    execute = tmp_path, "-m", "octavo", "exec"
    assert printed(*execute, "app.py", python=python).split() == ["octavo"] * 4
    write(tmp_path / "tools.py", "from onnxruntime.quantization import quantize_dynamic")
    assert "install ONNX Runtime too" in run(*execute, "tools.py", python=python).stderr


def test_nothing_changes_unasked_and_a_late_switch_warns(tmp_path):
    script = """
        import octavo, os
        octavo.InferenceSession
        import onnxruntime as real
        assert real.InferenceSession is not octavo.InferenceSession
        assert "startup" not in os.environ.get("PYTHONPATH", "")
        octavo.replace_onnxruntime()
        octavo.replace_onnxruntime()
        import onnxruntime
        assert onnxruntime.InferenceSession is octavo.InferenceSession
        from onnxruntime.quantization import QuantType
    """
    done = run(tmp_path, "-c", textwrap.dedent(script))
    assert done.returncode == 0 and done.stderr.count("imported already") == 1, done.stderr


@pytest.mark.parametrize("program", [["app.py"], ["-m", "app"]])
def test_a_program_starts_as_it_would_under_python(program, tmp_path):
    (tmp_path / "own").mkdir()
    write(tmp_path / "own" / "sitecustomize.py", "OWN = True")
    script = """
        import sitecustomize, sys
        print(sys.argv, sys.path, __name__, sitecustomize.OWN, "numpy" in sys.modules)
        sys.exit(7)
    """
    write(tmp_path / "app.py", script)
    arguments = [*program, "--record", "-m", "--help", "--", "a b"]
    plain, switched = (
        run(tmp_path, *start, *arguments, PYTHONPATH=str(tmp_path / "own"))
        for start in ([], ["-m", "octavo", "exec"])
    )
    assert (switched.returncode, switched.stdout, switched.stderr) == (7, plain.stdout, "")


@posix_only
def test_a_command_on_the_path_gets_its_own_signals(tmp_path):
    done = run(tmp_path, "-m", "octavo", "exec", "sh", "-c", "kill -TERM $$")
    assert done.returncode == -signal.SIGTERM


def test_what_exec_refuses(tmp_path):
    assert "neither a script" in octavo("exec", tmp_path / "missing.py").err
    assert "no recorded models" in octavo("exec", "--models", tmp_path, "-m", "this").err
    (tmp_path / "file").touch()
    assert (
        "cannot be recorded in" in octavo("exec", "--record", tmp_path / "file", "-m", "this").err
    )


def test_recording_and_running_other_models(tmp_path):
    def adding(weight):
        text = "g (float[n] x) => (float[n] y) { y = Add(x, w) }"
        return model_of(text, w=np.float32([weight]))

    onnx.save(adding(1), tmp_path / "a.onnx", save_as_external_data=True, size_threshold=0)
    onnx.save(adding(2), tmp_path / "b.onnx")
    script = """
        import multiprocessing, numpy as np, onnxruntime as ort

        def by_bytes(number):
            options = ort.SessionOptions()
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            with open("b.onnx", "rb") as file:
                session = ort.InferenceSession(file.read(), options, unheard_of=True)
            assert session.steps()
            return session.run(None, {"x": [number]})[0].item()

        if __name__ == "__main__":
            session = ort.InferenceSession("a.onnx")
            binding, state = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(np.float32([0]))
            binding.bind_ortvalue_input("x", state)
            binding.bind_ortvalue_output("y", state)
            for _ in range(3):
                session.run_with_iobinding(binding)
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                print([state.numpy().item(), *pool.map(by_bytes, [10, 20])])
    """
    write(tmp_path / "app.py", script)
    execute = tmp_path, "-m", "octavo", "exec"
    assert json.loads(printed(*execute, "--record", "work", "app.py")) == [3, 12, 22]
    first, second = recordings_in(tmp_path / "work")
    samples = [sorted(np.load(f)["x"].item() for f in r.sample_files()) for r in (first, second)]
    assert samples == [[0, 1, 2], [10, 20]]
    assert "has been quantized" in octavo("exec", "--models", tmp_path / "work", "-m", "this").err

    onnx.save(adding(5), second.quantized)
    done = run(*execute, "--models", "work", "app.py")
    assert json.loads(done.stdout) == [3, 15, 25] and '"a.onnx" has not been quant' in done.stderr
    onnx.save(adding(7), first.quantized)
    assert json.loads(printed(*execute, "--models", "work", "app.py")) == [21, 15, 25]
