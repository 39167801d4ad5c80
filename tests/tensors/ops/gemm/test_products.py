import numpy as np
import pytest
from support.tensors import SCHEMES, name_of, random_quantized, values

import octavo as oc
from octavo.tensors.ops.gemm import quantized
from octavo.tensors.quantization import packed_weights as weights


def steps_of(x):
    """The steps of the programs that have this tensor as their weights."""
    programs = [p for w in x._storage.prepacked.values() if w for p in w._programs.values()]
    plans = [variant.executor.plan for program in programs for variant in program.variants]
    return {(step.summary.kind, step.summary.arithmetic) for plan in plans for step in plan.steps}


def assert_near(actual, expected):
    assert actual.dtype is oc.float32
    np.testing.assert_allclose(actual.numpy(), expected, 0, 1e-5 * np.abs(expected).max(initial=1))


def assert_within_a_step(actual, expected, scale, zero_point):
    exact = np.clip(expected / np.float32(scale) + zero_point, actual.dtype.min, actual.dtype.max)
    assert (actual.q_scale(), actual.q_zero_point()) == (scale, zero_point)
    assert np.abs(values(actual.int_repr()) - exact).max() <= 0.501


@pytest.mark.parametrize("scheme", ["tensor", "first axis"])
@pytest.mark.parametrize(
    ("x_dtype", "w_dtype"),
    [(oc.quint8, oc.qint8), (oc.qint8, oc.quint8), (oc.quint4, oc.qint4)],
    ids=name_of,
)
def test_linear_runs_on_the_integer_kernel(x_dtype, w_dtype, scheme):
    rng = np.random.default_rng(0)
    w, w_real = random_quantized(rng, w_dtype, scheme, (37, 131))
    bias = rng.normal(size=37).astype(np.float32)
    for shape in ((9, 131), (40, 131), (131,), (2, 3, 131), (0, 131)):
        x, x_real = random_quantized(rng, x_dtype, "tensor", shape)
        expected = x_real.astype(np.float64) @ w_real.T + bias
        assert_near(oc.linear(x, w, bias), expected)
    x, x_real = random_quantized(rng, x_dtype, "tensor", (9, 131))
    expected = x_real.astype(np.float64) @ w_real.T
    for dtype, scale in ((oc.quint8, 2.0), (oc.qint4, 30.0), (oc.qint32, 0.5)):
        assert_within_a_step(
            oc.linear(x, w, scale=scale, zero_point=3, dtype=dtype), expected, scale, 3
        )
    result = oc.linear(x, w, bias=oc.quantize_per_tensor(bias, 2**-20, 0, oc.qint32), scale=2.0)
    assert_within_a_step(result, expected + bias, 2.0, 0)
    assert {a for kind, a in steps_of(w) if kind == "matmul"} == {
        f"{x_dtype.working} x {w_dtype.working}"
    }


@pytest.mark.parametrize("dtype", [oc.qint4, oc.quint4], ids=name_of)
@pytest.mark.parametrize("depth", [64, 75])
def test_blocks_of_four_bits_stay_packed(dtype, depth):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5, depth)).astype(np.float32)
    given, _ = random_quantized(rng, dtype, "blocks", (21, depth), 32)
    for w in (given, oc.quantize_per_block(rng.normal(size=(21, depth)), 32, dtype)):
        for _ in range(2):
            assert_near(x @ w.T, x.astype(np.float64) @ w.numpy().T)
        assert_near(oc.linear(x, w), x.astype(np.float64) @ w.numpy().T)
        assert steps_of(w) == {("matmul", "float32 x int4")}


@pytest.mark.parametrize(
    ("left", "right"),
    [((7,), (7,)), ((7,), (7, 3)), ((3, 7), (7,)), ((2, 1, 3, 7), (4, 7, 5)), ((3, 0), (0, 2))],
)
def test_matmul_has_numpy_s_shapes(left, right):
    rng = np.random.default_rng(0)
    for scheme in ("tensor", "last axis"):
        (a, a_real), (b, b_real) = (
            random_quantized(rng, oc.qint8, scheme, s) for s in (left, right)
        )
        assert_near(a @ b, a_real.astype(np.float64) @ b_real)
    assert_near(a @ b_real, a_real.astype(np.float64) @ b_real)


