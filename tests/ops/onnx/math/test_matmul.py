"""Matrix products."""

import numpy as np
import pytest
from support.peer import Draw, Free, check

from octavo.errors import InvalidValueError
from octavo.ops.core.build import evaluate


@pytest.mark.parametrize(
    ("a", "b"), [((3,), (3,)), ((2, 3), (3,)), ((3,), (2, 3, 4)), ((2, 1, 4, 3), (5, 3, 2))]
)
def test_matmul_shapes(a, b):
    draw = Draw()
    check("MatMul", Free(draw.floats(*a)), draw.floats(*b))
    x, w = draw.bytes(*a), draw.bytes(*b)
    exact = (x.astype(np.int32) - 3) @ (w.astype(np.int32) - 200)
    check("MatMulInteger", Free(x), w, np.uint8(3), np.uint8(200), expected=[np.asarray(exact)])


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32, np.uint64])
def test_wide_integer_products_are_exact_and_wrap(dtype):
    a = np.array([[np.iinfo(dtype).max, 5]], dtype)
    b, c = np.array([[3], [7]], dtype), np.array([1], dtype)
    exact = np.array([[(int(a[0, 0]) * 3 + 35) * 2 + 1]], object) % 2**64
    (y,) = evaluate("Gemm", [a, b, c], {"alpha": 2.0})
    np.testing.assert_array_equal(y, exact.astype(np.uint64).astype(dtype), strict=True)


@pytest.mark.parametrize("depth", [0, 1, 256, 257, 40_000])
def test_byte_products_are_exact_at_full_range(depth):
    draw = Draw()
    a = draw.integers(254, 256, 3, depth, dtype=np.uint8)
    b = draw.integers(126, 128, depth, 2, dtype=np.int8)
    rows, columns = np.array([0, 1, 255], np.uint8), np.array([-128, 5], np.int8)
    exact = (a.astype(np.int64) - rows[:, None]) @ (b.astype(np.int64) - columns)
    check(
        "MatMulInteger", Free(a), b, rows, columns, expected=[exact.astype(np.int32)], tolerance=0
    )


@pytest.mark.parametrize("transposed", [0, 1])
def test_gemm(transposed):
    draw = Draw()
    inputs = Free(draw.floats(4, 4), "m m"), draw.floats(4, 4), draw.floats(4)
    check("Gemm", *inputs, alpha=0.5, beta=2.0, transA=transposed, transB=1 - transposed)


def test_mismatched_matrices_are_refused():
    with pytest.raises(InvalidValueError, match="cannot be multiplied"):
        evaluate("MatMul", [np.ones((2, 3), np.float32)] * 2, {})
