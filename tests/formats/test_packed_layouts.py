"""The packed bytes, against docs/file-format.md written out in NumPy."""

import numpy as np
import pytest

from octavo.compiler.weights import pack_nibbles, pack_panels
from octavo.dtypes.elements import element

rng = np.random.default_rng(0)


def padded(array, *multiples):
    return np.pad(array, [(0, -n % m) for n, m in zip(array.shape, multiples, strict=True)])


def to_line(*parts):
    contents = b"".join(part.tobytes() for part in parts)
    return contents + bytes(-len(contents) % 64)


@pytest.mark.parametrize(
    ("name", "dtype"), [("float", "float32"), ("float16", "float16"), ("bfloat16", "bfloat16")]
)
@pytest.mark.parametrize("shape", [(1, 1), (37, 19), (96, 32)])
def test_float_panels(shape, name, dtype):
    matrix = rng.standard_normal(shape).astype(element(dtype))
    panels = padded(matrix, 1, 16).reshape(shape[0], -1, 16).swapaxes(0, 1)
    assert pack_panels(matrix, layout=f"{name}-panels").tobytes() == panels.tobytes()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("shape", [(1, 1), (37, 19), (96, 32)])
def test_byte_panels(shape, dtype):
    signed = rng.integers(-128, 128, shape)
    weights = padded(signed, 4, 16)
    panels = weights.reshape(len(weights) // 4, 4, -1, 16).transpose(2, 0, 3, 1)
    stretches = padded(weights, 32, 1).reshape(-1, 8, 2, 2, weights.shape[1])
    caps = 32767 // np.maximum(abs(stretches.sum(3)).max(-1), 128)
    peaks = {
        n: (stretches**2).reshape(len(caps), 8 // n, n, 2, 2, -1).sum((2, 4)).max(-1)
        for n in (2, 4, 8)
    }
    limits = [np.minimum(65534, 32767**2 // np.maximum(peaks[n], 1)).repeat(n, 1) for n in (2, 4)]
    norms = np.sqrt(peaks[8].astype("<f4"))
    bounds = zip(
        caps.repeat(2, 2).astype("u1"), *(x.astype("<u2") for x in limits), norms, strict=True
    )
    centre = caps.reshape(-1, 2)[: len(weights) // 4].mean() // 2
    expected = [
        to_line(panels.astype("i1"), weights.sum(0).astype("<i4")),
        *(to_line(*parts) for parts in bounds),
        to_line(np.uint8(centre)),
    ]
    matrix = (signed + 128 * (dtype == np.uint8)).astype(dtype)
    assert pack_panels(matrix, layout="byte-panels-2").tobytes() == b"".join(expected)


@pytest.mark.parametrize("scale_bytes", [2, 4])
def test_nibble_panels(scale_bytes):
    weights, points = rng.integers(0, 256, (21, 3, 8), np.uint8), rng.integers(0, 16, (21, 4), "u1")
    scales = rng.integers(0, 2**15, (21, 3), np.uint32) << 16
    stored = scales if scale_bytes == 4 else (scales >> 16).astype("<u2")
    by_column = [
        padded(x, 16, 1) for x in (weights.reshape(21, -1).view("<u4"), stored, points[:, :3])
    ]
    expected = b"".join(to_line(*(x[i : i + 16].T for x in by_column)) for i in (0, 16))
    fields = {"depth": 40, "columns": 21, "block": 16, "bits": 4, "point_bytes": 1}
    operands = weights, scales.view(np.float32), points[:, 0::2] | points[:, 1::2] << 4
    assert pack_nibbles(*operands, scale_bytes=scale_bytes, **fields).tobytes() == expected
