"""Random tensors. A node with a `seed` gives the same values every time it runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.dtypes.elements import FLOATS, Array, Element, from_onnx, is_float
from octavo.errors import InvalidTypeError
from octavo.graph.nodes import TensorType, Value, constant
from octavo.ops.core.shorthand import require_rank
from octavo.ops.core.table import Trait, operator
from octavo.ops.onnx.tensor.movement import require_dimensions

# What `set_seed` last made, if it has been called.
_seeds: list["np.random.SeedSequence"] = []


def set_seed(seed: int) -> None:
    """Make the nodes that have no `seed` draw the same sequence of tensors from here on."""
    _seeds[:] = [np.random.SeedSequence(seed % 2**64)]


def _shaped_rule(*, shape: Sequence[int], dtype: int, **distribution: Any) -> TensorType:
    return TensorType(from_onnx(dtype), require_dimensions(shape))


def _like_rule(input: Value, *, dtype: int | None, **distribution: Any) -> TensorType:
    return TensorType(_dtype_like(input, dtype), input.shape)


def _multinomial_rule(input: Value, *, dtype: int, sample_size: int, seed: Any) -> TensorType:
    return TensorType(from_onnx(dtype), (require_rank(input, 2, "the input")[0], sample_size))


@operator("RandomNormal", rule=_shaped_rule, pure=False, traits=Trait.RANDOM)
def random_normal(
    *,
    shape: Sequence[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Array:
    return _normal(shape, from_onnx(dtype), mean, scale, seed)


@operator("RandomNormalLike", rule=_like_rule, pure=False, traits=Trait.RANDOM)
def random_normal_like(
    input: Array,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Array:
    return _normal(input.shape, _dtype_like(input, dtype), mean, scale, seed)


@operator("RandomUniform", rule=_shaped_rule, pure=False, traits=Trait.RANDOM)
def random_uniform(
    *,
    shape: Sequence[int],
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Array:
    return _uniform(shape, from_onnx(dtype), low, high, seed)


@operator("RandomUniformLike", rule=_like_rule, pure=False, traits=Trait.RANDOM)
def random_uniform_like(
    input: Array,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Array:
    return _uniform(input.shape, _dtype_like(input, dtype), low, high, seed)


@operator("Bernoulli", FLOATS, rule=_like_rule, pure=False, traits=Trait.RANDOM)
def bernoulli(input: Array, *, dtype: int | None = None, seed: float | None = None) -> Array:
    drawn = _generator(seed).random(input.shape) < input.astype(np.float64)
    return np.asarray(drawn).astype(_dtype_like(input, dtype))


@operator("Multinomial", FLOATS, rule=_multinomial_rule, pure=False, traits=Trait.RANDOM)
def multinomial(
    input: Array, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Array:
    """Draw classes from each row of unnormalized log-probabilities."""
    _multinomial_rule(constant(input), dtype=dtype, sample_size=sample_size, seed=seed)
    logits = input.astype(np.float64)
    cumulative = np.exp(logits - logits.max(axis=1, keepdims=True)).cumsum(axis=1)
    points = _generator(seed).random((len(logits), sample_size)) * cumulative[:, -1:]
    rows = zip(cumulative[:, :-1], points, strict=True)
    classes = [np.searchsorted(edges, row, "right") for edges, row in rows]
    return np.array(classes, from_onnx(dtype)).reshape(points.shape)


def _generator(seed: float | None) -> "np.random.Generator":
    if seed is None:
        return np.random.default_rng(_seeds[0].spawn(1)[0] if _seeds else None)
    return np.random.default_rng(int(np.float32(seed).view(np.uint32)))


def _dtype_like(input: Array | Value, dtype: int | None) -> Element:
    return input.dtype if dtype is None else from_onnx(dtype)


def _floats(values: Any, dtype: Element) -> Array:
    if not is_float(dtype):
        raise InvalidTypeError(f"the output must be of a float type, not {dtype}")
    return np.asarray(values).astype(dtype)


def _normal(
    shape: Sequence[int], dtype: Element, mean: float, scale: float, seed: float | None
) -> Array:
    return _floats(_generator(seed).standard_normal(tuple(shape)) * scale + mean, dtype)


def _uniform(
    shape: Sequence[int], dtype: Element, low: float, high: float, seed: float | None
) -> Array:
    values = _floats(_generator(seed).uniform(low, high, tuple(shape)), dtype)
    # Rounding to the output's type can reach `high`, which the range leaves out.
    return np.where(values >= high, _floats(low, dtype), values)
