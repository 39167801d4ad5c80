"""Linear attention, and the convolution, gates and normalization around it."""

from operator import index

from octavo.errors import InvalidValueError
from octavo.graph.nodes import Value
from octavo.ops.core.build import op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    flatten_from,
    refuse,
    require_rank,
    require_shape,
    widen_value,
)
from octavo.ops.core.table import composite
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.math.matmul import oriented
from octavo.ops.onnx.nn.normalization import normalize
from octavo.ops.onnx.tensor.movement import reshaped


@composite("com.microsoft.LinearAttention", WIDE_FLOATS)
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Value, ...]:
    """Here `kv_num_heads` counts the value heads, and the keys may have fewer."""
    refuse(state_window=state_window)
    key_heads = index(key.shape[-1] * q_num_heads // query.shape[-1])
    results = op.LinearAttention(
        *(query, key, value, past_state, decay, beta),
        q_num_heads=q_num_heads,
        kv_num_heads=key_heads,
        v_num_heads=kv_num_heads,
        chunk_size=chunk_size,
        scale=scale,
        update_rule=update_rule,
        outputs=2,
    )
    return tuple(results)


@composite("com.microsoft.CausalConvWithState", WIDE_FLOATS)
def causal_conv_with_state(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    input_channel_offset: int = 0,
    input_channels: int = 0,
    ndim: int = 1,
    state_channels_last: int = -1,
    state_length: int = 0,
    state_update_capacity: int = 0,
    state_window: int = 0,
    outputs: int = 1,
) -> tuple[Value, ...]:
    """With `channels_last`, the channels may take several axes."""
    refuse(
        input_channel_offset=input_channel_offset,
        input_channels=input_channels,
        ndim=ndim != 1,
        state_channels_last=state_channels_last not in (-1, channels_last),
        state_length=state_length,
        state_update=outputs > 2,
        state_update_capacity=state_update_capacity,
        state_window=state_window,
    )

    def inward(value: Value) -> Value:
        return oriented(flatten_from(value, 2), 1) if channels_last else value

    def outward(value: Value) -> Value:
        if not channels_last:
            return value
        return reshaped(oriented(value, 1), (value.shape[0], value.shape[2], *x.shape[2:]))

    operands = inward(x), weight, bias, past_state and inward(past_state)
    results = op.CausalConvWithState(*operands, activation=activation, dilation=dilation, outputs=2)
    return tuple(map(outward, results))


@composite("com.microsoft.LinearAttentionGate", WIDE_FLOATS)
def linear_attention_gate(
    a: Value, dt_bias: Value, decay_scale: Value, b: Value | None = None, *, outputs: int = 1
) -> tuple[Value, Value | None]:
    if outputs > 1 and not b:
        raise InvalidValueError("the output beta needs the input b")
    decay = op.Mul(decay_scale, op.Softplus(op.Add(widen_value(a), dt_bias)))
    return cast_to(decay, a.dtype), b and op.Sigmoid(b)


@composite("com.microsoft.GatedRMSNorm", WIDE_FLOATS)
def gated_rms_norm(
    x: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5
) -> Value:
    check_choice("activation", activation, ("silu", "swish", "sigmoid"))
    require_shape(gate, x.shape, "gate")
    (size,) = require_rank(scale, 1, "scale")
    groups = reshaped(widen_value(x), (*x.shape[:-1], x.shape[-1] // size, size))
    y = reshaped(normalize(groups, scale, None, epsilon, center=False), x.shape)
    opening = op.Sigmoid if activation == "sigmoid" else op.Swish
    return cast_to(op.Mul(y, opening(widen_value(gate))), x.dtype)
