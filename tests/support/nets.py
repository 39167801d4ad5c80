"""Small graphs that are computed as they are written, so that a test can size the next node."""

import numpy as np

from octavo.compiler.pipeline import schedule_stage
from octavo.engine.program import Program
from octavo.graph.dims import symbol
from octavo.graph.nodes import Graph, Node, TensorType, Value, constant
from octavo.jit import targets
from octavo.ops.core.interpreter import interpret, run_node


class Net:
    """`net.Add(x, y)` adds a node. Arrays become constants, and lists become int64 constants."""

    def __init__(self):
        self.inputs, self.types, self.arrays = [], [], {}

    def input(self, array, names=""):
        """`names` makes symbols of the leading axes; `_` leaves one fixed."""
        array, value = np.asarray(array), Value(f"x{len(self.inputs)}")
        axes = [*names.split(), *["_"] * array.ndim]
        shape = (n if a == "_" else symbol(a) for n, a in zip(array.shape, axes, strict=False))
        self.inputs.append(value)
        self.types.append(TensorType(array.dtype, tuple(shape)))
        self.arrays[value] = array
        return value

    def __getitem__(self, value):
        return value.constant if value.is_constant else self.arrays[value]

    def __getattr__(self, name):
        return lambda *inputs, **attributes: self.node(name, *inputs, **attributes)

    def node(self, name, *inputs, outputs=1, **attributes):
        inputs = [x if x is None or isinstance(x, Value) else _constant(x) for x in inputs]
        results = [Value(f"v{len(self.arrays) + i}") for i in range(outputs)]
        node = Node(name, inputs, results, attributes, f"{name}{len(self.arrays)}")
        arrays = run_node(node, [x and self[x] for x in inputs])
        self.arrays.update(zip(results, arrays, strict=True))
        return results[0] if outputs == 1 else [*results]

    @property
    def feeds(self):
        return [self.arrays[value] for value in self.inputs]

    def graph(self, *outputs):
        return Graph(self.inputs, list(outputs))

    def program(self, *outputs, threads=1):
        return Program(self.graph(*outputs), self.types, threads)

    def steps(self, *outputs):
        """Return the first stage's steps on this machine, whose shapes may have symbols."""
        _, schedule, _ = schedule_stage(self.graph(*outputs), self.types, targets.runnable()[0])
        return schedule.live_steps()

    def unfused(self, outputs, feeds):
        return interpret(self.graph(*outputs), feeds)


def _constant(data):
    return constant(np.array(data, np.int64) if isinstance(data, list | int) else data)


def step_kinds(program, feeds):
    """Return the kinds of the steps that the first stage takes for these feeds."""
    return [step.summary.kind for step in program.select(feeds)[0].executor.plan.steps]


def whole_range(rng, dtype, *shape):
    """Return integers of every size, with the two ends well represented."""
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    ends = rng.choice(np.array([limits.min, limits.max], dtype), shape)
    return np.where(rng.random(shape) < 0.2, ends, values)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def scales(rng, *shape):
    return rng.uniform(0.01, 0.05, shape).astype(np.float32)
