"""Find the constants that need only 16 bits, and keep them from being widened as a whole."""

from __future__ import annotations

import numpy as np

from octavo.compiler.fusion import has_trait
from octavo.compiler.rewriting import Uses, made_by
from octavo.dtypes.elements import Array, is_float
from octavo.graph.expression import operand
from octavo.graph.nodes import Node, Value
from octavo.jit.values import F32
from octavo.ops.core.build import call
from octavo.ops.core.table import Trait
from octavo.ops.onnx.math.casting import cast_to

# Weights are examined this many at a time, which fit in the cache.
_CHUNK = 2**16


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


def narrowest_exact_type(weights: Array) -> str:
    """Name a 16-bit type that holds all of some float32 weights exactly, if there is one. Many
    checkpoints are published in such a type, and exporters widen them."""
    elements = weights.ravel("K")
    chunks = [elements[start : start + _CHUNK] for start in range(0, elements.size, _CHUNK)]
    tests = {"float16": _fits_float16, "bfloat16": _fits_bfloat16}
    return next((name for name, fits in tests.items() if all(map(fits, chunks))), "")


def _fits_float16(x: Array) -> bool:
    """A float16 has 13 bits less of mantissa, and is a whole multiple of its smallest value."""
    if np.bitwise_or.reduce(x.view(np.uint32)) & 0x1FFF or not np.abs(x).max() <= 65504:
        return False
    multiples = x * 2.0**24
    return bool((np.rint(multiples) == multiples).all())


def _fits_bfloat16(x: Array) -> bool:
    return not np.bitwise_or.reduce(x.view(np.uint32)) & 0xFFFF and not np.isnan(x).any()


def gather_before_widening(node: Node, _: Uses) -> Value | None:
    if node.op != "Gather" or not (table := before_widening(node.operands[0])):
        return None
    return cast_to(call(node.op, table, node.operands[1], **node.attributes), F32)
