import tracemalloc
from dataclasses import replace

import numpy as np
import onnx
import pytest
from support import processes
from support.small_models import MODELS, convolutions, encoder, model_of

import octavo
from octavo.compiler import pipeline

SCALING = "g (float[N, 3] x) => (float[N, 3] y) { y = Pow(x, power) }"


@pytest.fixture
def forbid_compiling(monkeypatch):
    return lambda: monkeypatch.setattr(pipeline, "compile_stage", None)


@pytest.mark.parametrize("name", MODELS)
def test_a_known_model_opens_without_the_compiler(name, forbid_compiling):
    model, feeds = MODELS[name]()
    first = octavo.InferenceSession(model)
    expected = first.run(None, feeds)
    forbid_compiling()
    second = octavo.InferenceSession(model)
    for got, want in zip(second.run(None, feeds), expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    assert second.steps() == first.steps()
    checked = second.check_steps(feeds)
    assert checked and not any(agreement.faults for agreement in checked)


def test_a_restored_plan_equals_the_compiled_one(forbid_compiling):
    session = octavo.InferenceSession(MODELS["decoder"]()[0])
    program = session._engine
    variant = program.variants[0]
    _, compiled = pipeline.compile_stage(program.graph, variant.input_types, program.target)
    forbid_compiling()
    _, restored = program.plans.plan(
        program.graph, variant.input_types, program.target, variant.example
    )
    restored.sizes.operations = list(map(tuple, restored.sizes.operations))
    assert replace(restored, constants=[]) == replace(compiled, constants=[])


def test_models_that_differ_in_one_number_do_not_share_a_plan():
    x = np.float32([[1, 2, 3]])
    for power in (2, 3):
        session = octavo.InferenceSession(model_of(SCALING, power=np.float32(power)))
        assert session.run(None, {"x": x})[0].tolist() == (x**power).tolist()


def test_no_weight_reaches_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_CACHE_DIR", str(tmp_path))
    model, _ = convolutions()
    octavo.InferenceSession(model)
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b'"steps"' in stored
    for tensor in model.graph.initializer:
        if len(set(start := tensor.raw_data[:16])) > 4:
            assert start not in stored and start.hex().encode() not in stored


@pytest.mark.parametrize("name", ["encoder", "convolutions", "blocks"])
def test_opening_a_known_file_imports_nothing_heavy(name, tmp_path):
    octavo.pack(MODELS[name]()[0], tmp_path / "model.octavo")
    np.savez(tmp_path / "model.octavo.npz", **MODELS[name]()[1])
    script = """
        session = octavo.InferenceSession(sys.argv[1])
        session.run(None, dict(np.load(sys.argv[1] + ".npz")))
        print(*sys.modules)
    """
    processes.run(script, tmp_path / "model.octavo")
    imported = set(processes.run(script, tmp_path / "model.octavo").split())
    heavy = {"onnx", "onnx_ir", "ml_dtypes", "typer", "rich", "torch", "google.protobuf"}
    heavy |= {f"octavo.{name}" for name in ("compiler.passes", "jit.builder", "ops.microsoft")}
    assert not imported & heavy


def test_an_onnx_model_holds_each_weight_once(tmp_path):
    layers = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(16))
    weights = {f"w{i}": np.full((512, 512), i, np.float32) for i in range(16)}
    text = f"g (float[N, 512] x0) => (float[N, 512] x16) {{ {layers} }}"
    onnx.save(model_of(text, **weights), path := tmp_path / "model.onnx")
    octavo.InferenceSession(path)
    tracemalloc.start()
    try:
        session = octavo.InferenceSession(path)
        peak = tracemalloc.get_traced_memory()[1]
        session.close()
        left = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * path.stat().st_size and left < 0.05 * path.stat().st_size


def test_a_plan_whose_kernels_are_gone_is_compiled_again(tmp_path):
    onnx.save(encoder()[0], tmp_path / "model.onnx")
    script = """
        print(octavo.InferenceSession(sys.argv[1]).run(None, {"ids": [[1, 2]]})[0].tolist())
    """
    expected = processes.run(script, tmp_path / "model.onnx", OCTAVO_CACHE_DIR=tmp_path / "cache")
    for path in (tmp_path / "cache").iterdir():
        if b'"steps"' not in path.read_bytes():
            path.unlink()
    assert expected == processes.run(
        script, tmp_path / "model.onnx", OCTAVO_CACHE_DIR=tmp_path / "cache"
    )
