import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from support.tensors import QUANTIZED, SCHEMES, name_of, random_quantized, values

import octavo as oc

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


def contract(x, scale, zero_point, dtype):
    with np.errstate(all="ignore"):
        steps = np.rint(x.astype(np.float32) / np.float32(scale)).astype(np.float64) + zero_point
    return np.where(np.isnan(steps), dtype.min, np.clip(steps, dtype.min, dtype.max))


def awkward(rng, shape, scale):
    """Ties, values beside them, and what is not finite."""
    ties = ((rng.integers(-300, 300, shape) + 0.5) * scale).astype(np.float32)
    x = np.where(rng.random(shape) < 0.5, ties, np.nextafter(ties, np.float32(0)))
    special = rng.choice(np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, -0.0]), shape)
    return np.where(rng.random(shape) < 0.1, special, x / rng.choice(np.float32([1, 1, 32]), shape))


@pytest.mark.parametrize("dtype", QUANTIZED, ids=name_of)
def test_per_tensor_follows_the_contract(dtype):
    rng = np.random.default_rng(0)
    for shape in ((), (0, 3), (1,), (17,), (3, 5, 70), (70_001,)):
        for zero_point in (dtype.min, dtype.max, 3):
            x = awkward(rng, shape, 0.1)
            q = oc.quantize_per_tensor(x.T, 0.1, zero_point, dtype)
            integers = contract(x.T, 0.1, zero_point, dtype)
            np.testing.assert_array_equal(values(q.int_repr()), integers)
            real = (integers - zero_point).astype(np.float32) * np.float32(0.1)
            np.testing.assert_array_equal(q.dequantize().numpy(), real, strict=True)


@pytest.mark.parametrize("dtype", QUANTIZED, ids=name_of)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_channels_and_blocks_follow_the_contract(dtype, axis):
    rng = np.random.default_rng(0)
    x = awkward(rng, (8, 19, 40), 0.25)
    length = x.shape[axis]
    scales, points = rng.choice([0.25, 0.1], length), rng.integers(dtype.min, dtype.max, length)
    q = oc.quantize_per_channel(x, scales, points, axis, dtype)
    expected = contract(np.moveaxis(x, axis, -1), scales, points, dtype)
    np.testing.assert_array_equal(np.moveaxis(values(q.int_repr()), axis, -1), expected)
    assert q.q_per_channel_scales().tolist() == scales.tolist()
    assert q.q_per_channel_zero_points().tolist() == points.tolist()
    assert q.q_per_channel_axis() == axis % 3

    blocks = x.take(range(0, length, 8), axis).shape
    scales, points = rng.choice([0.25, 0.1], blocks), rng.integers(dtype.min, dtype.max, blocks)
    q = oc.quantize_per_block(x, 8, dtype, axis, scales=scales, zero_points=points)
    spread = (p.take(np.arange(length) // 8, axis) for p in (scales, points))
    np.testing.assert_array_equal(values(q.int_repr()), contract(x, *spread, dtype))
    assert (q.q_per_block_axis(), q.q_per_block_size()) == (axis % 3, 8)


@pytest.mark.parametrize(
    "source", [oc.float64, oc.float16, oc.bfloat16, oc.float8_e5m2], ids=name_of
)
def test_any_float_is_divided_in_float32(source):
    x = oc.tensor(np.random.default_rng(0).normal(size=99), source)
    expected = contract(values(x), 0.02, 5, oc.qint8)
    assert x.quantize_linear(0.02, 5, oc.qint8).int_repr().tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", QUANTIZED[:6], ids=name_of)
def test_chosen_scales_cover_the_values_finely(dtype):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(5, 70)) * np.float32([[0], [1e-3], [1], [1e4], [1e-42]])).astype(
        np.float32
    )
    q = oc.quantize_per_block(x, 32, dtype)
    scales = np.repeat(q.q_per_block_scales().numpy(), 32, 1)[:, :70]
    assert (np.abs(q.numpy() - x) <= 0.51 * scales).all()
    ends = np.isin(values(q.int_repr()), (dtype.min, dtype.max))
    assert np.logical_or.reduceat(ends[1:4], [0, 32, 64], 1).all()
    assert not (dtype.is_signed and q.q_per_block_zero_points().any())
    for row in (*x, np.abs(x[2]), x[0, :0]):
        q = oc.quantize_per_tensor_dynamic(row, dtype)
        assert (np.abs(q.numpy() - row) <= 0.51 * q.q_scale()).all()


