"""What the benchmarks count and publish. Nothing here depends on how long anything takes."""

from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from support.onnx_text import floats, parse

from benchmarks import chart, floor, publish, race
from benchmarks.workloads import calls, one_pass, workloads

RESULTS = {
    "a/win": {
        "ms": {"onnxruntime": 8.0, "openvino": 1.0, "octavo": 2.0},
        "accurate": ["onnxruntime", "octavo"],
        "ratio": 4.0,
    },
    "b/<loss>": {
        "ms": {"onnxruntime": 1.0, "octavo": 4.0},
        "accurate": ["onnxruntime", "octavo"],
        "ratio": 0.25,
    },
}


def test_the_table_shows_losses_failures_and_the_floor():
    failed = {"ms": {"onnxruntime": 1.0}, "accurate": ["onnxruntime"], "ratio": 0.0}
    results = RESULTS | {"c/x": failed}
    assert publish.table(results, dict.fromkeys(results, 1.0)).splitlines()[2:] == [
        "| a/win | 8.00 | 1.00! | 2.00 | 4.00 | 1.00 | 50% |",
        "| b/<loss> | 1.00 | fails | 4.00 | **0.25, a loss** | 1.00 | 25% |",
        "| c/x | 1.00 | fails | fails | **0.00, failed** | 1.00 |  |",
    ]
    assert publish.headline(RESULTS).startswith("1.00x")
    assert publish.headline(results).startswith("0.00x")


def test_publishing_again_replaces_only_its_own_section():
    page = (publish.DOCS / "performance.md").read_text()
    once = publish.between_markers(page, "first")
    assert publish.between_markers(publish.between_markers(page, "second"), "first") == once
    assert once.endswith(page[page.index(publish.END) :])


def test_bars_are_as_long_as_their_ratios():
    drawn = chart.chart({name: row["ratio"] for name, row in RESULTS.items()}, "a & b", "")
    _, win, loss = ElementTree.fromstring(drawn).findall("{*}rect")
    assert float(win.get("width")) / float(loss.get("width")) == pytest.approx(16, 0.01)
    assert (win.get("fill"), loss.get("fill")) == (chart.WIN, chart.LOSS)


def test_the_floor_counts_integer_and_float_work_apart(tmp_path):
    text = """g (uint8[1, n, 32] x) => (float[1, n, 5] y) {
        sums = MatMulInteger(x, w)  real = Cast<to = 1>(sums)  y = MatMul(real, v) }"""
    onnx.save(parse(text, w=np.ones((32, 16), np.int8), v=floats(16, 5)), tmp_path / "model.onnx")
    np.savez(tmp_path / "feeds_1x128.npz", x=np.ones((1, 128, 32), np.uint8))
    machine = floor.Machine(threads=1, integer_peak=4e3, float_peak=1e3)
    assert machine.floor(tmp_path, "1x128") == pytest.approx(128 * (32 * 16 / 4 + 16 * 5))
    assert machine.floor(tmp_path, "ragged") == pytest.approx(66.5 * (32 * 16 / 4 + 16 * 5))
    assert floor.weight_bytes(tmp_path / "model.onnx") == 32 * 16 + 16 * 5 * 4


def test_generation_feeds_each_cache_back(tmp_path):
    (folder := tmp_path / "decoder").mkdir()
    np.savez(folder / "feeds_prefill128.npz", input_ids=np.arange(128)[None])
    np.savez(folder / "feeds_decode128.npz", input_ids=[[0]], past_key_values=128)
    assert "decoder/generate" in workloads(tmp_path)
    steps = one_pass(
        lambda feeds: {"present": feeds["past_key_values"] + 1}, calls(folder, "generate")
    )
    assert [outputs["present"] for outputs in steps] == list(range(129, 161))


def test_a_race_measures_the_error_against_the_float_model(tmp_path):
    text = "g (float[1, 8] x) => (float[1, 4] y) { y = MatMul(x, w) }"
    onnx.save(parse(text, w=floats(8, 4)), tmp_path / "float.onnx")
    onnx.save(parse(text, w=floats(8, 4) * np.float32(1.1)), tmp_path / "model.onnx")
    np.savez(tmp_path / "feeds_b1.npz", x=floats(1, 8))
    row = race.race(tmp_path, "b1", ["onnxruntime", "octavo"], threads=1, turns=1)
    assert row["error"] == pytest.approx({"onnxruntime": 0.1, "octavo": 0.1}, 1e-3)
    assert (row["accurate"], row["problem"]) == (["onnxruntime", "octavo"], "")
    assert row["ratio"] == row["ms"]["onnxruntime"] / row["ms"]["octavo"]


def test_outputs_are_held_to_the_float_model_and_not_to_the_peer():
    exact = [np.ones(4), np.zeros(4)]
    peer, opposite = [exact[0] * 1.1, exact[1]], [exact[0] * 0.9, exact[1] + 1e-4]
    assert race.inaccuracy(opposite, peer, exact) == ""
    assert race.inaccuracy([exact[0] * 1.3, exact[1]], peer, exact).startswith("output 0")
    assert race.inaccuracy([exact[0], exact[1] * np.nan], peer, exact).startswith("output 1")
    assert race.inaccuracy(exact[:1], peer, exact) == "1 outputs, not 2"


def test_a_folder_without_a_float_model_is_its_own_reference(tmp_path):
    text = "g (float[1, 8] x) => (float[1, 4] y) { y = MatMul(x, w) }"
    onnx.save(parse(text, w=floats(8, 4)), tmp_path / "model.onnx")
    np.savez(tmp_path / "feeds_b1.npz", x=floats(1, 8))
    row = race.race(tmp_path, "b1", ["onnxruntime", "octavo"], threads=1, turns=1)
    assert (row["accurate"], row["problem"]) == (["onnxruntime", "octavo"], "")
