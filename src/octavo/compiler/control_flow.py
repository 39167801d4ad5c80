"""Give types to If, Loop and Scan, so that they run inside a plan.

An If whose condition is known gives way to one branch. Any other stays an If, with typed branches,
if they give equal types. A Loop or a Scan becomes a Loop with a typed body, if the carried values
keep their types and the length of each stacked output is known. What is left runs between plans.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from octavo.compiler.scalars import Inputs, Scalars, is_known
from octavo.compiler.trip_counts import TripCount
from octavo.dtypes.elements import Array, element
from octavo.errors import OctavoError
from octavo.graph.appending import FIRST_CARRIED_IN, FIRST_CARRIED_OUT, appended_items
from octavo.graph.assumptions import require_at_most, require_equal, resolve, tentatively
from octavo.graph.dims import Dim, Size, Undecided, maximum, product
from octavo.graph.examples import Example, NeedsExample
from octavo.graph.nodes import Graph, Node, TensorType, Value, constant
from octavo.ops.core.axes import normalize_axis
from octavo.ops.core.build import as_value, op
from octavo.ops.onnx.control.flow import loop_input_shapes, with_settings

# Returns the typed outputs of a graph for typed inputs, or raises `Undecided`.
TypeGraph = Callable[[Graph, Inputs], list[Value]]

_BOOL, _INT64 = element("bool"), element("int64")


class ControlFlow:
    """`inlined` has the branch that replaced each If, by the names of the If's outputs.

    Without an `example`, only constants decide a branch.
    """

    OPERATORS = ("If", "Loop", "Scan")

    def __init__(self, type_graph: TypeGraph, scalars: Scalars, example: Example | None) -> None:
        self._type_graph, self._scalars, self._example = type_graph, scalars, example
        self.inlined: dict[str, str] = {}

    def outputs(self, node: Node, inputs: Inputs, stacked: Container[Value]) -> list[Value] | None:
        """Return None if the node has to run between plans. The sequences that are `stacked` have
        None for their input, and a tensor of their items for their output."""
        if node.op == "If" and (truth := self._decided(inputs[0])) is not None:
            return self._inline(node, "then_branch" if truth else "else_branch", inputs[1:])
        # A body may never run, so neither its errors nor its assumptions may stop the model.
        with tentatively() as attempt:
            try:
                if node.op == "Loop":
                    outputs = self._loop(node, inputs, stacked)
                else:
                    outputs = (self._branches if node.op == "If" else self._scan)(node, inputs)
            except (OctavoError, Undecided):
                return None
            example = self._example
            if len(outputs) < len(node.outputs) or (example and example.breaks(attempt.guards())):
                return None
            if example and example.is_real:
                example.decisions |= dict.fromkeys(attempt.guards())
            attempt.keep()
        return outputs[: len(node.outputs)]

    def _decided(self, condition: Value | None) -> bool | None:
        if condition is None or condition.dtype != _BOOL:
            return None
        if not (self._example or condition.is_constant):
            return None
        if (size := self._scalars.size_of(condition)) is None:
            return None
        if isinstance(size := resolve(size), Dim):
            return self._example.decide(size - 1) if self._example else None
        return bool(size)

    def _inline(self, node: Node, branch: str, captured: Inputs) -> list[Value] | None:
        with tentatively() as attempt:
            try:
                outputs = self._type_graph(node.attributes[branch], captured)
            except Undecided:
                return None
            if len(outputs) < len(node.outputs):
                return None
            attempt.keep()
        self.inlined |= {value.name: branch for value in node.outputs}
        return outputs[: len(node.outputs)]

    def _branches(self, node: Node, inputs: Inputs) -> list[Value]:
        condition, *outer = inputs
        _require_single(condition, _BOOL)
        branches = {}
        for name in ("then_branch", "else_branch"):
            captures = _Captures(self._scalars)
            results = self._type_graph(node.attributes[name], [*map(captures.add, outer)])
            branches[name] = Graph([*captures.inner], results[: len(node.outputs)])
        first, second = (branch.outputs for branch in branches.values())
        if len(first) != len(second):
            raise Undecided("the number of outputs")
        outputs = [Value(type=self._common_type(*pair)) for pair in zip(first, second, strict=True)]
        attributes = {**branches, "captured": len(captures.outer)}
        return Node("If", [condition, *captures.outer], outputs, attributes, node.name).outputs

    def _loop(self, node: Node, inputs: Inputs, stacked: Container[Value]) -> list[Value]:
        body, end = node.attributes["body"], len(inputs) - node.attributes["captured"]
        if end < FIRST_CARRIED_IN or len(body.inputs) != len(inputs):
            raise Undecided("the carried values")
        limit, condition, *initial = inputs[:end]
        for value, dtype in ((limit, _INT64), (condition, _BOOL)):
            if value:
                _require_single(value, dtype)
        shapes = loop_input_shapes(limit, condition, node.attributes.get("input_ranks", ()))
        counter = Value(body.inputs[0].name, TensorType(_INT64, shapes[0]))
        if limit:
            self._scalars.add_counter(counter, limit)
        going = constant(np.ones(shapes[1], bool))  # Or the body would not be running.

        is_list = [value in stacked for value in node.inputs[FIRST_CARRIED_IN:end]]
        items = {i: x for i, x in appended_items(node).items() if is_list[i]}
        carried = [
            None if i in items else Value(own.name, _present(x).type)
            for i, (own, x) in enumerate(zip(body.inputs[FIRST_CARRIED_IN:], initial, strict=False))
        ]
        wanted = body.outputs[: FIRST_CARRIED_OUT + max(len(initial), len(node.outputs))]
        if len(wanted) < FIRST_CARRIED_OUT + len(initial):
            raise Undecided("the carried values")
        wanted = [items.get(i, x) for i, x in enumerate(wanted, -FIRST_CARRIED_OUT)]
        captures = _Captures(self._scalars)
        arguments = [counter, going, *carried, *map(captures.add, inputs[end:])]
        again, *results = self._type_graph(Graph(body.inputs, wanted), arguments)
        _require_single(again, _BOOL)

        kept = [i for i, value in enumerate(carried) if value]
        rows = [i for i in range(len(results)) if i not in kept]
        changes = [(_present(carried[i]), _present(initial[i]), results[i]) for i in kept]
        trips = TripCount(self._scalars, counter, changes)
        count = trips.of(limit, condition, again) if rows else 0
        empty = node.attributes["empty_stacks"][FIRST_CARRIED_OUT:]
        typed = Graph(
            [counter, *filter(None, carried)], [again, *(results[i] for i in (*kept, *rows))]
        )
        count = _stack_length(count, [(results[i], None if i in items else empty[i]) for i in rows])
        own = [limit, condition, *(initial[i] for i in kept)]
        outputs = self._typed_loop(node, own, typed, captures, count)
        return [value for _, value in sorted(zip((*kept, *rows), outputs, strict=True))]

    def _scan(self, node: Node, inputs: Inputs) -> list[Value]:
        settings: Mapping[str, Any] = node.attributes
        body, end = settings["body"], len(inputs) - settings["captured"]
        kept = end - settings["num_scan_inputs"]
        if not 0 <= kept < end or len(body.inputs) != len(inputs) or len(body.outputs) < kept:
            raise Undecided("the scanned inputs")
        own = [*map(_present, inputs[:end])]
        carried = [Value(x.name, y.type) for x, y in zip(body.inputs, own[:kept], strict=False)]
        counter, captures = Value(type=TensorType(_INT64, ())), _Captures(self._scalars)
        lengths, slices = [], []
        for x, axis, backward in _with_settings(own[kept:], settings, "scan_input"):
            lengths.append(x.shape[normalize_axis(axis, x.ndim)])
            require_equal(lengths[0], lengths[-1], "the scanned inputs differ in length")
            position = op.Sub(as_value(lengths[0] - 1), counter) if backward else counter
            slices.append(op.Gather(captures.add(x), position, axis=axis))
            slices[-1].name = body.inputs[kept + len(slices) - 1].name
        results = self._type_graph(body, [*carried, *slices, *map(captures.add, inputs[end:])])

        rows = [*zip(results, settings["empty_stacks"], strict=False)][kept:]
        count = _stack_length(lengths[0], rows)
        typed = Graph([counter, *carried], [constant(np.array(True)), *results])
        outputs = self._typed_loop(
            node, [as_value(count), None, *own[:kept]], typed, captures, count
        )
        for i, (x, axis, backward) in enumerate(
            _with_settings(outputs[kept:], settings, "scan_output"), kept
        ):
            in_order = op.Slice(x, [-1], [np.iinfo(np.int64).min], [0], [-1]) if backward else x
            outputs[i] = _with_first_axis_at(in_order, axis)
        return outputs

    def _typed_loop(
        self, node: Node, inputs: Inputs, body: Graph, captures: _Captures, count: Size
    ) -> list[Value]:
        """`body` takes the counter and the carried values. Its stacks get `count` rows."""
        counter, *carried = body.inputs
        results = body.outputs[FIRST_CARRIED_OUT:]
        types = [self._common_type(*pair) for pair in zip(carried, results, strict=False)]
        types += [TensorType(x.dtype, (count, *x.shape)) for x in results[len(carried) :]]
        if any(known.dtype.itemsize > 8 for known in types[len(carried) :]):
            raise Undecided("a stack of elements that kernels do not move")
        unused_condition = Value(type=TensorType(_BOOL, ()))
        typed = Graph([counter, unused_condition, *carried, *captures.inner], body.outputs)
        attributes = {"body": typed, "captured": len(captures.outer), "operator": node.op}
        outputs = [Value(type=known) for known in types]
        return [*Node("Loop", [*inputs, *captures.outer], outputs, attributes, node.name).outputs]

    def _common_type(self, a: Value, b: Value) -> TensorType:
        """Sizes that are only written differently are required to be equal, if an example shows."""
        if (a.dtype, a.ndim) != (b.dtype, b.ndim):
            raise Undecided("a type that changes")
        for difference in (resolve(m - n) for m, n in zip(a.shape, b.shape, strict=True)):
            if difference != 0 and not (isinstance(difference, Dim) and self._example):
                raise Undecided("a shape that changes")
            if difference != 0 and self._example and not self._example.is_real:
                raise NeedsExample
            require_equal(difference, 0, "a shape changes")
        shape = tuple(map(resolve, a.shape))
        if shape != tuple(map(resolve, b.shape)):
            raise Undecided("a shape that may change")
        return TensorType(a.dtype, shape)


class _Captures:
    """The values around a typed body that it reads, and the inputs that stand for them in it."""

    def __init__(self, scalars: Scalars) -> None:
        self._scalars = scalars
        self.outer: list[Value] = []
        self.inner: list[Value] = []

    def add(self, value: Value | None) -> Value:
        if is_known(value := _present(value)):
            return value
        self.outer.append(value)
        self.inner.append(Value(type=value.type))
        self._scalars.pass_into(value, self.inner[-1])
        return self.inner[-1]


def concatenated(items: Value, *, axis: int, new_axis: int = 0) -> Value:
    """ConcatFromSequence, for a sequence that is held as the rows of one tensor."""
    axis = normalize_axis(axis, items.ndim - (not new_axis))
    stack = _with_first_axis_at(items, axis)
    if new_axis:
        return stack
    shape = [*stack.shape[:axis], product(stack.shape[axis : axis + 2]), *stack.shape[axis + 2 :]]
    return op.Reshape(stack, shape, allowzero=1)


def _stack_length(count: Size, rows: Sequence[tuple[Value, Array | None]]) -> Size:
    """With no iteration a stack has the type that the body declares, which is given with each row.
    If that is not the row's own, there has to be an iteration."""
    if all(e is not None and (x.dtype, x.shape) == (e.dtype, e.shape[1:]) for x, e in rows):
        return maximum(count, 0)
    require_at_most(1, count, "the loop never runs")
    return count


def _with_settings(
    values: Sequence[Value], attributes: Mapping[str, Any], prefix: str
) -> list[tuple[Value, int, int]]:
    axes, directions = (attributes.get(f"{prefix}_{name}", ()) for name in ("axes", "directions"))
    return with_settings(values, axes, directions)


def _with_first_axis_at(x: Value, axis: int) -> Value:
    order = list(range(1, x.ndim))
    order.insert(axis := normalize_axis(axis, x.ndim), 0)
    return op.Transpose(x, perm=order) if axis else x


def _present(value: Value | None) -> Value:
    if value is None:
        raise Undecided("an input that is omitted")
    return value


def _require_single(value: Value | None, dtype: np.dtype[Any]) -> None:
    if _present(value).dtype != dtype:
        raise Undecided("a condition or a trip count of the wrong type")
    for size in _present(value).shape:
        require_equal(size, 1, "a condition or a trip count must have one element")