@pytest.mark.parametrize("dtype", [oc.qint4, oc.quint8], ids=name_of)
@pytest.mark.parametrize("block_size", [4, 7, 99])
def test_blocks_get_the_same_parameters_in_any_layout(dtype, block_size):
    x = np.random.default_rng(0).normal(size=(3, 20, 17)).astype(np.float32)
    x[0, 0], x[1, :, 0] = np.nan, 0
    starts = range(0, 20, block_size)
    above, below = (np.fmax(np.fmax.reduceat(side, starts, 1), 0) for side in (x, -x))
    scales = np.maximum(above / 7, below / 8) if dtype.is_signed else (above + below) / 255
    scales[scales == 0] = 1
    for laid in (x, np.asfortranarray(x), np.ascontiguousarray(x.mT).mT, x.astype(np.float64)):
        q = oc.quantize_per_block(laid, block_size, dtype, 1)
        np.testing.assert_array_equal(q.q_per_block_scales(), scales)
        points = 0 if dtype.is_signed else np.rint(below / scales)
        np.testing.assert_array_equal(q.q_per_block_zero_points(), points)
    for shape in ((0, 5), (5, 0)):
        assert oc.quantize_per_block(np.zeros(shape), block_size, dtype).shape == shape


def test_dynamic_quantization_is_the_operator_s():
    for seed in range(20):
        x = np.random.default_rng(seed).normal(seed % 5 - 2, size=50).astype(np.float32)
        q, (y, scale, zero_point) = (
            oc.quantize_per_tensor_dynamic(x, oc.quint8),
            oc.call_operator("DynamicQuantizeLinear", x, outputs=3),
        )
        assert (q.q_scale(), q.q_zero_point()) == (scale.item(), zero_point.item())
        assert q.int_repr().tolist() == y.tolist()
    assert oc.quantize_per_tensor_dynamic(X, oc.quint8, reduce_range=True).int_repr().max() == 127


def test_accessors():
    q = oc.tensor([[0.26]], oc.float32).quantize_linear(0.1, 7)
    assert (q.dtype, q.is_quantized, q.backend) == (oc.quint8, True, "QuantizedCPU")
    assert (q.q_scale(), q.q_zero_point(), q.qscheme()) == (0.1, 7, oc.per_tensor_affine)
    assert q.item() == float(q) == np.float32(0.1) * 3
    assert (q.int_repr().dtype, q.int_repr().item()) == (oc.uint8, 10)
    plain = oc.dequantize(q)
    assert (plain.dtype, plain.is_quantized, plain.backend) == (oc.float32, False, "CPU")
    assert [oc.is_quantized(x) for x in (q, plain, X, [1])] == [True, False, False, False]
    made = [oc.quantize_per_tensor(X[0, :3], 1, 0, dtype) for dtype in QUANTIZED]
    assert [(x.element_size(), x.nbytes) for x in made] == [(1, 2)] * 2 + [(1, 3)] * 2 + [
        (2, 6)
    ] * 2 + [(4, 12)]


def test_parameters_and_integers_are_the_tensor_s_own():
    scales, integers = np.float32([1, 2]), np.int8([3, 4])
    q = oc.from_int_repr(integers, scales, axis=0)
    scales[:], integers[:] = 9, 9
    q.q_per_channel_scales()[:] = 9
    q.int_repr()[:] = 9
    with pytest.raises(ValueError, match="read-only"):
        q.view(oc.int8)[:] = 9
    assert q.tolist() == [3, 8]


