"""Make a size of a length that a model gives as data.

A node whose outputs' shapes depend on data runs on arrays, between two plans. For attention that
would be slow, and would happen in every layer. So the length is made the shape of a tensor, once,
and read back: that is the only such node, and the plan after it has the length as a symbol.
"""

import numpy as np

from octavo.dtypes.elements import element, to_onnx
from octavo.graph.nodes import Value, constant, topological_order, untyped

# The position of the input that gives the length of an operator's outputs.
LENGTH_INPUTS = {
    "com.microsoft.Attention": 6,
    "com.microsoft.DecoderMaskedMultiHeadAttention": 7,
    "com.microsoft.GroupQueryAttention": 6,
    "com.microsoft.MultiHeadAttention": 8,
}


def as_size(length: Value) -> Value:
    """Return a value with the same number, which arithmetic on shapes gives."""
    if not is_data(length):
        return length
    wide = untyped("Cast", length, to=to_onnx(element("int64")))
    shape = untyped("Reshape", wide, constant(np.ones(1, np.int64)))
    return untyped("Shape", untyped("ConstantOfShape", shape))


def is_data(value: Value) -> bool:
    """Whether a value depends on what an input holds, and not only on shapes."""
    sizes: set[Value] = set()
    for node in topological_order([value]):
        if node.op in ("Shape", "Size") or all(x in sizes or x.is_constant for x in node.operands):
            sizes.update(node.outputs)
    return value not in sizes and not value.is_constant
