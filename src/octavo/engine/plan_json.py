"""Plans as JSON.

A record refers to the model's values by number and to kernels by key. For each constant it has the
recipe, and so no weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.compiler.stage import Stage
from octavo.dtypes.elements import Array, element, name_of
from octavo.engine.constants import packings_among
from octavo.errors import (
    UnsupportedError,
)
from octavo.formats.graph_json import Decoder, Encoder
from octavo.graph.dims import FUNCTIONS, Dim, Size, product, symbol, terms_of
from octavo.graph.expression import Expr, walk
from octavo.graph.nodes import Node, TensorType, Value, constant, topological_order
from octavo.ops.core import table
from octavo.ops.core.build import defer, fold
from octavo.runtime.plan import HostStep, JumpStep, NativeStep, Plan, Summary, Tensor
from octavo.runtime.sizes import SizeProgram

# The passes make small constants of their own. A larger one with no recipe might be a weight.
_MAX_STORED_BYTES = 2048


class PlanEncoder(Encoder):
    through_constants = True

    def __init__(self, known: Sequence[Value]) -> None:
        super().__init__(_array_record, known)
        self._first = len(known)

    def describe(self, stage: Stage, plan: Plan) -> dict[str, Any]:
        functions = [
            (n.op, n.name, [*map(bool, n.inputs)], len(n.outputs), self.attributes(n.attributes))
            for n in plan.functions
        ]
        record = {
            "plan": {
                **vars(plan),
                "sizes": {"initial": plan.sizes.initial, "operations": plan.sizes.operations},
                "steps": [(type(step).__name__, *step) for step in plan.steps],
                "constants": self.add(plan.constants),
                "functions": functions,
            },
            "kernels": plan.kernels(),
            "arguments": self.add(stage.arguments),
            "results": self.add(stage.results),
            "dynamic": self.add([node.outputs[0] for node in stage.dynamic]),
            "rest": stage.rest and self.graph(stage.rest),
            "rest_types": list(map(_type_record, stage.rest_types)),
            "scalars": stage.scalars,
            "inlined": stage.inlined,
        }
        operators = {node[0] for node in (*self.nodes, *functions)}
        operators.update(node.op for node in stage.dynamic)
        values = [
            (_type_record(value.type), None if value.producer else self.store(value.constant))
            for value in self.values[self._first :]
        ]
        modules = {name: table.lookup(name).function.__module__ for name in operators}
        return {**record, "values": values, "nodes": self.nodes, "modules": modules}

    def attribute(self, item: Any) -> Any:
        if isinstance(item, Expr):
            order = {expr: number for number, expr in enumerate(walk([item]))}
            steps = [
                (e.op, name_of(e.dtype), [order[a] for a in e.arguments], self.attribute(e.payload))
                for e in order
            ]
            return {"expression": steps}
        if isinstance(item, np.dtype):
            return {"dtype": name_of(item)}
        if isinstance(item, np.generic):
            return {"scalar": self.store(np.asarray(item))}
        return super().attribute(item)


class PlanDecoder(Decoder):
    def __init__(self, known: Sequence[Value], record: dict[str, Any]) -> None:
        own = [
            constant(_array(data)) if data else Value(type=_type(known_type))
            for known_type, data in record["values"]
        ]
        super().__init__([*known, *own], _array)
        self._record = record

    def restore(self) -> tuple[Stage, Plan]:
        record, fields = self._record, self._record["plan"]
        table.declared_in.update(record["modules"])
        for node in self.nodes(record["nodes"]):
            defer(node)
        constants = self.select(fields.pop("constants"))
        packings = packings_among(constants)
        for node in topological_order(
            [value for value in constants if value not in packings], through_constants=True
        ):
            fold(node)
        plan = Plan(
            constants=constants,
            sizes=SizeProgram(**fields.pop("sizes")),
            steps=[_step(*step) for step in fields.pop("steps")],
            functions=[self._function(*function) for function in fields.pop("functions")],
            **{name: _tuples(field) for name, field in fields.items()},
        )
        stage = Stage(
            arguments=self.select(record["arguments"]),
            results=self.select(record["results"]),
            dynamic=[value.producer for value in self.select(record["dynamic"]) if value.producer],
            rest=record["rest"] and self.graph(record["rest"]),
            rest_types=list(map(_type, record["rest_types"])),
            scalars=record["scalars"],
            inlined=record["inlined"],
        )
        return stage, plan

    def tagged(self, kind: str, contents: Any) -> Any:
        if kind == "expression":
            steps: list[Expr] = []
            for op, dtype, numbers, payload in contents:
                arguments = tuple([steps[number] for number in numbers])
                steps.append(Expr(op, element(dtype), arguments, self.attribute(payload)))
            return steps[-1]
        if kind == "dtype":
            return element(contents)
        return self.fetch(contents)[()] if kind == "scalar" else super().tagged(kind, contents)

    def _function(
        self, op: str, name: str, present: list[bool], outputs: int, attributes: dict[str, Any]
    ) -> Node:
        inputs = [Value() if is_present else None for is_present in present]
        return Node(
            op, inputs, [Value() for _ in range(outputs)], self.attributes(attributes), name
        )


def size_record(size: Size) -> Any:
    """Return a size as its terms, each a factor followed by atoms."""
    return [
        (factor, *((x.function or x.text, *map(size_record, x.arguments)) for x in atoms))
        for atoms, factor in terms_of(size).items()
    ]


def restored_size(record: Any) -> Size:
    def atom(name: str, *arguments: Any) -> Size:
        return FUNCTIONS[name](*map(restored_size, arguments)) if arguments else symbol(name)

    return sum(factor * product([atom(*x) for x in atoms]) for factor, *atoms in record)


def _array_record(array: Array) -> Any:
    if not isinstance(array, np.ndarray) or array.dtype.hasobject:
        raise UnsupportedError("only numbers are stored")
    if array.nbytes > _MAX_STORED_BYTES:
        raise UnsupportedError("weights are not stored")
    return name_of(array.dtype), array.shape, array.tobytes().hex()


def _array(record: Any) -> Array:
    dtype, shape, digits = record
    return np.frombuffer(bytes.fromhex(digits), element(dtype)).reshape(shape)


def _type_record(known: TensorType | None) -> Any:
    """Only the hints for a later stage have symbols, and it only matters which axes have one."""
    sizes = [None if isinstance(size, Dim) else int(size) for size in known.shape] if known else ()
    return known and (name_of(known.dtype), sizes)


def _type(record: Any) -> TensorType | None:
    if record is None:
        return None
    shape = [symbol("unknown") if size is None else size for size in record[1]]
    return TensorType(element(record[0]), tuple(shape))


def _tuples(field: Any, inner: bool = False) -> Any:
    """Restore a field whose lists hold tuples."""
    if type(field) is not list:
        return field
    parts = [_tuples(part, True) for part in field] if list in map(type, field) else field
    return tuple(parts) if inner else parts


def _step(step_type: str, summary: list[Any], *fields: Any) -> NativeStep | HostStep | JumpStep:
    def tensor(record: list[Any]) -> Tensor:
        dtype, base, offset, shape, strides = record
        return Tensor(dtype, base, offset, tuple(shape), tuple(strides))

    kind, arithmetic, name, reason, shape, multiply_adds, named = summary
    results = tuple([(value, tensor(record)) for value, record in named])
    described = Summary(kind, arithmetic, name, reason, tuple(shape), multiply_adds, results)
    if step_type == HostStep.__name__:
        return HostStep(described, fields[0], *(tuple(map(tensor, side)) for side in fields[1:]))
    *numbers, slots = fields
    make = JumpStep if step_type == JumpStep.__name__ else NativeStep
    return make._make([described, *numbers, tuple(slots)])
