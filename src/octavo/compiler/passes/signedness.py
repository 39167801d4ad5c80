"""Store a convolution's input with the signedness that the target's dot product takes.

The microkernel can then read its windows where they lie, instead of converting a copy of each.
"""

from __future__ import annotations

import math

from octavo.compiler.rewriting import Uses
from octavo.dtypes.elements import integer_limits
from octavo.graph.dims import typical
from octavo.graph.expression import Expr, apply, literal
from octavo.graph.nodes import Node, Value
from octavo.jit.targets.target import Target
from octavo.ops.core.build import as_value, call, compute

# This follows the name of a value that is stored with its top bit flipped.
FLIPPED = " (flipped)"
# With more filters than this, copying the windows is a small part of the work.
_MAX_FILTERS = 128


def match_signedness(target: Target, node: Node, _: Uses) -> Value | None:
    wanted = target.dot_input
    if node.op != "ConvInteger" or not target.has_dot or node.operands[0].dtype == wanted:
        return None
    x, w = node.operands[:2]
    filters, channels, *kernel = map(typical, w.shape)
    if filters > _MAX_FILTERS or channels % 4 or math.prod(kernel) == 1:
        return None

    def flip(value: Expr) -> Expr:
        return apply("xor", value.cast(wanted), literal(integer_limits(wanted)[0] or 128, wanted))

    flipped, zero_point = (compute(flip, v) for v in (x, node.input(2) or as_value(0, x.dtype)))
    flipped.name = x.name and x.name + FLIPPED
    return call(node.op, flipped, w, zero_point, node.input(3), **node.attributes)
