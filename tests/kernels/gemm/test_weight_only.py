"""Float products whose weights stay in 2, 4 or 8 bits."""

import numpy as np
import pytest
from support.kernels import HOST, assert_same_bits, check
from support.nets import Net, normal, scales, whole_range

from octavo.dtypes.elements import element, integer_limits

U8 = np.dtype(np.uint8)
ROWS = (0, 1, 2, 3, 14, 100)


def integers(rng, name, *shape):
    return rng.integers(*integer_limits(element(name)), shape, endpoint=True).astype(element(name))


@pytest.mark.parametrize(
    ("bits", "accuracy_level", "zero_points", "depth", "block"),
    [
        (2, 0, None, 75, 16),
        (2, 4, "packed", 160, 32),
        (4, 0, "float", 75, 32),
        (8, 0, "packed", 70, 16),
        (8, 4, None, 75, 16),
        (8, 4, "packed", 192, 64),
    ],
)
def test_matmul_nbits(bits, accuracy_level, zero_points, depth, block):
    rng, net, columns, blocks = np.random.default_rng(0), Net(), 37, -(-depth // block)
    weights = whole_range(rng, U8, columns, blocks, block * bits // 8)
    weights[0] = 255
    points = {
        "packed": whole_range(rng, U8, columns, -(-blocks * bits // 8)),
        "float": normal(rng, columns, blocks) + 8,
    }
    y = net.node(
        "com.microsoft.MatMulNBits",
        *(net.input(normal(rng, 7, depth), "m"), weights, scales(rng, columns, blocks)),
        points.get(zero_points),
        **{"K": depth, "N": columns, "bits": bits, "block_size": block},
        accuracy_level=accuracy_level,
    )
    more = [[normal(rng, m, depth)] for m in ROWS]
    check(net, y, "matmul", *more, [np.ones((3, depth), np.float32)], tolerance=2e-5)


@pytest.mark.parametrize(
    ("name", "scale_shape", "attributes", "shifted", "transposed", "stays_packed"),
    [
        ("int8", (), {}, False, False, True),
        ("uint8", (), {}, False, False, True),
        ("uint8", (21,), {"axis": -1}, True, False, True),
        ("int8", (21,), {"axis": 0}, True, True, True),
        ("int4", (3, 21), {"axis": 0, "block_size": 24}, False, False, True),
        ("int4", (21, 3), {"axis": 1, "block_size": 32}, True, True, True),
        ("uint4", (1, 21), {"axis": 0, "block_size": 128}, True, False, True),
        ("int2", (5, 21), {"axis": 0, "block_size": 16}, True, False, True),
        ("int8", (67,), {"axis": 0}, True, False, False),
        ("int4", (14, 21), {"axis": 0, "block_size": 5}, False, False, False),
        ("int4", (67, 2), {"axis": 1, "block_size": 16}, False, False, False),
    ],
)
def test_dequantized_weights_give_the_bits_of_float_ones(
    name, scale_shape, attributes, shifted, transposed, stays_packed
):
    rng, net = np.random.default_rng(1), Net()
    x = net.input(normal(rng, 2, 5, 67), "b m")
    stored = integers(rng, name, *(67, 21)[:: -1 if transposed else 1])
    zero_points = integers(rng, name, *scale_shape) if shifted else None
    w = net.DequantizeLinear(stored, scales(rng, *scale_shape), zero_points, **attributes)
    w = net.Transpose(w) if transposed else w
    packed, plain = net.MatMul(x, w), net.MatMul(x, net[w])
    more = [[normal(rng, 1, m, 67)] for m in ROWS]
    results = check(net, [packed, plain], "matmul", *more, on=[HOST], tolerance=2e-5)
    for got, same in zip(results[::2], results[1::2], strict=True):
        assert_same_bits(got, same)
    (step,) = net.program(packed).select(net.feeds)[0].executor.plan.steps
    assert ("int" in step.summary.arithmetic) == stays_packed


@pytest.mark.parametrize("name", ["int2", "uint2", "int4", "uint4"])
def test_rows_of_a_narrow_table(name):
    rng, net = np.random.default_rng(2), Net()
    parameters = scales(rng, 50, 2), integers(rng, name, 50, 2)
    table = net.DequantizeLinear(integers(rng, name, 50, 32), *parameters, axis=1, block_size=16)
    y = net.Gather(table, net.input(rng.integers(-50, 50, (3, 9)), "b n"))
    check(net, y, "gather")
