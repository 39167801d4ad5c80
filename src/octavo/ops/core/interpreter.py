"""Run a graph node by node on the operators' definitions: the unfused path, and the oracle."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from octavo.errors import (
    InvalidIndexError,
    InvalidTypeError,
    InvalidValueError,
    OctavoError,
    TooLargeError,
)
from octavo.graph.nodes import Graph, Node, Value, topological_order
from octavo.ops.core.build import check_fits, evaluator
from octavo.ops.core.staged import Evaluate
from octavo.ops.core.table import lookup
from octavo.runtime.cancelling import check_not_cancelled

Body = Callable[[Sequence[Any]], list[Any]]


class blaming:
    """Name the node in any error, and report what NumPy refuses as bad input.

    This is a class because a generator would cost more than many of the blocks that it guards.
    """

    __slots__ = ("culprit",)

    def __init__(self, culprit: object) -> None:
        self.culprit = culprit

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, OctavoError):
            raise type(error)(f"{self.culprit}: {error}") from error.__cause__
        if isinstance(error, MemoryError):
            raise TooLargeError(f"{self.culprit}: {error}") from error
        if isinstance(error, IndexError):
            raise InvalidIndexError(f"{self.culprit}: {error}") from error
        if isinstance(error, ValueError | TypeError | ArithmeticError):
            raise InvalidValueError(f"{self.culprit}: {error}") from error


def with_bodies(attributes: Mapping[str, Any], prepare: Callable[[Graph], Body]) -> dict[str, Any]:
    """Return the attributes with each graph turned into a function from inputs to outputs."""
    return {k: prepare(v) if isinstance(v, Graph) else v for k, v in attributes.items()}


def run_node(node: Node, inputs: Sequence[Any]) -> list[Any]:
    attributes = with_bodies(node.attributes, lambda body: partial(interpret, body))
    return node_function(node, attributes)(inputs)


def node_function(node: Node, attributes: Mapping[str, Any], run: Evaluate | None = None) -> Body:
    """Return a function that runs a node whose bodies have been made functions. Until it is called,
    nothing has said which of the inputs are tensors, sequences, maps or empty optionals."""
    with blaming(node):
        kinds = lookup(node.op).input_kinds
        evaluate = evaluator(node.op, attributes, len(node.outputs), run)

    def function(inputs: Sequence[Any]) -> list[Any]:
        check_not_cancelled()
        with blaming(node):
            for position, data in enumerate(inputs):
                if not isinstance(data, kinds[min(position, len(kinds) - 1)]):
                    found = "empty" if data is None else f"a {type(data).__name__}"
                    raise InvalidTypeError(f"input {position} cannot be {found}")
            results = evaluate(inputs)
            for array in results:
                if isinstance(array, np.ndarray) and array.base is not None:
                    check_fits(array.dtype, array.shape)
            return results

    return function


def fetch(known: Mapping[Value, Any], value: Value) -> Any:
    return value.constant if value not in known else known[value]  # noqa: SIM401


def compute_values(
    wanted: Sequence[Value],
    known: Mapping[Value, Any],
    run: Callable[[Node, Sequence[Any]], list[Any]] = run_node,
) -> list[Any]:
    """Compute `wanted` from `known`, dropping each intermediate after its last use."""
    nodes = topological_order(wanted, known)
    last_user = {value: node for node in nodes for value in node.operands}
    kept = {*wanted, *known}
    results = dict(known)

    for node in nodes:
        outputs = run(node, [value and fetch(results, value) for value in node.inputs])
        for value, output in zip(node.outputs, outputs, strict=True):
            results.setdefault(value, output)
        for value in node.operands:
            if last_user[value] is node and value not in kept:
                results.pop(value, None)
    return [fetch(results, value) for value in wanted]


def interpret(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    return compute_values(graph.outputs, dict(zip(graph.inputs, inputs, strict=True)))


def fresh(data: Any) -> Any:
    """Copy a value, since a definition may return its input, a constant or a view of either."""
    if isinstance(data, list):
        return [*map(dict.copy if data and _holds_numbers(data[0]) else fresh, data)]
    if isinstance(data, dict):
        return {key: fresh(item) for key, item in data.items()}
    return np.array(data, order="C") if isinstance(data, np.ndarray) else data


def _holds_numbers(item: Any) -> bool:
    """Whether this is one of ZipMap's maps, of which there may be very many."""
    return isinstance(item, dict) and isinstance(next(iter(item.values()), None), float)
