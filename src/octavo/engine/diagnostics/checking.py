"""Hold each fused step to its unfused definition, on the values that the fused run really produced.

Whole outputs cannot be compared closely, because deep quantized models amplify a difference of one
step. Here each step starts from the same inputs as its definition, so nothing is amplified.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from octavo.compiler.fusion import has_trait
from octavo.compiler.rewriting import made_by
from octavo.dtypes.elements import Array, is_float
from octavo.engine.diagnostics.origins import Origins, Stored
from octavo.engine.program import Program, Variant
from octavo.graph.nodes import Node, Value, constant, topological_order
from octavo.ops.core.interpreter import compute_values, run_node
from octavo.ops.core.table import Trait
from octavo.ops.onnx.quantization.linear import broadcastable
from octavo.runtime.binding import Binding
from octavo.runtime.plan import JumpStep

# A value this near to halfway between two integers, in steps, may round to either.
TIE = 2e-3
# Floats agree to this share of their own size plus that of the tensor's typical element.
TOLERANCE = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 5e-5}
_MAX_TIES = 4
# Their QLinear forms quantize an inexact float within themselves, where ties cannot be moved.
_INEXACT = ("Sigmoid", "Softmax", "AveragePool", "ReduceMean")


@dataclass(frozen=True)
class Agreement:
    """How one of the model's values compares. `faults` counts the elements that differ by more than
    float rounding explains; for integers, that is any difference that is not beside a tie."""

    value: str
    step: str
    kind: str
    elements: int
    differing: int
    largest_difference: float
    faults: int


def check_steps(program: Program, inputs: Sequence[Any]) -> list[Agreement]:
    """A value in a loop's body has one agreement, for all the iterations together."""
    agreements: dict[tuple[str, str, str], Agreement] = {}
    origins_of = cache(Origins)

    def run(variant: Variant, binding: Binding, arrays: list[Array]) -> list[Array]:
        outputs = binding.new_outputs()
        for new in _check_stage(variant, origins_of(variant), binding, arrays, outputs):
            old = agreements.get(key := (new.value, new.step, new.kind))
            agreements[key] = _together(old, new) if old else new
        return outputs

    program.stages(inputs, run)
    return list(agreements.values())


def _together(a: Agreement, b: Agreement) -> Agreement:
    largest = float(np.maximum(a.largest_difference, b.largest_difference))
    counts = a.elements + b.elements, a.differing + b.differing
    return Agreement(a.value, a.step, a.kind, *counts, largest, a.faults + b.faults)


def _check_stage(
    variant: Variant,
    origins: Origins,
    binding: Binding,
    arguments: list[Array],
    outputs: list[Array],
) -> Iterator[Agreement]:
    steps, known = (
        variant.executor.plan.steps,
        dict(zip(variant.stage.arguments, arguments, strict=True)),
    )
    last_reader = {
        value: stored
        for stored in itertools.chain(*origins.stored)
        for node in stored.nodes
        for value in node.operands
    }
    keeps_all, previous = any(isinstance(step, JumpStep) for step in steps), -1
    for number, read in itertools.islice(
        variant.executor.walk(binding, arguments, outputs), 1, None
    ):
        for stored in itertools.chain(*origins.stored[number : previous + 1]):
            known.pop(stored.value, None)  # It is from a loop's last iteration.
        previous = number
        for stored in origins.stored[number]:
            got, summary = read(stored.tensor), steps[number].summary
            if stored.is_flipped:
                got = (got.view(np.uint8) ^ 128).view(
                    np.int8 if got.dtype == np.uint8 else np.uint8
                )
            if _has_one_result(stored, known, origins.given):
                compared = _compare(got, stored, known)
                yield Agreement(stored.value.name, summary.name, summary.kind, got.size, *compared)
            if not keeps_all:
                known = {v: x for v, x in known.items() if last_reader.get(v) is not stored}
            if keeps_all or stored.value in last_reader:
                known[stored.value] = got.copy()


