"""run, bench, inspect and demo, as a user calls them."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from support.command import octavo
from support.onnx_text import floats, parse

from octavo.cli.app import app
from octavo.cli.demo import DIGITS
from octavo.engine.diagnostics import checking

WEIGHTS = floats(8, 4)
LINEAR = "g (float[n, 8] x) => (float[n, 4] y) { product = MatMul(x, w)  y = Relu(product) }"
STAGED = """g (float[n] x) => (float[1, m] y) {
    found = NonZero(x)  real = Cast<to = 1>(found)  y = Neg(real) }"""


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(LINEAR, w=WEIGHTS), "linear.onnx")
    np.savez("in.npz", x=floats(3, 8))


def test_run_saves_and_summarizes_the_outputs():
    expected = np.maximum(floats(3, 8) @ WEIGHTS, 0)
    for flags in ([], ["--no-fuse"]):
        report = octavo("run", "linear.onnx", "-i", "in.npz", "-o", "out.npz", "--json", *flags)
        np.testing.assert_allclose(np.load("out.npz")["y"], expected, atol=1e-5)
        (summary,) = report.json()["outputs"]
        assert (summary["name"], summary["shape"], summary["min"]) == ("y", [3, 4], 0)
        assert summary["max"] == pytest.approx(expected.max(), 1e-5)


def test_run_says_when_it_invents_inputs():
    code, out, err = octavo("run", "linear.onnx", "--dim", "n=5")
    assert (code, err) == (0, "")
    assert "Invented inputs: x [5, 8]" in out
    assert "[5, 4]" in out


def test_json_is_strict_and_outputs_may_be_of_any_kind():
    text = """g (float[n] x, string[1] s) => (float[n] y, seq(float[n]) list, string[1] t) {
        y = Div(x, x)  list = SequenceConstruct(x, x)  t = Identity(s) }"""
    onnx.save(parse(text), "kinds.onnx")
    np.savez("kinds.npz", x=[0.0], s=["héllo"])
    report = octavo("run", "kinds.onnx", "-i", "kinds.npz", "-o", "out.npz", "--json").json()
    firsts = {summary["name"]: summary["first"] for summary in report["outputs"]}
    assert firsts == {"y": [None], "list.0": [0], "list.1": [0], "t": ["héllo"]}
    assert np.load("out.npz")["t"].tolist() == ["héllo"]
    assert octavo("run", "kinds.onnx", "--dim", "n=0").code == 0


def test_bench_counts_the_multiply_adds():
    report = octavo("bench", "linear.onnx", "-d", "n=7", "--seconds", 0, "-t", 1, "--json").json()
    assert (report["multiply_adds"], report["threads"], report["runs"]) == (7 * 8 * 4, 1, 3)
    assert [step["operators"] for step in report["steps"]] == [["MatMul", "Relu"]]
    for flags in ([], ["--steps"]):
        out = octavo("bench", "linear.onnx", "-i", "in.npz", "--seconds", 0, *flags).out
        assert all(part in out for part in ("GMAC/s", "100.0%", "matmul", "[3, 4]"))


def test_inspect_shows_what_was_fused():
    np.save("images.npy", np.load(DIGITS / "images.npz")["calibration"][:4] / 16)
    octavo("quantize", DIGITS / "float.onnx", "int8.onnx", "-m", "static", "-i", "images.npy")
    report = octavo("inspect", "int8.onnx", "--json").json()
    assert report["inputs"][0]["shape"] == ["batch", 1, 8, 8]
    products = [step for step in report["steps"] if step["kind"] == "matmul"]
    assert len(products) == 3
    for step in products:
        assert "int8" in step["arithmetic"]
        assert {"MatMul", "Add"} <= set(step["operators"])


def test_inspect_and_bench_reach_what_follows_a_shape_that_depends_on_data():
    onnx.save(parse(STAGED), "staged.onnx")
    out = octavo("inspect", "staged.onnx").out
    assert "NonZero has outputs whose shapes depend on data" in out
    assert "Cast Neg" in out
    steps = octavo("bench", "staged.onnx", "--seconds", 0, "--json").json()["steps"]
    assert [step["kind"] for step in steps] == ["dynamic", "elementwise"]
    assert steps[0]["seconds"] > 0


def test_a_check_passes_and_fails_when_a_definition_disagrees(monkeypatch):
    code, out, _ = octavo("inspect", "linear.onnx", "--check", "-i", "in.npz")
    assert (code, "Check passed" in out) == (0, True)
    original = checking.run_node
    monkeypatch.setattr(checking, "run_node", lambda *given: [y + 1 for y in original(*given)])
    code, out, _ = octavo("inspect", "linear.onnx", "--check", "-i", "in.npz")
    assert (code, "Check failed: 1 of 1" in out) == (1, True)


def test_the_demo_reads_held_out_digits():
    report = octavo("demo", "--json").json()
    original, quantized = report["models"][0], report["models"][-1]
    assert all(model["correct"] >= 0.97 * report["images"] for model in report["models"])
    assert quantized["file_bytes"] < 0.4 * original["file_bytes"]
    assert "Accuracy" in octavo("demo").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run absent.onnx", "absent.onnx"),
        ("inspect in.npz", "in.npz"),
        ("bench .", "."),
        ("run linear.onnx -i absent.npz", "absent.npz"),
        ("run linear.onnx -i linear.onnx", "not an .npz"),
        ("run linear.onnx -o absent/out.npz", "cannot be written"),
        ("bench linear.onnx --dim m=3", 'dimensions are "n"'),
        ("run linear.onnx --dim x=3x9", "must have length 8"),
        ("run linear.onnx --dim n=99999999999999", "bytes"),
    ],
)
def test_a_failure_is_one_line(arguments, cause):
    code, out, err = octavo(*arguments.split())
    assert (code, out) == (1, "")
    assert err.startswith("octavo: error: ")
    assert err.count("\n") == 1
    assert cause in err


@pytest.mark.parametrize(
    "arguments",
    [
        "run",
        "walk",
        "run linear.onnx -d n",
        "run linear.onnx -t 0",
        "run linear.onnx -i in.npz -d n=1",
    ],
)
def test_wrong_usage_exits_with_2(arguments):
    assert octavo(*arguments.split()).code == 2


@pytest.mark.parametrize(
    "command",
    ["run", "bench --seconds 0 --steps", "inspect --check --steps", "run -d no=1", "run --json"],
)
def test_names_reach_a_terminal_only_as_text(command, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "400")
    name = "[/x][red]:smile:\x1b]0;title\x07\x9b\u202e"
    model = parse("g (float[n] x) => (float[n] y) { y = Relu(x) }")
    (node,), (x,), (y,) = model.graph.node, model.graph.input, model.graph.output
    model.producer_name = node.name = x.type.tensor_type.shape.dim[0].dim_param = name
    x.name, y.name = node.input[0], node.output[0] = f"{name}x", f"{name}y"
    onnx.save(model, "names.onnx")
    _, out, err = octavo(*command.split(), "names.onnx")
    assert "[/x][red]:smile:\\" in out + err
    assert not any(raw in out + err for raw in ("\x1b]", "\x07", "\x9b", "\u202e"))


@pytest.mark.parametrize(
    "command", [c.name or c.callback.__name__ for c in app.registered_commands]
)
def test_every_command_has_help_and_json(command):
    code, out, _ = octavo(command, "--help")
    assert code == 0
    # These two print what a model or another program says, and no report of their own.
    assert ("--json" in out) == (command not in ("chat", "exec"))


def test_a_stream_of_few_characters_gets_the_whole_table(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-m", "octavo", "run", "linear.onnx", "--no-fuse", "-i", "in.npz"]
    assert b"[3, 4]" in subprocess.check_output(command)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "octavo", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "llvmlite"}
