"""Give kernels the integer divisions and matrix products that have none of their own."""

from __future__ import annotations

import numpy as np

from octavo.compiler.rewriting import Uses
from octavo.graph.dims import minimum, product
from octavo.graph.expression import Expr, apply, operand, transform, where
from octavo.graph.nodes import Node, Value
from octavo.ops.core.build import call, compute, op
from octavo.ops.core.shorthand import flatten_from
from octavo.ops.core.table import lookup
from octavo.ops.onnx.tensor.movement import reshaped


def divide_magnitudes(node: Node, _: Uses) -> Value | None:
    """A processor traps on a divisor of 0, and on the lowest integer over -1. So zeros are refused
    in a step before, and the division is of unsigned magnitudes, by at least 1."""
    if node.op not in ("Div", "Mod") or (dtype := node.outputs[0].dtype).kind not in "iu":
        return None
    a, b = node.operands
    if b.is_constant and product(b.shape) == 1 and b.constant.item() > 0 and dtype.itemsize > 2:
        return None  # It becomes a literal, by which a kernel multiplies.
    unsigned = np.dtype(f"u{dtype.itemsize}")

    def without_traps(expr: Expr) -> Expr:
        if expr.op != "div":
            return expr
        x, y = expr.arguments
        above, below = (apply("abs", part).cast(unsigned) for part in (x, y))
        checked = below | operand(2, np.dtype(np.int64)).cast(unsigned)
        size = (above / apply("max", checked, 1)).cast(dtype)
        return where((x < 0) ^ (y < 0), -size, size)

    def count_zeros(b: Expr, has_dividends: Expr) -> Expr:
        return apply("row_max", apply("equal", b, 0).cast(np.uint8)).cast(np.int64) * has_dividends

    zeros = compute(count_zeros, flatten_from(b, 0), minimum(product(a.shape), 1))
    check = call("octavo.RefuseZeroDivisors", reshaped(zeros, ()))
    definition = lookup(node.op).function(operand(0, dtype), operand(1, dtype), **node.attributes)
    expressions = tuple(transform([definition], without_traps))
    return call("octavo.Map", a, b, check, expressions=expressions)


def multiply_by_rows(node: Node, _: Uses) -> Value | None:
    """The GEMM kernels take only bytes. A sum along rows wraps just as the definition does."""
    if node.op != "MatMul" or node.outputs[0].dtype.kind not in "iu":
        return None
    a, b = node.operands
    if min(a.ndim, b.ndim) < 2:
        return None
    rows = op.Unsqueeze(a, [-2])
    columns = op.Unsqueeze(op.Transpose(b, perm=[*range(b.ndim - 2), b.ndim - 1, b.ndim - 2]), [-3])
    sums = compute(lambda a, b: apply("row_sum", a * b), rows, columns)
    return reshaped(sums, node.outputs[0].shape)