def test_the_repr_shows_values_and_parameters():
    q = oc.quantize_per_tensor([0.5, -1.0], 0.5, 3, oc.qint8)
    assert repr(q) == "tensor([ 0.5, -1. ], dtype=qint8, scale=0.5, zero_point=3)"
    q = oc.quantize_per_channel([1.0, 2.0], [0.5, 1], [0, 1], 0, oc.quint4)
    assert (
        repr(q) == "tensor([1., 2.], dtype=quint4, scales=[0.5, 1. ], zero_points=[0, 1], axis=0)"
    )
    expected = "tensor([   0,    1,    2, ..., 1997, 1998, 1999], shape=(2000,), dtype=uint16)"
    assert repr(oc.arange(2000, dtype=oc.uint16)) == expected
    assert "block_size=32" in repr(oc.quantize_per_block(np.ones((64, 64)), 32))


def test_arithmetic_gives_float32_or_what_is_asked_for():
    q = oc.quantize_per_tensor(X, 0.01, 0, oc.qint8)
    for other in (q, 2, 0.5, np.ones(4), [1, 2, 3, 4], oc.ones(4, oc.uint64)):
        assert (q + other).dtype is (other * q).dtype is oc.float32
    total = oc.add(q, q, scale=0.03, zero_point=100, dtype=oc.quint8)
    assert total.int_repr().tolist() == contract(q.numpy() * 2, 0.03, 100, oc.quint8).tolist()
    assert (total.dtype, total.q_scale(), total.q_zero_point()) == (oc.quint8, 0.03, 100)
    square = q[:, :3]
    for a, b in ((square.copy().T, square), (square, square.T)):
        product = oc.multiply(a, b, scale=0.2, dtype=oc.qint4).int_repr()
        assert product.tolist() == contract(a.numpy() * b.numpy(), 0.2, 0, oc.qint4).tolist()
    assert q.sum(0, scale=0.5).dtype is oc.qint8
    before = q
    q += 5
    assert (q.dtype, before.dtype) == (oc.float32, oc.qint8)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_operations_that_keep_order_keep_the_parameters(scheme):
    q, real = random_quantized(np.random.default_rng(0), oc.qint8, scheme, (2, 3, 9, 8))
    assert q.relu().qscheme() == q.clamp(-0.5, 0.5).qscheme() == q.qscheme()
    pooled = q.max_pool2d(3, 2, 1, ceil_mode=True)
    assert pooled.is_quantized == (scheme in ("tensor", "first axis"))
    assert pooled.tolist() == oc.max_pool2d(real, 3, 2, 1, ceil_mode=True).tolist()
    assert q.max().is_quantized == q.sort().is_quantized == (scheme == "tensor")


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", QUANTIZED, ids=name_of)
def test_bounds_take_the_nearest_steps(dtype, scheme):
    q, _ = random_quantized(np.random.default_rng(0), dtype, scheme, (5, 40))
    low, high, zero = (values(oc.full_like(q, end).int_repr()) for end in (-0.3, 0.6, 0))
    integers = values(q.int_repr())
    for actual, expected in (
        (q.clamp(-0.3, 0.6), integers.clip(low, high)),
        (q.T.clamp(max=0.6).T, integers.clip(None, high)),
        (q.relu(), integers.clip(zero)),
    ):
        np.testing.assert_array_equal(values(actual.int_repr()), expected)


def test_pooling_keeps_channels_last():
    q, real = random_quantized(np.random.default_rng(0), oc.quint8, "tensor", (2, 6, 8, 5))
    pooled = q.transpose(0, 3, 1, 2).max_pool2d(2).transpose(0, 2, 3, 1)
    assert pooled.is_contiguous()
    np.testing.assert_array_equal(pooled.numpy(), real.reshape(2, 3, 2, 4, 2, 5).max((2, 4)))


def test_qint32_keeps_integers_that_float32_does_not():
    x = oc.from_int_repr(np.int32([2**31 - 1, 5, 2**31 - 2, 5]), 1.0)
    assert x.unique().int_repr().tolist() == [5, 2**31 - 2, 2**31 - 1]
    x[1] = x[2]
    assert x.relu().clamp(min=0).int_repr().tolist() == [2**31 - 1, 2**31 - 2, 2**31 - 2, 5]


