"""Build with symbolic sizes, and hold the result against the same computation on arrays."""

import numpy as np

from octavo.graph.assumptions import Assumptions
from octavo.graph.dims import substitute
from octavo.graph.nodes import Node, TensorType, Value, constant
from octavo.ops.core.interpreter import compute_values, run_node


def placeholder(shape, dtype=np.float32):
    return Value(type=TensorType(np.dtype(dtype), tuple(shape)))


def holds(assumptions: Assumptions, symbols):
    """Return whether these values of the symbols meet everything that was required."""
    return all(substitute(size, symbols) >= 0 for size in assumptions.non_negative)


def shape_at(value, symbols):
    return tuple(substitute(size, symbols) for size in value.shape)


def run_at(outputs, feeds, symbols):
    """Interpret built values, as a plan would for these values of the symbols."""

    def run(node, inputs):
        if node.op == "octavo.Sizes":
            sizes = [substitute(size, symbols) for size in node.attributes["sizes"]]
            node = Node(node.op, [], [Value()], node.attributes | {"sizes": sizes})
        return run_node(node, inputs)

    return compute_values(outputs, feeds, run)


def listed(results):
    return results if isinstance(results, list) else [results]


def check_against_arrays(function, shapes, assignments, dtype=np.float32):
    """Check what `function` builds from symbolic inputs against what it folds from arrays.

    Every output must have a type. Wherever the recorded requirements hold, the arrays must be
    accepted and give the same types and contents. Return the assignments at which they held.
    """
    inputs = [placeholder(shape, dtype) for shape in shapes]
    with Assumptions().recording() as assumptions:
        outputs = listed(function(*inputs))
    assert all(output.type for output in outputs)
    random = np.random.default_rng(0)
    covered = [symbols for symbols in assignments if holds(assumptions, symbols)]
    for symbols in covered:
        arrays = [np.asarray(random.integers(1, 9, shape_at(x, symbols)), dtype) for x in inputs]
        expected = [value.constant for value in listed(function(*map(constant, arrays)))]
        actual = run_at(outputs, dict(zip(inputs, arrays, strict=True)), symbols)
        for output, got, wanted in zip(outputs, actual, expected, strict=True):
            assert (output.dtype, shape_at(output, symbols)) == (wanted.dtype, wanted.shape), (
                symbols
            )
            np.testing.assert_array_equal(got, wanted, str(symbols), strict=True)
    return covered