def _has_one_result(stored: Stored, known: Mapping[Value, Array], given: set[Value]) -> bool:
    """Whether a value follows from what is known. A sequence that a loop stacks never is known."""
    nodes = topological_order([stored.value], known)
    sources = {stored.value, *(value for node in nodes for value in node.operands)}
    return all(value in known for value in sources & given) and not any(map(_draws, nodes))


def _draws(node: Node) -> bool:
    """Whether a node draws new numbers every time, and so has no one result."""
    if node.op == "Dropout" and (training := node.input(2)) and node.attributes.get("seed") is None:
        return not training.is_constant or bool(training.constant)
    return has_trait(node, Trait.RANDOM)


def _acceptable(stored: Stored, known: Mapping[Value, Array]) -> Iterator[Array]:
    """Yield the definition's result, and then its results with ties going each way."""
    first_results: dict[Node, tuple[Sequence[Any], list[Any]]] = {}
    nudges: dict[Node, float] = {}

    def run(node: Node, inputs: Sequence[Any]) -> list[Any]:
        if node in nudges:
            axis, block = node.attributes.get("axis", 1), node.attributes.get("block_size", 0)
            step = broadcastable(constant(inputs[1]), inputs[0].shape, axis, block).constant
            inputs = [(inputs[0] + nudges[node] * step).astype(inputs[0].dtype), *inputs[1:]]
        if node not in first_results:
            first_results[node] = inputs, run_node(node, inputs)
        before, results = first_results[node]
        unchanged = all(x is y for x, y in zip(before, inputs, strict=True))
        return results if unchanged else run_node(node, inputs)

    yield compute_values([stored.value], known, run)[0]
    last = [node for node in stored.nodes if node.op == "QuantizeLinear"][-_MAX_TIES:]
    for directions in itertools.product((TIE, -TIE), repeat=len(last)) if last else ():
        nudges = dict(zip(last, directions, strict=True))
        yield compute_values([stored.value], known, run)[0]


def _compare(got: Array, stored: Stored, known: Mapping[Value, Array]) -> tuple[int, float, int]:
    """Return how many elements differ, the largest difference, and how many are faults."""
    acceptable = _acceptable(stored, known)
    expected = next(acceptable)
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return got.size, np.inf, max(1, got.size)
    with np.errstate(all="ignore"):
        differs = (got != expected) & ((got == got) | (expected == expected))
        if not differs.any():
            return 0, 0.0, 0
        actual, wanted = (x[differs].astype(np.float64) for x in (got, expected))
        margin: Any
        if is_float(got.dtype):
            share = max(_tolerance(stored.value, got, known), _rounded_weights(stored))
            margin = share * (np.abs(wanted) + _typical(expected))
        else:
            margin = any("QLinear" in n.op and n.op.endswith(_INEXACT) for n in stored.nodes)

        def is_far_from(result: Array) -> Array:
            if not np.any(margin):  # float64 cannot tell all 64-bit integers apart.
                return got[differs] != result[differs]
            return ~(np.abs(actual - result[differs].astype(np.float64)) <= margin)

        faulty = is_far_from(expected)
        for other in acceptable if faulty.any() else ():
            faulty &= is_far_from(other)
        return len(actual), float(np.abs(actual - wanted).max()), int(faulty.sum())


def _tolerance(value: Value, got: Array, known: Mapping[Value, Array]) -> float:
    """A step that rounds to a narrow float and then widens it has the narrow type's precision."""
    dtypes = [got.dtype]
    if (cast := made_by(value, "Cast")) and cast.operands[0] not in known:
        dtypes.append(compute_values(cast.operands[:1], known, run_node)[0].dtype)
    return max(TOLERANCE.get(dtype.name, 1e-12) for dtype in dtypes)


def _rounded_weights(stored: Stored) -> float:
    """Attention of bytes rounds its weights within itself, and a tie moves one by 1 in 255."""
    return 0.05 * ({"Softmax", "QuantizeLinear", "MatMul"} <= {node.op for node in stored.nodes})


def _typical(array: Array) -> float:
    """Return the root mean square of the elements that are not the fill of a mask."""
    sizes = np.abs(array.astype(np.float64))
    ordinary = sizes[sizes < 1e30]
    return float(np.sqrt(np.mean(ordinary**2))) if ordinary.size else 0.0