def test_one_weight_serves_inputs_of_every_scheme():
    rng = np.random.default_rng(0)
    w, w_real = random_quantized(rng, oc.qint8, "first axis", (5, 8))
    for scheme in SCHEMES:
        x, real = random_quantized(rng, oc.qint8, scheme, (8, 8))
        assert_near(oc.linear(x, w), real.astype(np.float64) @ w_real.T)


@pytest.mark.parametrize("reach", [2, 500, 600, 2**22, 2**24, 2**31])
@pytest.mark.parametrize("dtype", [oc.bool, oc.uint8, oc.int32, oc.int64], ids=name_of)
def test_large_integer_products_are_exact(dtype, reach):
    """These reaches lie on each side of what float32 and float64 can sum."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(reach * 7 // 8 - 1, reach, (2, 64, 64)).astype(dtype.numpy)
    np.testing.assert_array_equal(oc.matmul(a, b).numpy(), a @ b, strict=True)
    images, filters = a.T.reshape(1, 64, 8, 8), b.T.reshape(64, 64, 1, 1)
    convolved = oc.conv2d(images, filters, b[0]).numpy().reshape(64, 64)
    np.testing.assert_array_equal(convolved.T, a @ b + b[0], strict=True)


@pytest.mark.parametrize("depth", [32_768, 32_769, 70_000])
def test_sums_too_deep_for_int32_are_exact(depth):
    rng = np.random.default_rng(0)
    a, b = rng.integers(250, 256, (2, depth), np.uint8), rng.integers(-128, -120, (3, depth), "i1")
    scales, zero_points = np.float32([1, 0.5, 3]), np.array([127, 0, 100])
    x, w = oc.from_int_repr(a, 1.0, 1), oc.from_int_repr(b, scales, zero_points, axis=0)
    sums = (a.astype(np.int64) - 1) @ (b - zero_points[:, None]).T
    expected = sums.astype(np.float32) * scales
    for actual in (oc.linear(x, w), x @ w.T, (w @ x.T).T, (x[None] @ w.T[None])[0]):
        np.testing.assert_array_equal(actual.numpy(), expected)
    np.testing.assert_array_equal((w @ x[0]).numpy(), expected[0])
    assert (x[0] @ w[1]).item() == expected[0, 1]
    assert_within_a_step(
        oc.linear(x, w, scales, scale=2.0**26, zero_point=250), expected, 2**26, 250
    )
    for shape in ((depth, 1, 1), (1, 1, depth)) if depth > 32_768 else ():
        convolved = oc.conv2d(x.reshape(2, *shape), w.reshape(3, *shape), scales)
        np.testing.assert_array_equal(convolved.numpy()[..., 0, 0], expected + scales)


def test_scales_for_the_rows_of_both_sides_keep_the_sums_exact():
    rng = np.random.default_rng(0)
    a, b = rng.integers(200, 256, (5, 3000), np.uint8), rng.integers(100, 128, (20, 3000), "i1")
    x = oc.from_int_repr(a, 2.0 ** np.arange(5), np.arange(5), axis=0)
    w = oc.from_int_repr(b, 2.0 ** -np.arange(20), axis=0)
    expected = (x.numpy().astype(np.float64) @ w.numpy().T).astype(np.float32)
    for _ in range(2):
        np.testing.assert_array_equal((x @ w.T).numpy(), expected)
    assert {a for kind, a in steps_of(w) if kind == "matmul"} == {"uint8 x int8"}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [oc.qint8, oc.quint4], ids=name_of)
def test_a_large_table_stays_in_integers_on_either_side(dtype, scheme, monkeypatch):
    monkeypatch.setattr(quantized, "_PIECE", 8192)
    rng = np.random.default_rng(0)
    table, real = random_quantized(rng, dtype, scheme, (1100, 32), 16)
    queries, values = random_quantized(rng, oc.quint8, "tensor", (3, 32))
    expected = real.astype(np.float64) @ values.T
    for _ in range(2):
        assert_near(table @ queries.T, expected)
    assert_near((queries @ table.T).T, expected)
    assert_near(table @ values[0], expected[:, 0])
    assert_within_a_step(
        oc.linear(table, queries, [1.0, 2, 3], scale=1.0), expected + np.arange(1, 4), 1, 0
    )
    assert len(set(table._storage.prepacked.values())) == 1
    assert any(a.endswith(("int8", "int4")) for kind, a in steps_of(table) if kind == "matmul")


def test_a_growing_table_keeps_few_packed_copies():
    table = oc.from_int_repr(np.ones((64, 8), np.int8), 1.0)
    for length in range(60, 65):
        assert oc.linear(table[0], table[:length]).tolist() == [8] * length
    assert len(set(table._storage.prepacked.values())) == 2


def test_weights_are_packed_once_and_a_write_repacks_only_its_rows(monkeypatch):
    rng = np.random.default_rng(0)
    loads, loaded = [], weights._loaded
    monkeypatch.setattr(weights, "_loaded", lambda *given: loads.append(1) or loaded(*given))
    w, _ = random_quantized(rng, oc.qint8, "first axis", (200, 100))

    def use(rows):
        x, real = random_quantized(rng, oc.quint8, "tensor", (rows, 100))
        assert_near(oc.linear(x, w), real.astype(np.float64) @ w.numpy().T)
        assert_near(x @ w.T, real.astype(np.float64) @ w.numpy().T)

    use(3), use(3)
    assert loads
    loads.clear()
    use(3), use(50)
    assert not loads
    (packed,) = set(w._storage.prepacked.values())
    w.T[:, 7] = 0
    use(3)
    w[5:][0].fill(0)
    w[[9, -1], 2:4] = 0.5
    use(3)
    assert set(w._storage.prepacked.values()) == {packed}
    assert packed.stale_rows.tolist() == [5, 7, 9, 199]
    w[:, 0] = 0.5
    use(3)
    assert packed not in w._storage.prepacked.values()


@pytest.mark.parametrize(
    ("channels", "kernel", "options"),
    [
        (5, (19, 5, 3, 3), {"padding": 1}),
        (5, (19, 5, 1, 1), {"stride": (2, 1)}),
        (6, (4, 3, 2, 3), {"groups": 2, "dilation": (2, 1), "padding": "same"}),
        (18, (18, 1, 3, 3), {"groups": 18, "stride": 2, "padding": (1, 0)}),
    ],
)
def test_conv2d_agrees_with_pytorch_in_float64(channels, kernel, options):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    w, w_real = random_quantized(rng, oc.qint8, "first axis", kernel)
    x, x_real = random_quantized(rng, oc.quint8, "tensor", (2, channels, 9, 11))
    bias = rng.normal(size=kernel[0]).astype(np.float32)
    operands = (torch.from_numpy(array).double() for array in (x_real, w_real, bias))
    expected = torch.nn.functional.conv2d(*operands, **options).numpy()
    assert_near(oc.conv2d(x, w, bias, **options), expected)
    last = x.transpose(0, 2, 3, 1).contiguous().transpose(0, 3, 1, 2)
    result = oc.conv2d(last, w, bias, **options, scale=0.5, zero_point=128)
    assert_within_a_step(result, expected, 0.5, 128)
    assert {a for kind, a in steps_of(w) if kind in ("conv", "depthwise")} == {"uint8 x int8"}
    assert_near(oc.conv2d(x_real, w_real, bias, **options), expected)
    assert_near(oc.conv2d(x, w_real, bias, **options), expected)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_thread_count_changes_no_bit(scheme):
    rng, before = np.random.default_rng(0), oc.get_num_threads()
    x, _ = random_quantized(rng, oc.quint8, "tensor", (100, 128))
    w, _ = random_quantized(rng, oc.qint8, scheme, (96, 128))
    try:
        results = [oc.set_num_threads(n) or oc.linear(x, w).numpy().tobytes() for n in (1, 3)]
    finally:
        oc.set_num_threads(before)
    assert results[0] == results[1]


@pytest.mark.parametrize(
    "use",
    [
        lambda q: q @ q,
        lambda q: oc.linear(q, q.T),
        lambda q: oc.linear(q, q, [1.0]),
        lambda q: oc.conv2d(q, q),
        lambda q: oc.conv2d(q[None, None], q[None, None].transpose(0, 1, 3, 2)),
        lambda q: oc.conv2d(q[None, None], q[None, None], groups=2),
        lambda q: oc.conv2d(q[None, None], q[None, None], stride=0),
        lambda q: oc.conv2d(q[None, None], q[None, None], padding="full"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(use):
    q = oc.quantize_per_tensor(np.ones((2, 3)), 1, 0, oc.qint8)
    for x in (q, q.dequantize(), q.int_repr()):
        with pytest.raises(ValueError) as caught:
            use(x)
        assert isinstance(caught.value, oc.OctavoError)
