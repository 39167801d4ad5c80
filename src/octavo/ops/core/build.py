"""Apply operators: to values, which builds typed nodes, or to arrays, which computes.

`op.Add(x, y)` and `call("Add", x, y)` build. Composites expand, constants fold, and arithmetic on
shapes stays symbolic. Where an output's type depends on run-time data, the value has no type.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from octavo.dtypes.elements import MAX_AXES, Array, Element, is_float, name_of
from octavo.errors import InvalidTypeError, TooLargeError, UnsupportedError
from octavo.graph import expression
from octavo.graph.assumptions import broadcast, resolve
from octavo.graph.dims import Dim, Shape, Undecided, product, typical
from octavo.graph.expression import Expr
from octavo.graph.nodes import Node, TensorType, Value, constant
from octavo.graph.primitives import ROW_REDUCTIONS
from octavo.ops.core.operands import working_dtype
from octavo.ops.core.staged import Evaluate
from octavo.ops.core.table import Operator, lookup, operator
from octavo.runtime.limits import physical_memory

# Larger constants are computed on each use, so that no copy of a weight outlives its packing.
KEPT_ELEMENTS = 1 << 14
SYMBOLIC_ELEMENTS = 64

# True while a composite is being computed on arrays: each step then runs once, as it is built.
_running: ContextVar[bool] = ContextVar("running", default=False)


def call(name: str, /, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
    """Build a node and return its output, or a list if several `outputs` are asked for.

    An input may also be an array, a NumPy scalar, or a size or list of sizes, which is int64.
    """
    results = build(name, [None if x is None else as_value(x) for x in inputs], attributes, outputs)
    return results[0] if outputs == 1 else results


class _Operators:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(call, name)


op = _Operators()


def compute(function: Callable[..., Expr], *inputs: Any) -> Value:
    """Build the elementwise node that applies `function` to an expression for each input."""
    values = [as_value(x) for x in inputs]
    result = function(*(expression.operand(i, value.dtype) for i, value in enumerate(values)))
    return call("octavo.Map", *values, expressions=(result,))


def as_value(data: Any, dtype: Any = np.int64) -> Value:
    """Return a value for an array, or for sizes, which may be symbolic."""
    if isinstance(data, Value):
        return data
    if isinstance(data, np.ndarray | np.generic):
        return constant(data)
    return _sizes_value(np.array(data, object), np.dtype(dtype))


def build(
    name: str, inputs: Sequence[Value | None], attributes: Mapping[str, Any], outputs: int
) -> list[Value]:
    """Build one use of an operator."""
    declared = lookup(name)
    attributes = _complete(declared, attributes, outputs)
    present = [value for value in inputs if value is not None]
    if present and present[0].type:
        _check_dtype(declared, present[0].dtype)
    types: Sequence[TensorType | None] = [None] * outputs
    with suppress(Undecided):
        if declared.form == "composite" and not declared.rule:
            results = _listed(declared.function(*inputs, **attributes), outputs)
            return [Value() if result is None else result for result in results]
        types = _infer(declared, inputs, attributes, outputs)
    node = Node(name, list(inputs), [Value(type=t) for t in types], attributes)
    foldable = _running.get() or (declared.pure and present)
    if foldable and all(value.is_constant for value in present):
        fold(node)
    elif declared.symbolic and types[0] and (folded := _fold_sizes(declared.symbolic, node)):
        return [folded]
    return node.outputs


def expand(node: Node) -> list[Value]:
    """Return the outputs of a composite or elementwise node, built from simpler operators."""
    declared = lookup(node.op)
    if declared.form == "composite":
        return _listed(declared.function(*node.inputs, **node.attributes), len(node.outputs))
    expressions = _expressions(declared, node.inputs, node.attributes)
    return build("octavo.Map", node.operands, {"expressions": expressions}, len(expressions))


def evaluate(
    name: str, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int = 1
) -> list[Any]:
    """Compute an operator's definition on arrays."""
    declared = lookup(name)
    attributes = _complete(declared, attributes, outputs)
    _check_first_array(declared, inputs)
    if declared.form == "elementwise":
        present = [x for x in inputs if x is not None]
        broadcast(*(x.shape for x in present))
        return expression.evaluate(_expressions(declared, inputs, attributes), present)
    token = _running.set(declared.form == "composite")
    try:
        if declared.form == "composite":
            values = [None if x is None else constant(x) for x in inputs]
            results = _listed(declared.function(*values, **attributes), outputs)
            return [None if result is None else result.constant for result in results]
        with np.errstate(all="ignore"):
            results = _listed(declared.function(*inputs, **attributes), outputs)
    finally:
        _running.reset(token)
    return [np.asarray(x) if isinstance(x, np.generic) else x for x in results]


