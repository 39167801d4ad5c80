"""Tensors of every dtype and scheme, and what they should hold, worked out without Octavo."""

import numpy as np
from hypothesis import settings

import octavo as oc
from octavo.dtypes.dtype import DTYPES

PLAIN = [dtype for dtype in DTYPES.values() if not dtype.is_quantized]
QUANTIZED = [dtype for dtype in DTYPES.values() if dtype.is_quantized]
INTEGERS = [dtype for dtype in PLAIN if dtype.working.kind in "iu"]
SCHEMES = ("tensor", "first axis", "last axis", "blocks")


def examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True, database=None)


def name_of(dtype):
    return dtype.name


def wrapped(numbers, dtype):
    """Wrap Python integers into a type's range."""
    return (np.asarray(numbers).astype(object) - dtype.min) % 2**dtype.bits + dtype.min


def random_values(rng, dtype, shape):
    """Return values of a plain dtype in its working type. Integers favour their limits."""
    if dtype is oc.bool:
        return rng.random(shape) < 0.5
    if dtype.is_floating_point:
        values = rng.uniform(-4 if dtype.is_signed else 0.25, 4, shape)
        return np.asarray(values).astype(dtype.numpy).astype(dtype.working)
    anywhere = rng.integers(dtype.min, dtype.max, shape, dtype.working, endpoint=True)
    edges = [dtype.min, dtype.min + 1, dtype.max, dtype.max - 1, max(-1, dtype.min), 0, 1, 2, 3]
    return np.where(
        rng.random(shape) < 0.5, anywhere, rng.choice(np.array(edges, dtype.working), shape)
    )


def random_quantized(rng, dtype, scheme, shape, block_size=4):
    """Return a quantized tensor, and its real values."""
    integers = random_values(rng, dtype.storage, shape)
    if dtype.bits > 16:  # Neighbours that float32 does not tell apart would have no one order.
        integers &= -(2**12)
    axis = {"tensor": None, "first axis": 0}.get(scheme, len(shape) - 1)
    block_size *= scheme == "blocks"
    sizes = () if axis is None else (shape[axis],)
    if block_size:
        sizes = (*shape[:-1], -(-shape[-1] // block_size))
    scales = rng.uniform(2, 4, sizes) / 2**dtype.bits
    zero_points = random_values(rng, dtype.storage, sizes)
    made = oc.from_int_repr(
        oc.tensor(integers, dtype.storage), scales, zero_points, axis, block_size
    )

    def spread(parameter):
        if block_size:
            return np.repeat(parameter, block_size, -1)[..., : shape[-1]]
        return np.reshape(parameter, (-1, *[1] * (len(shape) - 1))) if axis == 0 else parameter

    steps = (integers.astype(np.int64) - spread(zero_points)).astype(np.float32)
    return made, np.asarray(steps * spread(np.asarray(scales, np.float32)))


def values(x):
    """Return what a tensor holds in one of NumPy's own types."""
    return x.numpy() if x.is_quantized else x.numpy().astype(x.dtype.working)


def assert_identical(actual, expected):
    """Require the same dtype, shape, bits and quantization parameters."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.is_quantized:
        assert actual.qscheme() == expected.qscheme()
        kind = expected.qscheme().partition("_affine")[0]
        names = [f"q_{kind}_{part}" for part in ("scales", "zero_points", "axis")]
        names = ["q_scale", "q_zero_point"] if kind == "per_tensor" else names
        for name in names + ["q_per_block_size"] * (kind == "per_block"):
            np.testing.assert_array_equal(getattr(actual, name)(), getattr(expected, name)())
        actual, expected = actual.int_repr(), expected.int_repr()
    assert actual.numpy().tobytes() == expected.numpy().tobytes()
