import json
import math

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from support.command import octavo as command
from support.float_models import (
    convolutional,
    encoder,
    error,
    images,
    in_octavo,
    linear,
    normal,
    sentences,
)

import octavo
from octavo.quantizer.report import attribution
from octavo.quantizer.report.measures import Errors


def damaged(name):
    model = encoder()
    (tensor,) = (t for t in model.graph.initializer if t.name == name)
    array = onnx.numpy_helper.to_array(tensor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(array + normal(7, *array.shape, scale=0.02), name))
    return model


@pytest.mark.parametrize(("weights", "layer"), [("table", "lookup"), ("w1", "up"), ("w2", "down")])
def test_all_of_the_error_is_traced_to_the_layer_that_was_changed(weights, layer):
    report = octavo.compare_models(encoder(), damaged(weights), sentences(1), threads=1)
    (worst,) = report.worst_layers()
    assert (worst.name, worst.effect) == (layer, pytest.approx(report.error, 1e-3))


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_another_quantizers_layers_are_found(form, tmp_path, target):
    class Reader(quantization.CalibrationDataReader):
        rest = iter(images(1))

        def get_next(self):
            return next(self.rest, None)

    model = convolutional()
    del model.opset_import[1:]
    del model.graph.node[-1].attribute[1:]  # That quantizer mishandles alpha and beta.
    onnx.save(model, tmp_path / "float.onnx")
    quantization.quant_pre_process(tmp_path / "float.onnx", target, skip_symbolic_shape=True)
    options = {"activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(
        target, target, Reader(), quantization.QuantFormat[form], **options
    )
    report = octavo.compare_models(model, target, images(1), threads=1)
    assert [x.name for x in report.layers if 0 < x.own_error < 0.05] == [
        "stem",
        "depthwise",
        "head",
    ]
    assert 0.3 < math.hypot(*(x.effect for x in report.layers)) / report.error < 3


def test_a_large_batch_is_measured_in_parts_and_traced_on_its_first_rows(tmp_path, monkeypatch):
    ids = np.random.default_rng(0).integers(0, 100, (70, 5))
    np.savez(tmp_path / "ids.npz", ids=ids)
    monkeypatch.setattr(attribution, "_TRACED_ELEMENTS", 2 * 5 * (32 + 64 + 32))
    pair = encoder(), damaged("w2")
    report = octavo.compare_models(*pair, tmp_path / "ids.npz", threads=1)
    assert (report.measured, report.shapes) == (3, {"ids": [32, 5]})
    for rows, figure in ((ids, report.error), (ids[:2], report.worst_layers()[0].effect)):
        expected, actual = (in_octavo(model, {"ids": rows}) for model in pair)
        assert figure == pytest.approx(error(actual, expected), 1e-3)


def test_unrelated_models_are_refused():
    with pytest.raises(octavo.OctavoError, match="same inputs"):
        octavo.compare_models(encoder(), convolutional())


def test_errors_of_unusual_outputs():
    def worst(actual, expected):
        return Errors().add({"y": np.array(actual)}, {"y": np.array(expected)}).worst()

    assert worst([3.0, -np.inf, np.nan], [4.0, -np.inf, np.nan]) == 0.25
    assert worst([0.0], [0.0]) == worst(["a"], ["b"]) == 0
    assert worst([np.nan], [1.0]) == worst([1.0], [np.inf]) == worst([1.0], [1.0, 1.0]) == math.inf
    assert worst([3], [4]) == 0.25


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = linear(normal(0, 32, 16))
    model.graph.node[0].name = "<script>[red]\x1b"
    onnx.save(model, "float.onnx")
    np.savez("in.npz", x=normal(1, 9, 32))
    code, out, err = command("quantize", "float.onnx", "q.octavo", "-m", "int4", "-i", "in.npz")
    assert (code, err) == (0, "")
    assert "1 in int4" in out and "<script>[red]\\x1b" in out
    report = command(
        "compare", "float.onnx", "q.octavo", "-i", "in.npz", "--html", "r.html", "--json"
    )
    assert report.json()["layers"][0]["effect"] == pytest.approx(report.json()["error"], 1e-3)
    page = (tmp_path / "r.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "http" not in page
    assert json.loads(command("quantize", "float.onnx", "q.onnx", "--json").out)["error"] is None
    assert "not measured" in command("compare", "float.onnx", "q.onnx", "--html", "r.html").out
    for code, *arguments in (
        (2, "-m", "static"),
        (2, "-m", "int3"),
        (2, "--html", "float.onnx"),
        (2, "-i", "in.npz", "--max-error", 0),
        (1, "-i", "in.npz", "--max-error", 1e-9),
    ):
        assert command("quantize", "float.onnx", "q.onnx", *arguments).code == code
