import tracemalloc

import numpy as np
import pytest
from support.float_models import (
    convolutional,
    encoder,
    error,
    images,
    in_octavo,
    in_peer,
    linear,
    normal,
    quantize,
    sentences,
)
from support.onnx_text import parse

from octavo import OctavoError
from octavo.engine.diagnostics.reports import describe
from octavo.engine.program import Program
from octavo.formats.onnx_reader import read_onnx
from octavo.quantizer.calibration.histograms import Grid, Histogram
from octavo.quantizer.modes.channels import cancel_across_taps, pair_scales, quantize_channels
from octavo.session.feeds import input_types


def steps_of(path):
    model = read_onnx(path)
    return describe(Program(model.graph, input_types(model.inputs), 1))


def largest_weight(path):
    weights = [v.constant for n in read_onnx(path).graph.nodes() for v in n.inputs[:1] if v.load]
    return max(int(np.abs(w).max()) for w in weights if w.itemsize == 1)


def test_a_convolutional_network_runs_in_integers(target):
    quantize(convolutional(), target, "static", images(3))
    assert not [step for step in steps_of(target) if step.arithmetic.startswith("float32 x")]


def test_pixel_shuffles_move_bytes(target):
    text = """g (float[1, 3, 8, 8] x) => (float[1, 3, 16, 16] y) {
        s = SpaceToDepth<blocksize = 2>(x)  c = Conv(s, w)  y = DepthToSpace<blocksize = 4>(c) }"""
    model = parse(text, w=normal(0, 48, 12, 1, 1))
    samples = [{"x": normal(i, 1, 3, 8, 8)} for i in range(5)]
    quantize(model, target, "static", samples[1:])
    shuffles = [n for n in read_onnx(target).graph.nodes() if "Depth" in n.op]
    assert len(shuffles) == 2
    for node in shuffles:
        before = node.inputs[0].producer
        (after,) = (
            n for n in read_onnx(target).graph.nodes() if n.inputs[0].name == node.outputs[0].name
        )
        assert (before.op, after.op) == ("DequantizeLinear", "QuantizeLinear")
        assert [p.constant for p in before.inputs[1:]] == [p.constant for p in after.inputs[1:]]
    assert error(in_octavo(target, samples[0]), in_peer(model, samples[0])) < 0.04


def test_outliers_in_one_channel_cost_little(target):
    unseen, errors = sentences(1, seed=1)[0], []
    for model in (encoder(), encoder(outlier=60)):
        quantize(model, target, "static", sentences(12))
        errors.append(error(in_octavo(target, unseen), in_peer(model, unseen)))
    assert errors[1] < 1.5 * errors[0]


def test_biases_make_up_for_the_rounding_of_weights(target):
    # Large means turn each weight's rounding error into a shift of its column.
    weights = normal(0, 64, 16)
    x, unseen = (normal(seed, 2000, 64) + 10 for seed in (1, 2))
    quantize(linear(weights), target, "static", {"x": x})
    shifts = (in_octavo(target, {"x": unseen}) - unseen @ weights).mean(axis=0)
    steps = np.abs(weights).max(axis=0) / 127
    uncorrected = (unseen @ (np.rint(weights / steps) * steps - weights)).mean(axis=0)
    assert np.abs(shifts).mean() < 0.1 * np.abs(uncorrected).mean()


def test_the_errors_of_a_filter_s_taps_cancel():
    filters = np.abs(normal(0, 200, 6, 3, 3))
    nearest = quantize_channels(filters, 127, pair_scales(filters))
    result = cancel_across_taps(filters, nearest)
    errors = (result.restored() - filters) / result.scales[:, None, None, None]
    assert np.abs(errors).max() < 1 and np.abs(errors.sum(axis=(2, 3))).max() < 0.501
    assert np.moveaxis(result.codes, 1, -1).reshape(-1, 2).sum(axis=1).max() == 128


@pytest.mark.parametrize(("spike", "is_fine"), [(1, True), (20, False)])
def test_weights_keep_their_last_bit_only_if_it_matters(spike, is_fine, target):
    """One large row coarsens the fixed range of the inputs, whose error then hides the weights'."""
    x = np.tanh(normal(1, 4000, 64))
    x[0] = spike
    model = linear(normal(0, 64, 16))
    report = quantize(model, target, "static", {"x": x})
    assert (largest_weight(target) > 64) == is_fine
    if not is_fine:
        quantize(model, target, "static", {"x": x}, max_error=0.999 * report.error)
        assert largest_weight(target) > 64


def test_a_bias_that_dwarfs_its_weights_fits_in_int32(target):
    text = "g (float[1, 4, 5, 5] x) => (float[1, 2, 5, 5] y) { y = Conv(x, w, b) }"
    model = parse(text, w=normal(0, 2, 4, 1, 1, scale=1e-9), b=np.float32([3, -200]))
    feeds = {"x": normal(1, 1, 4, 5, 5)}
    quantize(model, target, "static", feeds)
    np.testing.assert_allclose(in_octavo(target, feeds), in_peer(model, feeds), 1e-4)


def test_memory_does_not_grow_with_the_samples(target):
    def peak(count):
        samples = ({"x": normal(i, 1024, 64)} for i in range(count))
        tracemalloc.start()
        quantize(linear(normal(0, 64, 16)), target, "static", samples)
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    peak(20)
    assert peak(100) < peak(20) + 8 * 1024 * 64 * 4


def test_samples_that_give_nan_are_refused(target):
    with pytest.raises(OctavoError, match='NaN or infinity in "x"'):
        quantize(linear(normal(0, 4, 4)), target, "static", {"x": np.full((1, 4), np.nan, "f")})


def test_empty_samples_are_refused(target):
    with pytest.raises(OctavoError, match='"x" is empty'):
        quantize(linear(normal(0, 4, 4)), target, "static", {"x": normal(0, 0, 4)})


def test_a_histogram_predicts_the_error_of_a_grid():
    rng = np.random.default_rng(0)
    parts = [
        np.zeros((10, 3)),
        rng.laplace(0, 0.01, (5000, 3)),
        rng.laplace(0, [1, 2, 4], (20000, 3)),
    ]
    histogram, other = Histogram(3), Histogram(3)
    for part, chosen in zip(parts, (histogram, other, histogram), strict=True):
        chosen.add(part.astype(np.float32))
    x, distribution = np.concatenate(parts), histogram.merged(other).pooled()

    def measured(grid):
        steps = np.clip(np.rint(x / grid.scale), -grid.zero_point, 255 - grid.zero_point)
        return np.square(steps * grid.scale - x).sum() / len(x)

    whole, clipped = distribution.best_grid(clip=False), distribution.best_grid(clip=True)
    for grid in (whole, clipped, Grid.covering(-5, 8)):
        assert distribution.error(grid) == pytest.approx(measured(grid), 0.1)
    assert measured(clipped) < measured(whole)


def test_reduce_range_gives_up_a_bit(target):
    model, (unseen, *samples) = convolutional(), images(4)
    quantize(model, target, "static", samples, reduce_range=True)
    assert largest_weight(target) == 63
    for run in (in_octavo, in_peer):
        assert error(run(target, unseen), in_peer(model, unseen)) < 0.05
