"""Gated residual connections, and hyper-connections, which keep several residual streams."""

import math
from functools import reduce
from operator import add, index

import numpy as np

from octavo.errors import InvalidValueError
from octavo.graph.assumptions import equal_share, require_at_most
from octavo.graph.dims import product
from octavo.graph.expression import Expr, apply, where
from octavo.graph.nodes import Value
from octavo.ops.core.build import compute, op
from octavo.ops.core.shorthand import WIDE_FLOATS, refuse, require_rank, require_shape
from octavo.ops.core.table import composite
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.nn.activations import sigmoid
from octavo.ops.onnx.nn.normalization import normalize
from octavo.ops.onnx.tensor.movement import reshaped, sliced


@composite("com.microsoft.GatedAdd", WIDE_FLOATS)
def gated_add(x: Value, y: Value, gate: Value, gate_weight: Value | None = None) -> Value:
    refuse(gate_weight=gate_weight)
    require_shape(y, x.shape, "Y")
    require_shape(gate, (*x.shape[:-1], 1), "gate")
    return op.Add(x, op.Mul(y, gate))


def _streams(x: Value, num_branches: int) -> Value:
    """Return float32 `[..., branches, features]`. With `num_branches`, `x` has them as one axis."""
    problem = f"shape {list(x.shape)} does not suit num_branches={num_branches}"
    require_at_most(0, num_branches, problem)
    require_at_most(1 if num_branches else 2, x.ndim, problem)
    if num_branches:
        features = equal_share(x.shape[-1], num_branches, problem)
        x = reshaped(x, (*x.shape[:-1], num_branches, features))
    return cast_to(x, np.float32)


def _gates(gates: Value, streams: Value, name: str) -> Value:
    """Shape gates for each branch, or for each of its features, to broadcast against streams."""
    *leading, branches, features = streams.shape
    last = gates.shape[len(leading) :]
    by_feature = last in ((branches, features), (branches * features,))
    require_shape(gates, (*leading, *(last if by_feature else (branches, 1)[: len(last)])), name)
    return reshaped(cast_to(gates, np.float32), (*leading, branches, features if by_feature else 1))


def _sum_of_products(left: Value, right: Value, axis: int) -> Value:
    """Sum along a short axis, which is kept, as one elementwise step."""
    count = index(left.shape[axis])
    parts = (sliced(value, axis, i, i + 1) for value in (left, right) for i in range(count))
    return compute(lambda *x: reduce(add, (x[i] * x[count + i] for i in range(count))), *parts)


@composite("com.microsoft.BranchwiseRMSNorm", WIDE_FLOATS)
def branchwise_rms_norm(
    x: Value, scale: Value | None = None, *, epsilon: float = 1e-5, num_branches: int = 0
) -> Value:
    streams = _streams(x, num_branches)
    scale = scale or op.Identity(np.ones((), np.float32))
    if scale.shape == (product(streams.shape[-2:]),):
        scale = reshaped(scale, streams.shape[-2:])
    return reshaped(normalize(streams, scale, None, epsilon, center=False, dtype=x.dtype), x.shape)


@composite("com.microsoft.HyperConnectionPreMix", WIDE_FLOATS)
def pre_mix(x: Value, mix: Value, *, num_branches: int = 0, reduction_scale: float = 1.0) -> Value:
    streams = _streams(x, num_branches)
    total = _sum_of_products(streams, _gates(mix, streams, "pre_mix"), -2)
    scaled = compute(lambda total: (total * reduction_scale).cast(x.dtype), total)
    return reshaped(scaled, (*streams.shape[:-2], streams.shape[-1]))


@composite("com.microsoft.HyperConnectionPostMix", WIDE_FLOATS)
def post_mix(
    x: Value,
    block_output: Value,
    mix: Value,
    stream_mix: Value | None = None,
    *,
    num_branches: int = 0,
) -> Value:
    streams = _streams(x, num_branches)
    *leading, branches, features = streams.shape
    require_shape(block_output, (*leading, features), "block_output")
    block = reshaped(cast_to(block_output, np.float32), (*leading, 1, features))
    injected = op.Mul(_gates(mix, streams, "post_mix"), block)
    if stream_mix:
        require_shape(stream_mix, (*leading, branches, branches), "stream_mix")
        weights = reshaped(cast_to(stream_mix, np.float32), (*stream_mix.shape, 1))
        sources = reshaped(streams, (*leading, branches, 1, features))
        streams = reshaped(_sum_of_products(weights, sources, -3), streams.shape)
    return reshaped(cast_to(op.Add(streams, injected), x.dtype), x.shape)


@composite("com.microsoft.EngramGate", WIDE_FLOATS)
def engram_gate(
    key: Value,
    query: Value,
    value: Value,
    key_norm_scale: Value,
    query_norm_scale: Value,
    conv_norm_scale: Value | None = None,
    *,
    epsilon: float = 1e-5,
    outputs: int = 1,
) -> tuple[Value, ...]:
    """Let a value into each stream as far as its key agrees with that stream's query."""
    batch, length, _, features = require_rank(key, 4, "key")
    require_shape(query, key.shape, "query")
    require_shape(value, (batch, length, features), "value")

    def normalized(x: Value, scale: Value) -> Value:
        return normalize(x, scale, None, epsilon, center=False, dtype=np.dtype(np.float32))

    def gated(key: Expr, query: Expr, value: Expr) -> Expr:
        dot = apply("row_sum", key * query) / math.sqrt(index(features))
        root = apply("sqrt", apply("max", apply("abs", dot), 1e-6))
        return sigmoid(where(dot > 0, root, where(dot < 0, -root, dot))) * value.cast(np.float32)

    pair = normalized(key, key_norm_scale), normalized(query, query_norm_scale)
    y = cast_to(compute(gated, *pair, reshaped(value, (batch, length, 1, features))), key.dtype)
    if outputs == 1:
        return (y,)
    if not conv_norm_scale:
        raise InvalidValueError("the output gated_value_normed needs the input conv_norm_scale")
    return y, cast_to(normalized(y, conv_norm_scale), key.dtype)
