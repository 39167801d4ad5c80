"""Gather embeddings from the packed weights that they are tied to, so that those are held once."""

from __future__ import annotations

from octavo.compiler.lowering.weight_only import packed_blocks
from octavo.compiler.rewriting import Uses, made_by
from octavo.graph.nodes import Node, Value
from octavo.jit.values import F32, LANES, U8
from octavo.ops.core.build import op
from octavo.ops.onnx.tensor.movement import reshaped

# A panel has this many bytes of each of its columns side by side.
_WORD = 4


def gather_from_packed(node: Node, uses: Uses) -> Value | None:
    """A row of the table is a column of a MatMulNBits. Each of its bytes is gathered by itself."""
    if node.op != "Gather":
        return None
    table, rows = node.operands
    if not table.is_constant or table.dtype != U8 or node.attributes["axis"] % table.ndim:
        return None
    if not (gemm := _product_with(table, uses)) or gemm.attributes["N"] != table.shape[0]:
        return None
    panels, layout = packed_blocks(gemm)
    # Looking these up checks the indices, and lets them be negative, as the table would.
    starts = op.Gather(_positions(layout.columns, LANES, _WORD, layout.panel_bytes), rows)
    places = _positions(layout.scales_at // LANES, _WORD, 1, LANES * _WORD)
    offsets = op.Add(reshaped(starts, (*rows.shape, 1)), places)
    return reshaped(op.Gather(panels, offsets), node.outputs[0].shape)


def _positions(count: int, group: int, stride: int, group_stride: int) -> Value:
    """Return where items lie that are stored in groups."""
    items = op.Range(0, count, 1)
    return op.Add(op.Mul(op.Div(items, group), group_stride), op.Mul(op.Mod(items, group), stride))


def _product_with(table: Value, uses: Uses) -> Node | None:
    """Find a product whose kernel packs these same bytes."""
    for node in (node for readers in uses.readers.values() for node in readers):
        if node and node.op == "com.microsoft.MatMulNBits" and not node.input(4):
            x, weights, *_ = node.operands
            has_kernel = x.dtype == F32 and all(v.is_constant for v in node.operands[1:])
            if has_kernel and 0 not in table.shape and _unshaped(weights) is _unshaped(table):
                return node
    return None


def _unshaped(x: Value) -> Value:
    while move := made_by(x, "Reshape", "Identity"):
        x = move.operands[0]
    return x
