"""float16 and bfloat16: their conversions, and weights that stay in them."""

import numpy as np
import pytest
from support.fences import fenced
from support.kernels import HOST, assert_same_bits, check
from support.nets import Net, normal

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
