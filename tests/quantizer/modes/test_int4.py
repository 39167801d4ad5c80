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

import octavo
from octavo.quantizer.modes import int4
from octavo.quantizer.modes.blocks import BLOCK, quantize_blocks


def restored(weights, moments=None):
    blocks, block_of = quantize_blocks(weights, moments), np.arange(weights.shape[1]) // BLOCK
    steps = np.float32(blocks.codes) - np.float32(blocks.zero_points)[:, block_of]
    return steps * np.float32(blocks.scales)[:, block_of]


def test_searching_beats_the_range_of_each_block():
    weights = normal(0, 64, 96)
    blocks = weights.reshape(-1, BLOCK)
    steps = np.ptp(blocks, axis=1, keepdims=True) / 15
    assert error(restored(weights), weights) < 0.97 * error(np.rint(blocks / steps) * steps, blocks)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_any_size_of_weights_and_any_depth(scale):
    weights = normal(0, 5, 70, scale=scale)
    weights[0], weights[1] = 0, np.abs(weights[1])
    for moments in (None, np.zeros((70, 70), np.float32), np.ones((70, 70), np.float32)):
        result = restored(weights, moments)
        assert not result[0].any()
        assert error(result, weights) < 0.12


def test_samples_lower_the_error_on_unseen_inputs(target):
    weights, mixing = normal(0, 96, 32), normal(1, 12, 96)
    x, unseen = (normal(i, 500, 12) @ mixing + normal(i + 2, 500, 96, scale=0.2) for i in (2, 3))
    errors = []
    for samples in (None, {"x": x}):
        quantize(linear(weights), target, "int4", samples)
        errors.append(error(in_octavo(target, {"x": unseen}), unseen @ weights))
    assert errors[1] < 0.5 * errors[0]


@pytest.mark.parametrize(("contrib", "domains"), [(False, {""}), (True, {"", "com.microsoft"})])
def test_both_spellings_multiply_in_integers(contrib, domains, target):
    (feeds,) = sentences(1)
    quantize(encoder(), target, "int4", contrib_operators=not contrib)
    other = in_octavo(target, feeds)
    quantize(encoder(), target, "int4", contrib_operators=contrib)
    assert {node.domain for node in onnx.load(target).graph.node} == domains
    session = octavo.InferenceSession(target, threads=1)
    assert [x.arithmetic for x in session.steps() if x.kind == "matmul"] == ["int8 x int4"] * 2
    assert all(step.is_native for step in session.steps())
    assert error(in_octavo(target, feeds), other) < 1e-6
    assert error(in_peer(target, feeds), other) < 0.01


def test_layers_can_be_calibrated_a_few_at_a_time(target, monkeypatch):
    quantize(encoder(), target, "int4", iter(sentences(5)))
    together = onnx.load(target)
    monkeypatch.setattr(int4, "_MOMENT_BYTES", 1)
    quantize(encoder(), target, "int4", iter(sentences(5)))
    assert onnx.load(target) == together