PER_TENSOR = (oc.quantize_per_tensor, X)
PER_CHANNEL = (oc.quantize_per_channel, X)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        *[
            ((*PER_TENSOR, scale, 0, oc.qint8), ValueError, "finite and positive")
            for scale in (0, -1.0, np.nan, np.inf, 1e-50, 1e50)
        ],
        ((*PER_TENSOR, "1", 0, oc.qint8), TypeError, "must be a number"),
        ((*PER_TENSOR, [1, 2], 0, oc.qint8), ValueError, "one number"),
        ((*PER_TENSOR, 1, 128, oc.qint8), ValueError, "outside qint8's range"),
        ((*PER_TENSOR, 1, -1, oc.quint4), ValueError, "outside quint4's range"),
        ((*PER_TENSOR, 1, 2**70, oc.qint32), ValueError, "out of range"),
        ((*PER_TENSOR, 1, 0.5, oc.qint8), TypeError, "must be an integer"),
        ((*PER_TENSOR, 1, 0, oc.int8), TypeError, "not a quantized dtype"),
        ((oc.quantize_per_tensor, [1, 2], 1, 0, oc.qint8), TypeError, "only floats"),
        ((*PER_CHANNEL, [1] * 3, [0] * 3, 2, oc.qint8), IndexError, "axis 2"),
        ((*PER_CHANNEL, [1] * 3, [0] * 3, None, oc.qint8), TypeError, "axis"),
        ((*PER_CHANNEL, [1] * 3, [0] * 3, 1, oc.qint8), ValueError, r"needs shape \[4\]"),
        ((*PER_CHANNEL, [1] * 3, [0], 0, oc.qint8), ValueError, r"needs shape \[3\]"),
        ((*PER_CHANNEL, [1, 0, 1], [0] * 3, 0, oc.qint8), ValueError, "finite and positive"),
        ((oc.quantize_per_block, X, 0), ValueError, "block_size"),
        ((oc.quantize_per_block, X, 10**30), ValueError, "block_size"),
        ((oc.quantize_per_block, [np.inf], 2), ValueError, "no finite"),
        ((oc.quantize_per_tensor_dynamic, [-np.inf]), ValueError, "no finite"),
        ((oc.from_int_repr, np.int64([1]), 1.0), TypeError, "int64"),
        ((lambda: oc.tensor(X).q_scale(),), TypeError, "plain float32"),
        ((lambda: oc.tensor(X).int_repr(),), TypeError, "plain float32"),
        ((lambda: oc.quantize_per_block(X, 2).q_scale(),), TypeError, "q_per_block_scales"),
        ((lambda: oc.quantize_per_tensor_dynamic(X).q_per_channel_axis(),), TypeError, "q_scale"),
        (
            (lambda: oc.quantize_per_tensor_dynamic(X).quantize_linear(1, 0),),
            TypeError,
            "dequantize",
        ),
        ((lambda: ~oc.quantize_per_tensor_dynamic(X),), TypeError, "int_repr"),
        ((lambda: oc.add(X, X, dtype=oc.qint8),), TypeError, "scale="),
        ((lambda: oc.add(X, X, scale=1.0),), TypeError, "dtype="),
    ],
)
def test_errors(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call[0](*call[1:])
    assert isinstance(caught.value, oc.OctavoError)


@pytest.mark.parametrize("dtype", [oc.qint8, oc.qint4], ids=name_of)
def test_memory_goes_with_the_last_reference(dtype):
    real = np.random.default_rng(0).normal(size=(2048, 2048)).astype(np.float32)
    x = oc.quantize_per_tensor_dynamic(real[:2])

    def use():
        w = oc.quantize_per_channel(real, np.ones(2048), None, 0, dtype)
        oc.linear(x, w)
        oc.linear(x, w[:2])
        oc.linear(real[:2], oc.quantize_per_block(real, 32, dtype))
        (w.T + w).sum()
        oc.quantize_per_tensor(real, 1.0, 0, oc.qint32)
        return weakref.ref(w)

    use()
    gc.disable()
    tracemalloc.start()
    try:
        assert use()() is None
        assert tracemalloc.get_traced_memory()[0] < real.size // 4
    finally:
        tracemalloc.stop()
        gc.enable()
