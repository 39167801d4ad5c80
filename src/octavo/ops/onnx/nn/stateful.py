"""The layers of language models that keep a state of fixed size instead of a growing cache."""

import math
from operator import index
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidValueError
from octavo.graph.assumptions import equal_share, require_at_most
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.build import op
from octavo.ops.core.operands import check_choice, widened
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    constants,
    expand,
    require_rank,
    require_shape,
    widen_value,
    zero_of,
)
from octavo.ops.core.table import composite, operator
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import sliced


@composite("CausalConvWithState", WIDE_FLOATS)
def causal_conv_with_state(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Value, Value]:
    check_choice("activation", activation, ("none", "silu", "swish"))
    require_at_most(1, dilation, f"dilation is {dilation}, but must be positive")
    batch, channels, length = require_rank(x, 3, "the input")
    history = (require_rank(weight, 3, "weight")[2] - 1) * dilation
    past_state = past_state or expand(zero_of(x.dtype), (batch, channels, history))
    require_shape(past_state, (batch, channels, history), "past_state")
    if length == 0:
        return x, past_state
    joined = op.Concat(past_state, x, axis=2)
    operands = (value and widen_value(value) for value in (joined, weight, bias))
    y = op.Conv(*operands, dilations=[dilation], group=index(channels))
    y = y if activation == "none" else op.Swish(y)
    return cast_to(y, x.dtype), sliced(joined, 2, length, length + history)


def _linear_attention_rule(
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int,
    update_rule: str,
    **_: Any,
) -> tuple[TensorType, ...]:
    check_choice("update_rule", update_rule, ("linear", "gated", "delta", "gated_delta"))
    if bool(decay) != ("gated" in update_rule) or bool(beta) != ("delta" in update_rule):
        raise InvalidValueError(f"decay and beta do not suit update_rule={update_rule!r}")
    heads = v_num_heads or kv_num_heads
    readers = max(q_num_heads, heads)
    counts = q_num_heads, kv_num_heads, heads
    if min(counts) < 1 or heads % kv_num_heads or readers % q_num_heads or readers % heads:
        raise InvalidValueError(f"the numbers of heads {list(counts)} do not divide each other")
    batch, length, width = require_rank(query, 3, "query")
    key_size = equal_share(width, q_num_heads, f"{width} features do not make {q_num_heads} heads")
    value_size = require_rank(value, 3, "value")[2] // heads
    require_shape(key, (batch, length, kv_num_heads * key_size), "key")
    require_shape(value, (batch, length, heads * value_size), "value")
    for name, gate, widths in (
        ("decay", decay, (heads, heads * key_size)),
        ("beta", beta, (1, heads)),
    ):
        if gate:
            last = require_rank(gate, 3, name)[2]
            require_shape(gate, (batch, length, last if last in widths else heads), name)
    state = (heads, key_size, value_size)
    if past_state:
        require_shape(past_state, (batch, *state), "past_state")
    state_type = (past_state or query).dtype
    return (
        TensorType(query.dtype, (batch, length, readers * value_size)),
        TensorType(state_type, (batch, *state)),
        TensorType(state_type, (batch, length, *state)),
    )


@operator("LinearAttention", WIDE_FLOATS, rule=_linear_attention_rule)
def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past_state: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    outputs: int = 1,
) -> tuple[Array, ...]:
    """`chunk_size` is only a hint about speed."""
    result, final, history = _linear_attention_rule(
        *constants(query, key, value, past_state, decay, beta),
        q_num_heads=q_num_heads,
        kv_num_heads=kv_num_heads,
        v_num_heads=v_num_heads,
        update_rule=update_rule,
    )
    batch, length, heads, key_size, value_size = map(index, history.shape)
    readers = max(q_num_heads, heads)

    def by_head(x: Array, count: int, wanted: int) -> Array:
        """Return `[T, B, heads, wanted / heads, D]`, repeating each of `count` heads as needed."""
        size = x.shape[2] // count
        split = widened(x).reshape(batch, length, count, size).repeat(wanted // count, axis=2)
        return split.reshape(batch, length, heads, wanted // heads, size).swapaxes(0, 1)

    q, k = by_head(query, q_num_heads, readers), by_head(key, kv_num_heads, heads)
    v = by_head(value, heads, heads)
    kept = None if decay is None else np.exp(by_head(decay, heads, heads)).mT
    rates = None if beta is None else by_head(beta, beta.shape[2], heads)
    state = np.zeros(final.shape, q.dtype) if past_state is None else past_state.astype(q.dtype)
    y = np.empty((*q.shape[:-1], value_size), q.dtype)
    states = np.empty(history.shape if outputs > 2 else 0, history.dtype)
    for t in range(length):
        if kept is not None:
            state *= kept[t]
        state += k[t].mT * (v[t] if rates is None else rates[t] * (v[t] - k[t] @ state))
        y[t] = q[t] @ state
        if outputs > 2:
            states[:, t] = state
    y *= scale or 1 / math.sqrt(key_size)
    merged = y.swapaxes(0, 1).reshape(result.shape).astype(result.dtype)
    return merged, state.astype(final.dtype), states
