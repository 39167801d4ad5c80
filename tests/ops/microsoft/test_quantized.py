import ml_dtypes
import numpy as np
import pytest
from support.peer import Draw, Free, check, expansion, run_peer

from octavo.errors import InvalidValueError
from octavo.ops.microsoft import blocks


def check_microsoft(name, *inputs, **options):
    check(f"com.microsoft.{name}", *inputs, **options)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("depth", "block_size"), [(96, 32), (40, 16), (100, 128)])
def test_matmul_nbits(depth, block_size, bits, monkeypatch):
    monkeypatch.setattr(blocks, "UNPACKED_ELEMENTS", 300)
    draw, count = Draw(), -(-depth // block_size)
    a, scales = Free(draw.floats(2, 3, depth), "b s"), draw.scales(10, count)
    inputs = a, draw.bytes(10, count, block_size * bits // 8), scales
    options = {"K": depth, "N": 10, "bits": bits, "block_size": block_size, "tolerance": 1e-4}
    check_microsoft("MatMulNBits", *inputs, **options)
    zero_points = draw.bytes(10, -(-count * bits // 8))
    check_microsoft("MatMulNBits", *inputs, zero_points, None, draw.floats(10), **options)
    if bits == 4:
        for g_idx in None, draw.integers(0, count, depth):
            check_microsoft("MatMulNBits", *inputs, draw.floats(10, count) + 8, g_idx, **options)
        check_microsoft("MatMulNBits", *inputs, zero_points, accuracy_level=4, **options)


def test_matmul_nbits_quantizes_activations_to_even():
    a = np.zeros((2, 16), np.float32)
    a[0, :4] = 127, 0.5, 1.5, 2.5
    inputs = Free(a), np.full((1, 1, 8), 0x99, np.uint8), np.float32([2])
    options = {"K": 16, "N": 1, "block_size": 16, "accuracy_level": 4}
    check_microsoft("MatMulNBits", *inputs, expected=[np.float32([[262], [0]])], **options)
    with pytest.raises(InvalidValueError, match="B has shape"):
        expansion("com.microsoft.MatMulNBits", inputs, options | {"N": 2})


INDICES = Free(np.array([[0, 4, -1], [2, 99, -99]]), "b s")


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_packed_blocks(bits):
    draw, options = Draw(), {"bits": bits, "block_size": 16}
    inputs = draw.bytes(5, 48 * bits // 8), INDICES, draw.scales(5, 3)
    check_microsoft("GatherBlockQuantized", *inputs, **options)
    check_microsoft("GatherBlockQuantized", *inputs, draw.bytes(5, -(-3 * bits // 8)), **options)


@pytest.mark.parametrize("gather_axis", [0, 1])
@pytest.mark.parametrize("quantize_axis", [0, 1])
def test_gather_int4_blocks(gather_axis, quantize_axis):
    draw, shape = Draw(), (32, 3) if quantize_axis else (2, 40)
    data, zero = (draw.integers(-8, 8, *s, dtype=ml_dtypes.int4) for s in ((32, 40), shape))
    options = {"gather_axis": gather_axis, "quantize_axis": quantize_axis, "block_size": 16}
    check_microsoft("GatherBlockQuantized", data, INDICES, draw.scales(*shape), zero, **options)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_matmul_bnb4(quant_type):
    draw = Draw()
    inputs = Free(draw.floats(3, 21), "m"), draw.bytes(53), draw.scales(7) * 50
    check_microsoft("MatMulBnb4", *inputs, K=21, N=5, block_size=16, quant_type=quant_type)


@pytest.mark.parametrize("columns", [(), (6,)])
def test_products(columns):
    draw = Draw()
    a, b, bias = Free(draw.bytes(4, 9), "m"), draw.bytes(9, 6), draw.floats(6)
    scale, zero, b_scale, b_zero = (
        draw.scales(),
        draw.bytes(),
        draw.scales(*columns),
        draw.bytes(*columns),
    )
    check_microsoft("MatMulIntegerToFloat", a, b, scale, b_scale, zero, b_zero, bias)
    check_microsoft(
        "DynamicQuantizeMatMul", Free(draw.floats(2, 4, 9), "b s"), b, b_scale, b_zero, bias
    )
    inputs = a, scale, zero, b.T, b_scale, b_zero, draw.integers(-999, 999, 6)
    check_microsoft("QGemm", *inputs, transB=1, alpha=0.5)
    check_microsoft("QGemm", *inputs, np.float32(0.3), np.uint8(90), transB=1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_the_qlinear_family(dtype):
    draw = Draw()

    def parameters():
        return draw.scales(), draw.integers(0, 60, dtype=dtype)

    x, other = ((Free(draw.bytes(2, 3, 4, 5).view(dtype), "n"), *parameters()) for _ in range(2))
    y, within_one = parameters(), {"tolerance": 1}
    check_microsoft("QLinearAdd", *x, *other, *y)
    check_microsoft("QLinearMul", *x, *other, *y)
    check_microsoft("QLinearLeakyRelu", *x[:2], None, *y, alpha=0.2)
    check_microsoft("QLinearSigmoid", *x, *y)
    check_microsoft("QLinearConcat", *y, *x, *other, axis=1)
    check_microsoft("QLinearWhere", Free(draw.floats(2, 3, 4, 5) > 0, "n"), *x, *other, *y)
    lowest = dtype(np.iinfo(dtype).min)
    for opset in (12, 13):
        check_microsoft(
            "QLinearSoftmax", *x, np.float32(1 / 256), lowest, axis=2, opset=opset, **within_one
        )
    window = {"kernel_shape": [2, 2], "pads": [1, 0, 0, 1]}
    check_microsoft("NhwcMaxPool", x[0], **window)
    for last in (0, 1):
        check_microsoft("QLinearGlobalAveragePool", *x, *y, channels_last=last)
        check_microsoft("QLinearAveragePool", *x, *y, channels_last=last, **window)
    w = draw.integers(0, 60, 2, 5, 2, 2, dtype=dtype), draw.scales(), dtype(0)
    check_microsoft("QLinearConv", *x, *w, np.float32(0.5), y[1], channels_last=1)


@pytest.mark.parametrize(("depth", "columns", "stored"), [(32, 4, 0), (0, 4, 4), (32, 0, 0)])
def test_matmul_nbits_without_weights(depth, columns, stored):
    draw = Draw()
    inputs = Free(draw.floats(2, depth), "m"), draw.bytes(stored, depth // 16, 8), draw.scales(0)
    options = {"K": depth, "N": columns, "block_size": 16}
    check_microsoft("MatMulNBits", *inputs, None, None, draw.floats(columns), **options)


def test_cases_that_follow_the_schema_where_the_peer_does_not():
    """The peer drops packed zero points that go with g_idx, reads past the weights if `transB` is
    0, and multiplies a bias by scales that are given for each row."""
    draw = Draw()
    inputs = Free(draw.floats(2, 32), "m"), draw.bytes(3, 2, 8), draw.scales(3, 2)
    points, groups = draw.bytes(3, 1), draw.integers(0, 2, 32)
    floats = np.hstack([points & 15, points >> 4]).astype(np.float32)
    options = {"K": 32, "N": 3, "block_size": 16}
    expected = run_peer("com.microsoft.MatMulNBits", [*inputs, floats, groups], options)
    check_microsoft("MatMulNBits", *inputs, points, groups, expected=expected, **options)

    weights, options = (draw.bytes(48), draw.scales(6)), options | {"quant_type": 1}
    identity, a = Free(np.eye(32, dtype=np.float32)), draw.floats(2, 3)
    (matrix,) = run_peer("com.microsoft.MatMulBnb4", [identity, *weights], options)
    check_microsoft("MatMulBnb4", Free(a), *weights, transB=0, expected=[a @ matrix.T], **options)

    inputs = Free(draw.bytes(4, 9)), draw.bytes(9, 6), draw.scales(4, 1), draw.scales(6)
    (product,), bias = run_peer("com.microsoft.MatMulIntegerToFloat", inputs, {}), draw.floats(6)
    check_microsoft("MatMulIntegerToFloat", *inputs, None, None, bias, expected=[product + bias])
