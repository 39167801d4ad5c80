import numpy as np
import onnx
import pytest
from support.float_models import (
    encoder,
    error,
    in_octavo,
    in_peer,
    linear,
    normal,
    quantize,
    sentences,
)
from support.onnx_text import parse

from octavo.engine.diagnostics.checking import check_steps
from octavo.engine.diagnostics.reports import describe
from octavo.engine.program import Program
from octavo.formats.onnx_reader import read_onnx
from octavo.session.feeds import input_types


def test_a_row_does_not_depend_on_its_neighbours(target):
    weights, x = normal(0, 48, 20), normal(1, 6, 48)
    x[1] *= 1e6
    x[2] *= 1e-9
    x[3], x[4], x[5] = 0, np.abs(x[4]) + 5, -np.abs(x[5])
    quantize(linear(weights), target)
    together = in_octavo(target, {"x": x})
    for row, result in zip(x, together, strict=True):
        np.testing.assert_array_equal(in_octavo(target, {"x": row[None]})[0], result)
        assert error(result, row @ weights) < 0.02 if row.any() else not result.any()
    np.testing.assert_allclose(in_peer(target, {"x": x}), together, 1e-6)


def test_nan_stays_in_its_row(target):
    x = normal(1, 2, 48)
    x[0, 7] = np.nan
    quantize(linear(normal(0, 48, 20)), target)
    assert np.isnan(in_octavo(target, {"x": x})).sum(axis=1).tolist() == [20, 0]


@pytest.mark.parametrize("opset", [17, 18])
def test_it_is_standard_and_runs_as_one_step_for_each_quantization_and_product(opset, target):
    quantize(encoder(opset), target)
    assert {node.domain for node in onnx.load(target).graph.node} == {""}
    model = read_onnx(target)
    program = Program(model.graph, input_types(model.inputs), 1)
    assert [step.kind for step in describe(program)][-4:] == ["rows", "matmul", "rows", "matmul"]
    assert not any(step.faults for step in check_steps(program, [sentences(1)[0]["ids"]]))


def test_the_gain_of_a_normalization_reveals_an_outlier(target):
    (feeds,) = sentences(1)
    errors = []
    for model in (encoder(), encoder(outlier=15)):
        quantize(model, target)
        errors.append(error(in_octavo(target, feeds), in_peer(model, feeds)))
    assert errors[1] < 1.3 * errors[0]


@pytest.mark.parametrize("spelling", ["LayerNormalization", "spelled out"])
def test_an_outlier_is_followed_through_the_residual(spelling, target):
    text = """g (float[n, 64] x) => (float[n, 16] y) { a = LayerNormalization(x, first, zero)
        s = Add(x, a)  b = LayerNormalization(s, one, zero)  y = MatMul(b, w) }"""
    one, feeds, errors = np.ones(64, np.float32), {"x": normal(1, 100, 64)}, []
    weights = normal(0, 64, 16)
    weights[3] /= 16
    for outlier in (1, 30):
        first = np.where(np.arange(64) == 3, outlier, one)
        opset = 17 if spelling == "LayerNormalization" else 14
        model = parse(text, opset, first=first, one=one, zero=0 * one, w=weights)
        quantize(model, target)
        errors.append(error(in_octavo(target, feeds), in_peer(model, feeds)))
    assert errors[1] < 1.3 * errors[0]


def test_the_last_bit_is_given_up_for_speed_unless_the_budget_needs_it(target):
    rng = np.random.default_rng(0)
    weights, x = (rng.uniform(-1, 1, shape).astype(np.float32) for shape in ((64, 20), (50, 64)))
    quantize(linear(weights), target)
    coarse = error(in_octavo(target, {"x": x}), x @ weights)
    report = quantize(linear(weights), target, "dynamic", {"x": x}, max_error=0.8 * coarse)
    assert {layer.precision for layer in report.layers} == {"int8 dynamic"}
    assert coarse < 0.012 and error(in_octavo(target, {"x": x}), x @ weights) <= 0.8 * coarse


def test_reduce_range_keeps_weights_in_seven_bits(target):
    weights, x = normal(0, 48, 20), normal(1, 6, 48)
    quantize(linear(weights), target, reduce_range=True)
    (codes,) = (t for t in onnx.load(target).graph.initializer if len(t.dims) == 2)
    assert np.abs(onnx.numpy_helper.to_array(codes)).max() == 63
    assert all(error(run(target, {"x": x}), x @ weights) < 0.03 for run in (in_octavo, in_peer))
