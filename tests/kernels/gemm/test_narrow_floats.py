"""float16 and bfloat16: their conversions, and weights that stay in them."""

import numpy as np
import pytest
from support.fences import fenced
from support.kernels import HOST, assert_same_bits, check
from support.nets import Net, normal
from support.small_models import model_of

import octavo
from octavo.dtypes.elements import element, to_onnx
from octavo.jit import targets

F32, BF16 = element("float32"), element("bfloat16")
each_type = pytest.mark.parametrize("dtype", [element("float16"), BF16], ids=str)


def every(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def widened(net, stored):
    return net.Cast(stored, to=to_onnx(F32))


def constant_bytes(net, y):
    plan = net.program(y).select(net.feeds)[0].executor.plan
    return sum(value.constant.nbytes for value in plan.constants)


@each_type
@pytest.mark.parametrize("target", [HOST, "generic"])
def test_every_weight_widens_exactly(dtype, target):
    net, stored = Net(), every(dtype)[None]
    with np.errstate(invalid="ignore"), fenced(targets.named(target), after=True):
        y = net.MatMul(net.input(np.ones((1, 1), F32)), widened(net, stored))
        (got,) = net.program(y).run(net.feeds)
        np.testing.assert_array_equal(got, stored.astype(F32))


@each_type
def test_products_give_the_bits_of_float32_weights(dtype):
    rng, net = np.random.default_rng(0), Net()
    x = net.input(normal(rng, 2, 5, 67), "b m")
    w = net.Transpose(widened(net, normal(rng, 85, 67).astype(dtype)))
    narrow, plain = net.MatMul(x, w), net.MatMul(x, net[w])
    more = [[normal(rng, 1, m, 67)] for m in (0, 1, 2, 3, 14, 100)]
    results = check(net, [narrow, plain], "matmul", *more, tolerance=2e-5)
    for got, same in zip(results[::2], results[1::2], strict=True):
        assert_same_bits(got, same)
    assert 2 * constant_bytes(net, narrow) == constant_bytes(net, plain)


@each_type
@pytest.mark.parametrize(
    ("name", "x_shape", "w_shape", "attributes"),
    [
        ("Gemm", (1, 64), (272, 64), {"transB": 1}),
        ("MatMul", (3, 9, 40), (3, 40, 32), {}),
        ("Conv", (1, 16, 9, 9), (32, 8, 3, 3), {"group": 2, "strides": [2, 2]}),
    ],
)
def test_narrow_layers_keep_their_weights_narrow(dtype, name, x_shape, w_shape, attributes):
    rng, net = np.random.default_rng(1), Net()
    x, w = (normal(rng, *shape).astype(dtype) for shape in (x_shape, w_shape))
    y = net.node(name, net.input(x), w, **attributes)
    wide = widened(net, net.Relu(y))
    check(net, wide, "conv" if name == "Conv" else "matmul", on=[HOST], tolerance=1e-2)
    assert constant_bytes(net, y) == w.nbytes


def decoder(net, x, weights):
    """Return a product and a KV cache, which makes the model a decoder."""
    past, new = (net.input(np.zeros((1, 1, 2, 4), F32), f"_ _ {name}") for name in ("past", "new"))
    return [net.MatMul(net.input(x, "m"), weights), net.Concat(past, new, axis=2)]


def stored_types(net, outputs):
    return [step.arithmetic for step in net.steps(*outputs) if step.kind == "matmul"]


@each_type
@pytest.mark.parametrize("target", [HOST, "generic"])
def test_a_decoders_float32_weights_are_narrowed_if_that_is_exact(dtype, target):
    weights = every(dtype).astype(F32)
    net, weights = Net(), weights[None, np.isfinite(weights)]
    outputs = decoder(net, np.ones((1, 1), F32), weights)
    assert stored_types(net, outputs) == [f"float32 x {dtype}"]
    assert stored_types(net, outputs[:1]) == ["float32 x float32"]
    with fenced(targets.named(target), after=True):
        np.testing.assert_array_equal(net.program(*outputs).run(net.feeds)[0], weights)


@pytest.mark.parametrize("odd", [1 + 2**-11, 65536 + 64, 2**-25 * 257, np.nan])
def test_one_weight_that_fits_neither_type_keeps_them_all_wide(odd):
    net, weights = Net(), np.ones((300, 256), F32)
    weights[-1, -1] = odd
    with np.errstate(invalid="ignore"):
        outputs = decoder(net, np.ones((1, 300), F32), weights)
    assert stored_types(net, outputs) == ["float32 x float32"]


@each_type
def test_narrowed_weights_give_the_bits_of_wide_ones(dtype):
    rng, net = np.random.default_rng(5), Net()
    weights = normal(rng, 67, 300).astype(dtype).astype(F32)
    outputs = decoder(net, normal(rng, 1, 67), weights)
    for rows in (1, 2, 40):
        feeds = [*net.feeds[:2], normal(rng, rows, 67)]
        narrow, wide = (net.program(*outputs[:count]).run(feeds)[0] for count in (2, 1))
        assert_same_bits(narrow, wide)


def test_both_branches_of_a_merged_decoder_take_the_weights_in_one_form():
    text = """g (bool cached, float[1, 1, T, 8] x, float[1, 1, P, 8] past)
            => (float[1, 1, S, 8] y) {
        y = If(cached) <
            then_branch = later () => (a) { new = MatMul(x, w) a = Concat<axis = 2>(past, new) },
            else_branch = first () => (b) { b = MatMul(x, w) }>
    }"""
    session = octavo.InferenceSession(model_of(text, w=np.eye(8, dtype=F32)))
    x = np.ones((1, 1, 2, 8), F32)
    for cached in (False, True):
        profile = session.profile({"cached": np.array(cached), "x": x, "past": x}, 1)
        assert [step.arithmetic for step in profile if step.kind == "matmul"] == [
            "float32 x float16"
        ]


@each_type
def test_only_the_rows_that_are_read_are_widened(dtype):
    rng, net = np.random.default_rng(2), Net()
    table = normal(rng, 50, 32).astype(dtype)
    y = net.Gather(widened(net, table), net.input(rng.integers(-50, 50, (3, 9)), "b n"))
    check(net, y, "gather", on=[HOST])
    assert constant_bytes(net, y) == table.nbytes


def test_bfloat16_conversions():
    """Each bfloat16 is tried with the bits after it that lie around a tie."""
    net, low = Net(), np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    bits = every(np.uint16).astype(np.uint32)[:, None] << 16 | low
    narrow = net.Cast(net.input(bits.view(F32)), to=to_onnx(BF16))
    given = net.input(every(BF16))
    others = [net.Cast(given, to=to_onnx(element(x))) for x in ("int32", "bool", "float16")]
    check(net, [widened(net, narrow), *others], "elementwise")


def test_linear_attention_widens_around_its_kernel():
    rng, net = np.random.default_rng(3), Net()
    rows = [net.input(normal(rng, 1, 5, 32).astype(np.float16), "b t") for _ in range(3)]
    heads = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear"}
    outputs = net.LinearAttention(*rows, outputs=2, **heads)
    check(net, outputs, "attention", on=[HOST], tolerance=2e-3)


@each_type
def test_groups_of_narrow_weights(dtype):
    rng, net = np.random.default_rng(4), Net()
    x, w, bias = (normal(rng, *shape).astype(dtype) for shape in ((7, 20), (3, 20, 32), (3, 32)))
    groups = rng.integers(0, 3, (7, 2))
    y = net.GroupedMatMul(net.input(x, "m"), w, net.input(groups, "m"), bias)
    (got,) = check(net, widened(net, y), "matmul", on=[HOST], tolerance=1e-2)
    want = np.einsum("mk,mskn->msn", x.astype(F32), w.astype(F32)[groups]) + bias[groups]
    np.testing.assert_allclose(got, want, 1e-2, 1e-2)
    assert constant_bytes(net, y) == w.nbytes + bias.nbytes
