"""Layers against PyTorch's in float64, in both layouts, on floats and on quantized tensors."""

import numpy as np
import pytest
from support.tensors import name_of, random_quantized, values

import octavo as oc

torch = pytest.importorskip("torch")

VECTORS = np.random.default_rng(1).uniform(0.5, 2, (4, 20)).astype(np.float32)
ROWS = np.random.default_rng(2).normal(size=(2, 9, 19)).astype(np.float32)
FILTERS = oc.quantize_per_channel(
    np.random.default_rng(3).normal(0, 0.2, (20, 3, 3, 2)), [0.01, 0.02, 0.03], None, 1, oc.qint8
)
CASES = [
    ("interpolate", (), {"scale_factor": 2}),
    ("interpolate", (), {"scale_factor": (3, 1)}),
    ("interpolate", ((13, 7),), {}),
    ("interpolate", (), {"scale_factor": (0.7, 1.3), "mode": "nearest-exact"}),
    ("interpolate", (), {"scale_factor": 1.7, "mode": "bilinear"}),
    ("interpolate", ((1, 40),), {"mode": "bilinear", "align_corners": True}),
    ("interpolate", ((12, 7),), {"mode": "bicubic"}),
    ("adaptive_avg_pool2d", (1,), {}),
    ("adaptive_avg_pool2d", ((4, 23),), {}),
    ("adaptive_max_pool2d", ((4, None),), {}),
    ("adaptive_max_pool2d", (1,), {}),
    ("avg_pool2d", (3, 2, 1), {}),
    ("avg_pool2d", ((2, 3), (3, 2)), {}),
    ("max_pool2d", (3,), {"stride": 2, "padding": 1}),
    ("leaky_relu", (0.2,), {}),
    ("hardswish", (), {}),
    ("channel_shuffle", (4,), {}),
    ("batch_norm", tuple(VECTORS), {"eps": 0.1}),
    ("layer_norm", ((9, 19), *ROWS), {}),
    ("conv_transpose2d", (FILTERS, VECTORS[0, :6], 2, 1, (1, 0), 2, (1, 2)), {}),
]


def in_torch(name, real, arguments, options):
    given = (
        torch.tensor(np.asarray(x)).double() if hasattr(x, "shape") else x
        for x in (real, *arguments)
    )
    return getattr(torch.nn.functional, name)(*given, **options).numpy()


def channels_last(x):
    return x.transpose(0, 2, 3, 1).contiguous().transpose(0, 3, 1, 2)


def assert_within_a_step(actual, expected, scale, zero_point):
    exact = np.clip(expected / scale + zero_point, actual.dtype.min, actual.dtype.max)
    assert (actual.q_scale(), actual.q_zero_point()) == (scale, zero_point)
    assert np.abs(values(actual.int_repr()) - exact).max() <= 0.501


@pytest.mark.parametrize(("name", "arguments", "options"), CASES)
def test_layers_agree_with_pytorch(name, arguments, options):
    rng, function = np.random.default_rng(0), getattr(oc, name)
    for layout in (oc.copy, channels_last, channels_last):  # The last repeats a call.
        x, real = random_quantized(rng, oc.quint8, "tensor", (2, 20, 9, 19))
        expected = in_torch(name, real, arguments, options)
        result = function(layout(x), *arguments, **options, scale=0.03, zero_point=100)
        assert_within_a_step(result, expected, 0.03, 100)
    for given in (x, channels_last(x.dequantize())):
        np.testing.assert_allclose(
            function(given, *arguments, **options).numpy(), expected, 0, 3e-5
        )


