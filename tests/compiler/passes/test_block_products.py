import ml_dtypes
import numpy as np
import pytest
from support.onnx_text import parse

import octavo

TEXT = """g (float[batch, n, 64] x) => (float[batch, n, 24] y) {
    blocks = Reshape(x, shape)  sizes = Abs(blocks)  peaks = ReduceMax(sizes, axes)
    quotients = Div(peaks, top)  scales = Max(quotients, least)  steps = Div(blocks, scales)
    whole = Round(steps)  restored = Mul(whole, scales)  original = Shape(x)
    rounded = Reshape<allowzero = 1>(restored, original)
    w = DequantizeLinear<axis = 0, block_size = 32>(codes, s, z)  y = MatMul(rounded, w) }"""


def arithmetic(dtype=ml_dtypes.uint4, **changes):
    """Return what the product computes in, having held it to the nodes that it replaces."""
    rng, limits = np.random.default_rng(0), ml_dtypes.iinfo(dtype)
    codes, z = (rng.integers(limits.min, limits.max + 1, (n, 24)).astype(dtype) for n in (64, 2))
    arrays = {"shape": np.array([-1, 32]), "axes": np.array([-1]), "codes": codes, "z": z}
    arrays |= {"top": np.array(127, "f"), "least": np.array(np.finfo("f").tiny)}
    model = parse(TEXT, 21, s=rng.random((2, 24), "f"), **arrays | changes)
    feeds = {"x": rng.standard_normal((2, 5, 64), "f")}
    feeds["x"][0, 0, :32] = 0
    fused, plain = (octavo.InferenceSession(model, threads=1, fuse=fuse) for fuse in (True, False))
    (actual,), (expected,) = fused.run(None, feeds), plain.run(None, feeds)
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())
    assert not any(step.faults for step in fused.check_steps(feeds))
    return fused.steps()[-1].arithmetic


@pytest.mark.parametrize("dtype", [ml_dtypes.uint4, ml_dtypes.int4, np.uint8, np.int8])
def test_rounded_blocks_are_multiplied_in_integers(dtype):
    assert arithmetic(dtype) == f"int8 x int{ml_dtypes.iinfo(dtype).bits}"


@pytest.mark.parametrize(
    "change",
    [
        {"top": np.array(7, "f")},
        {"least": np.array(0.1, "f")},
        {"shape": np.array([-1, 64])},
        {"axes": np.array([0])},
    ],
    ids=min,
)
def test_another_rounding_is_kept(change):
    assert arithmetic(**change) == "float32 x int4"
