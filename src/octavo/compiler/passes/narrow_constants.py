"""Keep constants that a model stores in 16 bits from being widened as a whole."""

from __future__ import annotations

from octavo.compiler.fusion import has_trait
from octavo.compiler.rewriting import Uses, made_by
from octavo.dtypes.elements import is_float
from octavo.graph.expression import operand
from octavo.graph.nodes import Node, Value
from octavo.jit.values import F32
from octavo.ops.core.build import call
from octavo.ops.core.table import Trait
from octavo.ops.onnx.math.casting import cast_to


def before_widening(x: Value) -> Value | None:
    """Return a float32 constant in float16 or bfloat16, if it was cast from that and only moved."""
    if not x.is_constant or x.dtype != F32:
        return None
    moves: list[Node] = []
    while (node := x.producer) and (has_trait(node, Trait.MOVEMENT) or node.op == "Identity"):
        moves.append(node)
        x = node.operands[0]
    if not (cast := made_by(x, "octavo.Map")) or len(cast.operands) != 1:
        return None
    (x,) = cast.operands
    is_narrow = is_float(x.dtype) and x.dtype.itemsize == 2
    if not is_narrow or cast.attributes["expressions"] != (operand(0, x.dtype).cast(F32),):
        return None
    for move in reversed(moves):
        x = call(move.op, x, *move.inputs[1:], **move.attributes)
    return x


def gather_before_widening(node: Node, _: Uses) -> Value | None:
    if node.op != "Gather" or not (table := before_widening(node.operands[0])):
        return None
    return cast_to(call(node.op, table, node.operands[1], **node.attributes), F32)