def evaluator(
    name: str, attributes: Mapping[str, Any], outputs: int, run: Evaluate | None
) -> Callable[[Sequence[Any]], list[Any]]:
    """Return `evaluate` for one node. With `run`, that is its staged or prepared form, if any."""
    declared = lookup(name)
    function: Callable[..., Any]
    if run and declared.staged:
        function = partial(declared.staged, run, **_complete(declared, attributes, outputs))
    elif run and declared.prepared:
        function = declared.prepared(_complete(declared, attributes, outputs))
    else:
        return lambda inputs: evaluate(name, inputs, attributes, outputs)

    def evaluated(inputs: Sequence[Any]) -> list[Any]:
        _check_first_array(declared, inputs)
        return _listed(function(*inputs), outputs)

    return evaluated


def check_fits(dtype: Element, shape: Shape) -> None:
    """Refuse a huge tensor. As a broadcast view it takes no memory, but reading it never ends."""
    size = product(shape) * dtype.itemsize
    if not isinstance(size, Dim) and size > physical_memory():
        raise TooLargeError(
            f"{dtype}{list(shape)} takes {size:,} bytes, but this machine has {physical_memory():,}"
        )


def expression_shapes(expressions: Sequence[Expr], operands: Sequence[Shape]) -> dict[Expr, Shape]:
    """Return the shape of every subexpression."""
    shapes: dict[Expr, Shape] = {}
    for expr in expression.walk(expressions):
        if expr.op == "operand":
            shapes[expr] = operands[expr.payload]
        elif expr.op in ROW_REDUCTIONS:
            shapes[expr] = (*shapes[expr.arguments[0]][:-1], 1)
        else:
            shapes[expr] = broadcast(*(shapes[argument] for argument in expr.arguments))
    return shapes


def _map_rule(*inputs: Value, expressions: Sequence[Expr]) -> tuple[TensorType, ...]:
    shapes = expression_shapes(expressions, [value.shape for value in inputs])
    return tuple(TensorType(expr.dtype, shapes[expr]) for expr in expressions)


@operator("octavo.Map", rule=_map_rule)
def map_expressions(*inputs: Array, expressions: Sequence[Expr]) -> tuple[Array, ...]:
    """Any elementwise arithmetic, with reductions along the last axis."""
    return tuple(expression.evaluate(expressions, inputs))


def _listed(results: Any, count: int) -> list[Any]:
    """Return `count` results. Several come as a tuple, since a list is one sequence value."""
    several = isinstance(results, tuple) and not isinstance(results, TensorType)
    return [*(results if several else (results,)), *[None] * count][:count]


def _complete(declared: Operator, attributes: Mapping[str, Any], outputs: int) -> dict[str, Any]:
    counted = {"outputs": outputs} if "outputs" in declared.parameters else {}
    return {**declared.defaults, **attributes, **counted}


def _check_dtype(declared: Operator, dtype: Element) -> None:
    if name_of(dtype) not in declared.accepts:
        raise InvalidTypeError(f"{declared.name} does not take {dtype}")


def _check_first_array(declared: Operator, inputs: Sequence[Any]) -> None:
    for data in inputs:
        if isinstance(data, np.ndarray):
            _check_dtype(declared, data.dtype)
        if data is not None:
            return