@pytest.mark.parametrize(
    ("shape", "options"),
    [((2, 3, 7), {"size": 12, "mode": "linear"}), ((1, 2, 3, 4, 5), {"scale_factor": 1.5})],
)
def test_interpolation_in_other_ranks(shape, options):
    x, real = random_quantized(np.random.default_rng(0), oc.qint8, "tensor", shape)
    expected = in_torch("interpolate", real, (), options)
    np.testing.assert_allclose(oc.interpolate(x, **options).numpy(), expected, 0, 1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("sides", [(1, 2), (3, 43), (64, 64), (65, 130)])
def test_channels_last_means_of_extreme_bytes(dtype, sides):
    """The smallest window for a global pool has sides of 64."""
    limits = np.iinfo(dtype)
    integers = np.random.default_rng(0).integers(limits.min, 128, (2, 67, *sides), dtype)
    integers[0, :30], integers[0, 30:] = limits.min, limits.max
    x = channels_last(oc.from_int_repr(integers, 0.5, 7))
    expected = (integers.mean((2, 3), keepdims=True) - 7) * 0.5
    for result in (oc.adaptive_avg_pool2d(x, 1), oc.avg_pool2d(x, sides)):
        np.testing.assert_allclose(result.numpy(), expected, 1e-6)


def test_movements_keep_the_scales_of_many_channels():
    scales = np.arange(1, 301)
    x = oc.from_int_repr(np.ones((1, 300, 2, 2), np.int8), scales, axis=1)
    assert oc.interpolate(x, 3).q_per_channel_scales().tolist() == scales.tolist()
    shuffled = oc.channel_shuffle(x, 3).q_per_channel_scales()
    assert shuffled.tolist() == scales.reshape(3, 100).T.ravel().tolist()


def test_a_repeated_call_sees_its_own_arguments():
    x, mean, variance = oc.ones((1, 2, 3), oc.float32), np.zeros(2, "f4"), oc.ones(2, oc.float32)
    assert oc.batch_norm(x, variance, variance, eps=0).max() == 0
    assert oc.batch_norm(x, variance * 0, variance, eps=0).max() == 1
    for value in (0, 2, 3):
        mean[:] = value
        assert oc.batch_norm(x, mean, variance / 4, eps=0).max() == (1 - value) * 2
    q, scale = oc.quantize_per_tensor(x, 1.0, 0, oc.qint8), oc.tensor(0.5)
    for value in (0.5, 0.25):
        scale[...] = value
        assert q.leaky_relu(scale=scale).q_scale() == value
    assert (
        q.leaky_relu(dtype=oc.float64).dtype is q.leaky_relu(dtype=oc.float64).dtype is oc.float64
    )


def test_pooling_and_interpolating_do_not_spread_infinity():
    x = oc.zeros((1, 1, 5, 5), oc.float32)
    x[0, 0, 4, 4] = np.inf
    assert oc.adaptive_avg_pool2d(x, 3).isfinite().sum() == 8
    assert oc.interpolate(x, 5, mode="bilinear").isfinite().sum() == 24


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("dtype", [oc.quint8, oc.qint4, oc.float32, oc.float64], ids=name_of)
def test_embedding_bags_agree_with_pytorch(dtype, mode):
    rng = np.random.default_rng(0)
    table, real = random_quantized(
        rng, dtype if dtype.is_quantized else oc.qint8, "first axis", (30, 150)
    )
    table = table if dtype.is_quantized else table.astype(dtype)
    indices, weights = rng.integers(30, size=40), rng.normal(size=40) if mode == "sum" else None
    for offsets, last in (([0, 3, 3, 25, 40], False), ([0, 0, 7, 40], True)):
        options = {"mode": mode, "include_last_offset": last}
        given = torch.tensor(indices), torch.tensor(real).double(), torch.tensor(offsets)
        factors = None if weights is None else torch.tensor(weights)
        expected = torch.nn.functional.embedding_bag(*given, per_sample_weights=factors, **options)
        actual = oc.embedding_bag(indices, table, offsets, per_sample_weights=weights, **options)
        np.testing.assert_allclose(actual.numpy(), expected, 0, 3e-5)
    for bad in (
        ([0, 30], [0]),
        ([-1, 2], [0]),
        ([1, 2], [1, 0]),
        ([1, 2], [0, 3]),
        ([1, 2], [-1, 0]),
    ):
        with pytest.raises(IndexError):
            oc.embedding_bag(bad[0], table, bad[1], mode=mode)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: oc.interpolate(x),
        lambda x: oc.interpolate(x, 2, 2),
        lambda x: oc.interpolate(x, (1, 2, 3)),
        lambda x: oc.interpolate(x, scale_factor=0.1),
        lambda x: oc.interpolate(x, scale_factor=np.inf),
        lambda x: oc.interpolate(x, 2, mode="linear"),
        lambda x: oc.interpolate(x, 2, align_corners=True),
        lambda x: oc.adaptive_avg_pool2d(x, 0),
        lambda x: oc.adaptive_max_pool2d(x[0], 1),
        lambda x: oc.channel_shuffle(x, 3),
        lambda x: oc.batch_norm(x, [0], [1]),
        lambda x: oc.layer_norm(x, 5),
        lambda x: oc.conv_transpose2d(x, x),
        lambda x: oc.embedding_bag([0], x[0, 0]),
        lambda x: oc.embedding_bag([[0]], x[0, 0], mode="median"),
        lambda x: oc.embedding_bag([[0]], x[0, 0], per_sample_weights=[[1.0]]),
    ],
)
def test_mistakes_are_refused(use):
    with pytest.raises(ValueError) as caught:
        use(oc.quantize_per_tensor(np.ones((1, 4, 3, 3)), 1.0, 0, oc.qint8))
    assert isinstance(caught.value, oc.OctavoError)


@pytest.mark.parametrize(
    ("kernel", "padding", "extra"), [((4, 3), 1, (0, 1)), ((2, 6), (0, 2), 0), ((1, 5), (0, 2), 1)]
)
def test_a_wide_transposed_convolution_that_doubles_its_images(kernel, padding, extra):
    rng = np.random.default_rng(0)
    x, real = random_quantized(rng, oc.quint8, "tensor", (2, 5, 3, 7))
    scales, bias = rng.uniform(0.001, 0.002, (2, 33)).astype(np.float32)
    weight = oc.from_int_repr(rng.integers(-99, 99, (5, 33, *kernel), np.int8), scales, axis=1)
    arguments = weight, bias, 2, padding, extra
    expected = in_torch("conv_transpose2d", real, arguments, {})
    result = oc.conv_transpose2d(x, *arguments, scale=0.03, zero_point=100)
    assert result.shape == (2, 33, 6, 14)
    assert_within_a_step(result, expected, 0.03, 100)


@pytest.mark.parametrize("scheme", ["tensor", "first axis"])
def test_repeated_maxima_keep_their_parameters(scheme):
    x, real = random_quantized(np.random.default_rng(0), oc.qint8, scheme, (2, 3, 4, 6))
    for name in ("max_pool2d", "adaptive_max_pool2d") * 2:
        result = getattr(oc, name)(x, 2)
        assert (result.dtype, result.qscheme()) == (oc.qint8, x.qscheme())
        assert np.array_equal(result.numpy(), in_torch(name, real, (2,), {}))
