"""Map each node to steps: choose a layout for each value and a kernel for each node."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping
from functools import cache

from octavo.compiler.fusion import Fusion, chains_of
from octavo.compiler.lowering import maps
from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.graph.nodes import Graph, Node
from octavo.jit.targets.target import Target
from octavo.ops.core.interpreter import blaming
from octavo.runtime.assembly import Step

# The operators that may be the anchors of a `Fusion`. A node by itself is one chain.
_CHAIN_LOWERINGS = {
    "octavo.Map": "maps:lower_map",
    "MatMul": "gemm:matrix_products",
    "MatMulInteger": "gemm:matrix_products",
    "com.microsoft.MatMulNBits": "gemm:matrix_products",
    "Conv": "convolution:convolution",
    "ConvInteger": "convolution:convolution",
    "MaxPool": "convolution:pool",
    "AveragePool": "convolution:pool",
    "octavo.SumPool": "convolution:pool",
    "octavo.Resample": "resampling:resample",
    "octavo.Attention": "attention:attention",
}
_LOWERINGS = {
    "Reshape": "movement:reshape",
    "Transpose": "movement:transpose",
    "Slice": "movement:slice_axes",
    "Expand": "movement:expand",
    "BitCast": "movement:bit_cast",
    "Concat": "movement:concat",
    "Gather": "indexing:gather",
    "GatherElements": "indexing:gather",
    "GatherND": "indexing:gather",
    "ScatterElements": "indexing:scatter",
    "ScatterND": "indexing:scatter",
    "octavo.OverlapAdd": "indexing:overlap_add",
    "octavo.Recur": "rnn:recurrence",
    "octavo.GroupedMatMul": "grouped_gemm:grouped_product",
    "octavo.IntegerAttention": "integer_attention:integer_attention",
    "LinearAttention": "linear_attention:linear_attention",
    "octavo.EmbeddingBag": "embedding_bag:embedding_bag",
    "CumSum": "indexing:cumulative_sum",
    "CumProd": "indexing:cumulative_sum",
    "octavo.RefuseZeroDivisors": "indexing:refuse_zero_divisors",
    "TopK": "ranking:top_k",
    "octavo.SuppressBoxes": "ranking:suppress_boxes",
    "octavo.WarpingMoves": "ranking:warping_moves",
    "octavo.WeightedGather": "sampling:weighted_gather",
    "RoiAlign": "sampling:roi_align",
    "octavo.Forest": "classical:forest",
    "octavo.CouplePairs": "classical:couple_pairs",
    "octavo.FindNumbers": "classical:find_numbers",
    "octavo.LookUp": "indexing:look_up",
    "Range": "movement:count",
    "octavo.Sizes": "movement:sizes",
    "octavo.Append": "movement:append",
    "octavo.ObserveRange": "maps:observe_range",
}
# These also take the function that lowers the nodes of their bodies.
_CONTROL_LOWERINGS = {"If": "control_flow:branch", "Loop": "control_flow:loop"}


@cache
def _function(name: str) -> Callable[..., None]:
    """Importing every module here would take longer than compiling a small graph does."""
    return pkgutil.resolve_name(f"{__name__}.{name}")


def lower(
    graph: Graph,
    target: Target,
    float_reasons: Mapping[str, str],
    on_step: Callable[[Step], None] = lambda _: None,
    *,
    decodes: bool,
) -> Schedule:
    """`on_step` hears of steps soon after they are added. `decodes` is for a graph that has no
    KV caches itself, but shares its weights with a branch that does."""
    schedule = Schedule(graph, target, float_reasons, maps.copy, decodes=decodes)
    for node in schedule.nodes:
        earlier = len(schedule.steps)
        _lower_node(schedule, node)
        for step in schedule.steps[earlier:]:
            on_step(step)
    for value, result in zip(graph.outputs, schedule.outputs, strict=True):
        schedule.copy(schedule.view(value), result)
    return schedule


def _lower_node(schedule: Schedule, node: Node) -> None:
    chains = chains_of(node)
    schedule.node = anchor = chains[0].anchor
    try:
        with blaming(anchor):
            if anchor.op in _CHAIN_LOWERINGS:
                _function(_CHAIN_LOWERINGS[anchor.op])(schedule, chains)
            elif anchor.op in _LOWERINGS:
                _function(_LOWERINGS[anchor.op])(schedule, node)
            elif anchor.op in _CONTROL_LOWERINGS:
                _function(_CONTROL_LOWERINGS[anchor.op])(schedule, node, _lower_node)
            else:
                raise NoKernel(f"{node.op} has no kernel")
    except NoKernel as reason:
        if isinstance(node, Fusion):
            for member in node.members:
                _lower_node(schedule, member)
        else:
            with blaming(node):
                schedule.run_in_numpy(node, str(reason))