def _expressions(
    declared: Operator, inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> tuple[Expr, ...]:
    """Trace an elementwise operator. Narrow floats compute in float32 and round once at the end."""
    positions = itertools.count()
    operands = [
        None
        if x is None
        else expression.operand(next(positions), x.dtype).cast(working_dtype(x.dtype))
        for x in inputs
    ]
    result: Expr = declared.function(*operands, **attributes)
    floats = [x.dtype for x in inputs if x is not None and is_float(x.dtype)]
    return (result.cast(floats[0]) if floats and result.dtype == np.float32 else result,)


def _infer(
    declared: Operator, inputs: Sequence[Value | None], attributes: Mapping[str, Any], outputs: int
) -> list[TensorType | None]:
    if declared.form == "elementwise":
        present = [value for value in inputs if value is not None]
        results: Any = _map_rule(*present, expressions=_expressions(declared, inputs, attributes))
    elif declared.rule:
        results = declared.rule(*inputs, **attributes)
    else:
        raise Undecided(f"the output types of {declared.name}")
    types = _listed(results, outputs)
    if any(t and len(t.shape) > MAX_AXES for t in types):
        raise UnsupportedError(f"a tensor cannot have more than {MAX_AXES} axes")
    return [t and TensorType(np.dtype(t.dtype), tuple(map(resolve, t.shape))) for t in types]


@dataclass(frozen=True)
class _Recipe:
    """Loads a large folded constant by computing it again."""

    node: Node
    position: int

    def __call__(self) -> Any:
        return _results(self.node)[self.position]


def _results(last: Node) -> list[Any]:
    """Compute a node of constants. A recipe that several of them share runs only once."""

    def sources(node: Node) -> list[Node]:
        return [v.load.node for v in node.operands if isinstance(v.load, _Recipe)]

    graph: dict[Node, list[Node]] = {}
    waiting = [last]
    while waiting:
        if (node := waiting.pop()) not in graph:
            graph[node] = sources(node)
            waiting += graph[node]
    order = list(TopologicalSorter(graph).static_order()) if graph[last] else [last]
    last_user = {source: node for node in order for source in graph[node]}
    results: dict[Node, list[Any]] = {}

    def fetch(value: Value) -> Any:
        load = value.load
        return results[load.node][load.position] if isinstance(load, _Recipe) else value.constant

    for node in order:
        arrays = [value and fetch(value) for value in node.inputs]
        for known in filter(None, (value.type for value in node.outputs)):
            check_fits(known.dtype, known.shape)
        results[node] = evaluate(node.op, arrays, node.attributes, len(node.outputs))
        for source in graph[node]:
            if last_user[source] is node:
                results.pop(source, None)
    return results[last]


def defer(node: Node) -> None:
    """Make the outputs constants that are computed on each use."""
    for position, value in enumerate(node.outputs):
        value.load = _Recipe(node, position)


def fold(node: Node) -> None:
    """Make the outputs constants. They keep their producer, which is the recipe for them."""
    large = all(v.type and typical(product(v.shape)) > KEPT_ELEMENTS for v in node.outputs)
    if large and not _running.get():
        defer(node)
        return
    for value, known in zip(node.outputs, map(constant, _results(node)), strict=True):
        value.type, value.load = known.type, known.load


def _fold_sizes(function: Callable[..., Any], node: Node) -> Value | None:
    """Compute a node whose inputs are small integer tensors that are known symbolically."""
    for value in (*node.operands, node.outputs[0]):
        if not value.type or value.dtype.kind not in "ib":
            return None
        if typical(product(value.shape)) > SYMBOLIC_ELEMENTS:
            return None
    try:
        arrays = [v and np.array(_contents(v), object).reshape(v.shape) for v in node.inputs]
        result = np.array(function(*arrays, **node.attributes), object)
    except Undecided:
        return None
    return _sizes_value(result, node.outputs[0].dtype)


def _contents(value: Value) -> list[Any]:
    return value.constant.tolist() if value.is_constant else value.sizes()


def _sizes_value(sizes: Array, dtype: Element) -> Value:
    flat = [resolve(size) for size in sizes.flat]
    if not any(isinstance(size, Dim) for size in flat):
        return constant(sizes_array(sizes=flat, shape=sizes.shape, dtype=dtype))
    value = Value(type=TensorType(dtype, sizes.shape))
    value.symbolic = np.array(flat, object).reshape(sizes.shape)
    Node("octavo.Sizes", [], [value], {"sizes": flat, "shape": sizes.shape, "dtype": dtype})
    return value


@operator("octavo.Sizes")
def sizes_array(*, sizes: Sequence[Any], shape: Sequence[int], dtype: Element) -> Array:
    """A tensor of sizes, which a plan works out from the shapes of its inputs."""
    wrapped = [int(size) % 2**64 for size in sizes]
    return np.array(wrapped, np.uint64).astype(dtype).reshape(shape)
