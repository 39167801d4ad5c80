"""DeepSeek's router for a mixture of experts, which picks groups of experts and then experts."""

from operator import index

import numpy as np

from octavo.errors import InvalidValueError
from octavo.graph.assumptions import equal_share, require_at_most
from octavo.graph.dims import product
from octavo.graph.expression import apply
from octavo.graph.nodes import Value
from octavo.ops.core.build import compute, op
from octavo.ops.core.shorthand import WIDE_FLOATS, expand, refuse, require_rank, require_shape
from octavo.ops.core.table import composite
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import reshaped


def _among_best(scores: Value, count: int, name: str) -> Value:
    """Mark the `count` highest of each row."""
    for low, high in ((1, count), (count, scores.shape[1])):
        require_at_most(low, high, f"{name} is {count}, but must be from 1 to {scores.shape[1]}")
    _, best = op.TopK(scores, [count], outputs=2)
    marks, blank = (op.Expand(np.bool(v), list(x.shape)) for v, x in ((1, best), (0, scores)))
    return op.ScatterElements(blank, best, marks, axis=1)


@composite("com.microsoft.MoEGroupRouter", WIDE_FLOATS)
def group_router(
    logits: Value,
    expert_bias: Value,
    projection_weight: Value | None = None,
    *,
    top_k: int,
    group_topk: int = 2,
    n_group: int = 1,
    router_sentinel: float = -10000.0,
    topk_group: int = 1,
    outputs: int = 1,
) -> tuple[Value, ...]:
    """Give the logarithms of the chosen experts' scores. Or else, as the other two outputs, give
    every score with and without its bias."""
    refuse(projection_weight=projection_weight and outputs == 1)
    rows = reshaped(cast_to(logits, np.float32), (product(logits.shape[:-1]), logits.shape[-1]))
    if projection_weight:
        require_rank(projection_weight, 2, "projection_weight")
        rows = op.Gemm(rows, cast_to(projection_weight, np.float32), transB=1)
    tokens, experts = rows.shape
    require_shape(expert_bias, (experts,), "expert_bias")
    scores = op.Sigmoid(rows)
    biased = eligible = op.Add(scores, expert_bias)
    if outputs > 1 and (n_group, topk_group) != (1, 1):
        raise InvalidValueError("selection_scores and router_weights need one group")
    size = equal_share(experts, n_group, f"{experts} experts do not make {n_group} groups")
    require_at_most(top_k, topk_group * size, f"top_k={top_k} is more than the chosen groups hold")
    if topk_group != n_group:
        groups = reshaped(biased, (tokens, n_group, size))
        leaders, _ = op.TopK(groups, [min(group_topk, index(size))], outputs=2)
        kept = _among_best(op.ReduceSum(leaders, [2], keepdims=0), topk_group, "topk_group")
        kept = expand(reshaped(kept, (tokens, n_group, 1)), groups.shape)
        eligible = reshaped(op.Where(kept, groups, np.float32(-np.inf)), (tokens, experts))
    logarithms = compute(lambda score: apply("log", apply("max", score, 1e-20)), scores)
    routed = op.Where(
        _among_best(eligible, top_k, "top_k"), logarithms, np.float32(router_sentinel)
    )
    return cast_to(routed, logits.dtype), biased, scores
