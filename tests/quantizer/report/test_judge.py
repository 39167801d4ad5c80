"""Each output is measured by its kind, and the report says what follows."""

import math

import numpy as np
import pytest
from support.float_models import encoder, linear, normal, quantize, sentences
from support.onnx_text import parse

import octavo
from octavo import OctavoError

W = normal(0, 32, 8, scale=0.4)
ROWS = [{"x": normal(i, 16, 32)} for i in range(20)]


def with_heads(body, *outputs):
    ports = ", ".join(f"float[?, ?] {name}" for name in outputs)
    return parse(f"g (float[n, 32] x) => ({ports}) {{ {body} }}", w=W, v=W[::-1].copy())


def test_each_kind_has_its_own_measures_and_caches_are_ignored(target):
    body = """logits = MatMul(x, w)  p = Softmax(logits)  unit = LpNormalization(logits)
        sizes = Abs(logits)  present = MatMul(x, v)"""
    model = with_heads(body, "logits", "p", "unit", "sizes", "present")
    report = quantize(model, target, samples=ROWS)
    assert {x.name: (x.kind, set(x.limits)) for x in report.outputs} == {
        "logits": ("logits", {"kl", "rms"}),
        "p": ("probabilities", {"kl"}),
        "unit": ("embedding", {"cosine"}),
        "sizes": ("values", {"rms"}),
    }
    assert report.within_budget and report.held_out
    assert str(report).startswith("Verdict  Within the budget.\nNext     Use it")
    page = report.to_html()
    assert page.index("Within the budget") < page.index("Size")


def test_the_measures_are_the_usual_ones():
    other = W + normal(1, 32, 8, scale=0.05)
    models = [linear(weights) for weights in (W, other)]
    x = np.concatenate([feeds["x"] for feeds in ROWS]).astype(np.float64)
    a, b = x @ W, x @ other
    p, q = (np.exp(y) / np.exp(y).sum(axis=1, keepdims=True) for y in (a, b))
    cosines = (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    expected = {
        "kl": (p * np.log(p / q)).sum(axis=1).mean(),
        "top1": (a.argmax(axis=1) != b.argmax(axis=1)).mean(),
        "cosine": 1 - cosines.mean(),
    }
    for metric, wanted in expected.items():
        report = octavo.compare_models(*models, ROWS, metric=metric, trace_layers=False, threads=1)
        assert report.outputs[0].errors[metric] == pytest.approx(wanted, rel=1e-3)
        assert report.verdict.startswith("Over the budget")


def test_only_the_named_outputs_are_held_to_the_budget(target):
    model = with_heads("y = MatMul(x, w)  big = Mul(y, y)  z = Sin(big)", "y", "z")
    with pytest.raises(OctavoError, match="nothing was written"):
        quantize(model, target, samples=ROWS, max_error=0.025)
    assert not target.exists()
    report = quantize(model, target, samples=ROWS, max_error=0.025, outputs="y")
    assert [output.name for output in report.outputs] == ["y"]


def test_a_metric_of_one_s_own(target):
    def largest(expected, actual):
        return float(np.abs(expected["y"] - actual["y"]).max())

    report = quantize(linear(W), target, samples=ROWS, metric=largest, max_error=0.5)
    assert report.outputs[-1].name == "largest"
    assert 0 < report.outputs[-1].errors["mean"] < 0.5
    with pytest.raises(OctavoError, match="cannot be met"):
        quantize(linear(W), target, samples=ROWS, metric=largest, max_error=1e-4)


def test_excluded_layers_stay_in_float(target):
    report = quantize(encoder(), target, samples=sentences(4), exclude=["d*", "Gather"])
    floats = {layer.name for layer in report.layers if layer.precision == "float"}
    assert floats == {"down", "lookup"}
    with pytest.raises(OctavoError, match="matches no layer"):
        quantize(encoder(), target, exclude="sideways")


def test_without_samples_or_a_budget_the_verdict_says_so(target):
    report = quantize(encoder(), target)
    assert report.verdict.startswith("Not checked") and "Give samples" in report.next_step
    report = quantize(encoder(), target, samples=sentences(4), max_error=math.inf)
    assert report.verdict.startswith("Not judged")


def test_a_model_with_random_operators_equals_itself():
    model = with_heads("p = MatMul(x, w)  r = RandomNormalLike(p)  y = Add(p, r)", "y")
    assert octavo.compare_models(model, model, ROWS[:3], threads=1).error == 0


def test_outputs_whose_length_varies_have_a_finite_error():
    text = """g (float[n, 32] x) => (float[?, 8] y) { p = MatMul(x, w)
        top = ReduceMax<keepdims = 0>(p, last)  keep = Greater(top, least)
        y = Compress<axis = 0>(p, keep) }"""
    models = (parse(text, w=W, last=np.array([1]), least=np.float32(x)) for x in (1, 1.3))
    assert 0 < octavo.compare_models(*models, ROWS, threads=1, trace_layers=False).error < 0.3
