"""Put the rows of a MatMulNBits in the order of their groups, so that it needs no `g_idx`.

GPTQ quantizes rows in the order of their importance, and `g_idx` says which group each fell in.
The groups are still as large as blocks. So sorting the weights' rows once, and the input's columns
on each run, gives an ordinary product, which has a kernel.
"""

from __future__ import annotations

import numpy as np

from octavo.compiler.rewriting import Uses
from octavo.graph.nodes import Node, Value
from octavo.ops.core.build import call, op
from octavo.ops.onnx.tensor.movement import reshaped


def sort_groups(node: Node, _: Uses) -> Value | None:
    if node.op != "com.microsoft.MatMulNBits" or not (g_idx := node.input(4)):
        return None
    (a, b), (scales, zero_points, bias) = node.operands[:2], map(node.input, (2, 3, 5))
    k, n, block_size = (node.attributes[name] for name in ("K", "N", "block_size"))
    if not g_idx.is_constant or not b.is_constant or 0 in b.shape:
        return None
    groups = g_idx.constant[:k]
    order = np.argsort(groups, kind="stable")
    if (groups[order] != np.arange(k) // block_size).any():
        return None
    if (order != np.arange(k)).any():
        a = op.Gather(a, order, axis=-1)
        rows = reshaped(b, (n, -(-k // block_size) * block_size * node.attributes["bits"] // 8))
        b = call("octavo.PermuteFields", rows, order, bits=node.attributes["bits"])
    # With `g_idx` the activations are never quantized.
    attributes = node.attributes | {"accuracy_level": 0}
    return call(node.op, a, b, scales, zero_points, None, bias, **attributes)
