"""GatedDeltaNet: linear attention with its gates' activations and its normalization built in."""

from operator import index

import numpy as np

from octavo.errors import InvalidValueError
from octavo.graph.assumptions import equal_share
from octavo.graph.dims import Size, product
from octavo.graph.expression import Expr, apply
from octavo.graph.nodes import Value
from octavo.ops.core.build import compute, op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.shorthand import WIDE_FLOATS, flatten_from, refuse, require_rank, require_shape
from octavo.ops.core.table import composite
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.math.matmul import oriented
from octavo.ops.onnx.nn.activations import sigmoid, softplus
from octavo.ops.onnx.tensor.movement import reshaped, sliced


def _unpacked(packed: Value, state: Value) -> list[Value]:
    """Split queries, keys and values that lie side by side. The state gives their sizes."""
    _, heads, value_size, key_size = require_rank(state, 4, "initial_state")
    *tokens, width = packed.shape
    problem = f"{width} features do not suit a state of shape {list(state.shape)}"
    key_heads = equal_share(width - heads * value_size, 2 * key_size, problem)
    parts, start = [], index(0)
    for shape in ((key_heads, key_size), (key_heads, key_size), (heads, value_size)):
        stop = start + index(product(shape))
        parts.append(reshaped(sliced(packed, -1, start, stop), (*tokens, *shape)))
        start = stop
    return parts


def _unit_length(x: Expr) -> Expr:
    return x * (1 / apply("sqrt", apply("row_sum", x * x) + 1e-12))


def _log_decay(
    decay: Value, a_log: Value | None, dt_bias: Value | None, activation: str, lowest: float
) -> Value:
    """`decay` is `[batch, length, heads, 1 or key size]`."""
    if bool(a_log) != (activation != "none") or bool(dt_bias) != bool(a_log):
        raise InvalidValueError(f"a_log and dt_bias do not suit gate_activation={activation!r}")
    if not a_log or not dt_bias:
        return decay
    heads = decay.shape[2]
    require_shape(a_log, (heads,), "a_log")

    def activated(decay: Expr, a_log: Expr, dt_bias: Expr) -> Expr:
        if activation in ("softplus", "qwen"):
            return -apply("exp", a_log) * softplus(decay + dt_bias)
        return sigmoid(apply("exp", a_log) * (decay + dt_bias)) * lowest

    by_head = (reshaped(x, (heads, product(x.shape) // heads)) for x in (a_log, dt_bias))
    return compute(activated, decay, *by_head)


@composite("com.microsoft.GatedDeltaNet", WIDE_FLOATS)
def gated_delta_net(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    cu_seqlens: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    initial_state: Value | None = None,
    a_log: Value | None = None,
    dt_bias: Value | None = None,
    capture_count: Value | None = None,
    state_update_active: Value | None = None,
    *,
    beta_activation: str = "none",
    chunk_size: int = 64,
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    state_update_capacity: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Value, Value, Value]:
    """Tokens take one axis, or two for the batch and the length. The state has the values' axis
    before the keys'. Sequences of unequal length, and the capture of updates, are for servers."""
    refuse(
        cu_seqlens=cu_seqlens,
        capture_count=capture_count,
        state_update_active=state_update_active,
        state_update_capacity=state_update_capacity,
    )
    check_choice("beta_activation", beta_activation, ("none", "sigmoid"))
    check_choice("gate_activation", gate_activation, ("none", "softplus", "qwen", "sigmoid", "kda"))
    if not key and not value and initial_state:
        query, key, value = _unpacked(query, initial_state)
    if not key or not value:
        raise InvalidValueError("give both key and value, or neither and initial_state")
    check_choice("the number of axes of query", query.ndim, (3, 4))
    require_shape(key, query.shape, "key")
    tokens, heads = query.shape[:-2], require_rank(value, query.ndim, "value")[-2]
    batch: Size = tokens[0]
    if len(tokens) == 1:
        if not initial_state:
            raise InvalidValueError("tokens on one axis need initial_state, to give the batch size")
        batch = require_rank(initial_state, 4, "initial_state")[0]
    problem = f"{product(tokens)} tokens do not make {batch} sequences"
    length = tokens[1] if tokens[1:] else equal_share(tokens[0], batch, problem)

    def by_head(x: Value, name: str) -> Value:
        """Return float32 `[batch, length, heads, size]`."""
        count, *rest = x.shape[len(tokens) :] or (heads,)
        require_shape(x, (*tokens, count, *rest), name)
        return reshaped(cast_to(x, np.float32), (batch, length, count, product(rest)))

    q, k, v = by_head(query, "query"), by_head(key, "key"), by_head(value, "value")
    if qk_l2_norm:
        q, k = compute(_unit_length, q), compute(_unit_length, k)
    if decay:
        decay = by_head(decay, "decay")
        decay = _log_decay(decay, a_log, dt_bias, gate_activation, gate_lower_bound)
    if beta:
        beta = by_head(
            op.Sigmoid(cast_to(beta, np.float32)) if beta_activation != "none" else beta, "beta"
        )
    rows = [x and flatten_from(x, 2) for x in (q, k, v, decay, beta)]
    y, state = op.LinearAttention(
        *(*rows[:3], initial_state and oriented(initial_state, 1), *rows[3:]),
        q_num_heads=index(query.shape[-2]),
        kv_num_heads=index(key.shape[-2]),
        v_num_heads=index(heads),
        chunk_size=chunk_size,
        scale=scale,
        update_rule=update_rule,
        outputs=2,
    )
    no_updates = op.Expand(np.float32(0), [batch, 0])
    return reshaped(cast_to(y, query.dtype), value.shape), oriented(state, 1), no_updates
