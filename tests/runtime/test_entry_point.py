"""The native function works out sizes and guards as Python's integers would."""

import numpy as np
import pytest

from octavo.errors import TooLargeError
from octavo.graph.dims import maximum, minimum, substitute, symbol
from octavo.jit import targets
from octavo.runtime.assembly import assemble
from octavo.runtime.buffers import View
from octavo.runtime.executor import Executor

A, B = symbol("a"), symbol("b")
OPERATIONS = (
    lambda x, y: x + y,
    lambda x, y: x - y,
    lambda x, y: x * y,
    lambda x, y: x // maximum(1, y),
    minimum,
    maximum,
)


def executor_for(shape, guards=()):
    """Return a plan with no steps, whose one output has this shape and no elements."""
    source = View.dense(np.dtype(np.uint8), (A, B), kind="input")
    output = View.dense(np.dtype(np.uint8), (0, *shape), kind="output")
    return Executor(assemble([], [source], [output], guards, targets.current()), [], [], 1)


@pytest.mark.parametrize("seed", range(20))
def test_sizes_and_guards(seed):
    rng, sizes = np.random.default_rng(seed), [A, B, 3, 7]
    for _ in range(8):
        x, y = (sizes[i] for i in rng.integers(len(sizes), size=2))
        sizes.append(OPERATIONS[rng.integers(len(OPERATIONS))](x, y))
    shape, guard = [minimum(50, maximum(0, size)) for size in sizes[-4:]], sizes[-1] - A
    executor = executor_for(shape, [guard])
    for a, b in rng.integers(0, 12, (10, 2)).tolist():
        values, binding = {"a": a, "b": b}, executor.bind(((a, b),))
        assert (binding is not None) == (substitute(guard, values) >= 0)
        if binding:
            assert binding.outputs[0][0] == (0, *(substitute(size, values) for size in shape))


def test_a_size_that_overflows_is_refused():
    with pytest.raises(TooLargeError):
        executor_for([A * A * B * B]).bind(((2**16, 2**16),))
