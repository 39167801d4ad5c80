"""The rewrites, in order. Afterwards each node is one step, or only a view of another's result."""

from functools import partial

from octavo.compiler.passes.attention import fuse_attention, unflatten_softmax
from octavo.compiler.passes.block_products import multiply_blocks
from octavo.compiler.passes.canonical import canonicalize
from octavo.compiler.passes.cast_weights import dequantize_cast_weights
from octavo.compiler.passes.early_maps import map_before_moves
from octavo.compiler.passes.early_slices import slice_before_products
from octavo.compiler.passes.few_filters import spread_taps
from octavo.compiler.passes.group_order import sort_groups
from octavo.compiler.passes.hoisted_products import hoist_products
from octavo.compiler.passes.image_norms import average_by_lines, normalize_channels_last
from octavo.compiler.passes.integer_attention import fuse_integer_attention
from octavo.compiler.passes.integer_products import IntegerProducts
from octavo.compiler.passes.kernel_fusion import (
    fuse_epilogues,
    fuse_horizontally,
    fuse_range_observers,
    fuse_tables,
)
from octavo.compiler.passes.late_broadcasts import map_before_broadcasts, settle_range_tests
from octavo.compiler.passes.late_reshapes import LateReshapes
from octavo.compiler.passes.merging import merge_maps
from octavo.compiler.passes.narrow_constants import gather_before_widening
from octavo.compiler.passes.one_hot import gather_one_hot
from octavo.compiler.passes.pool_indices import find_pool_indices
from octavo.compiler.passes.quantized_movement import move_in_integers
from octavo.compiler.passes.row_results import join_row_maps
from octavo.compiler.passes.row_zero_points import absorb_row_zero_points
from octavo.compiler.passes.separable_pools import pool_by_axes
from octavo.compiler.passes.signedness import match_signedness
from octavo.compiler.passes.tables import Tables
from octavo.compiler.passes.tied_embeddings import gather_from_packed
from octavo.compiler.passes.wide_integers import divide_magnitudes, multiply_by_rows
from octavo.compiler.rewriting import common_subexpressions, rewrite
from octavo.graph.copying import bodies_of
from octavo.graph.nodes import Graph
from octavo.jit.targets.target import Target


def optimize(graph: Graph, target: Target) -> dict[str, str]:
    """Rewrite a typed graph in place. Return, by node name, why a product stays in float."""
    products = IntegerProducts()
    hoist_products(graph)
    for body in (body for node in graph.nodes() for body in bodies_of(node)):
        products.reasons |= optimize(body, target)
    rewrite(
        graph,
        common_subexpressions(),
        dequantize_cast_weights,
        move_in_integers,
        gather_before_widening,
        absorb_row_zero_points,
        multiply_blocks,
        sort_groups,
        gather_from_packed,
        unflatten_softmax,
        fuse_integer_attention,
        products.rule,
        fuse_attention,
        find_pool_indices,
        pool_by_axes,
        divide_magnitudes,
        multiply_by_rows,
        normalize_channels_last,
        average_by_lines,
        settle_range_tests,
        canonicalize,
        spread_taps,
    )
    while rewrite(graph, canonicalize):
        pass
    rewrite(
        graph,
        gather_one_hot,
        map_before_broadcasts,
        slice_before_products,
        partial(match_signedness, target),
        common_subexpressions(),
        Tables().rule,
        LateReshapes().rule,
    )
    merge_maps(graph, target)
    if rewrite(graph, map_before_moves):
        merge_maps(graph, target)
    join_row_maps(graph, target)
    fuse_epilogues(graph, target)
    fuse_tables(graph, target)
    fuse_range_observers(graph)
    fuse_horizontally(graph)
    return products.reasons
