"""Operators that run bodies.

A body arrives as a function from a list of inputs to a list of outputs. The last `captured` inputs
of the node are the outer values that its bodies use, and each call receives them last. None of
these is pure: a body may draw random numbers, and only an engine can turn it into a function.
`empty_stacks` has, for each output of the body, what stacking none of them gives.
`input_ranks` has the ranks that a Loop's body declares for the counter and the condition.
"""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidModelError, InvalidTypeError, InvalidValueError
from octavo.ops.core.interpreter import Body
from octavo.ops.core.table import operator
from octavo.ops.onnx.control.sequences import stack


@operator("If", pure=False)
def if_then_else(
    cond: Array, *outer: Any, then_branch: Body, else_branch: Body, captured: int, outputs: int
) -> tuple[Any, ...]:
    return _all_of((then_branch if _truth(cond) else else_branch)(outer), outputs)


@operator("Loop", pure=False)
def loop(
    M: Array | None,
    cond: Array | None,
    *inputs: Any,
    body: Body,
    captured: int,
    empty_stacks: Sequence[Array],
    input_ranks: Sequence[int] = (),
    outputs: int,
) -> tuple[Any, ...]:
    carried, outer = _split(inputs, captured)
    kept = len(carried)
    condition = np.array(True) if cond is None else cond
    counter_shape, condition_shape = loop_input_shapes(M, cond, input_ranks)
    steps: list[Sequence[Any]] = []
    going, rank = np.ones(condition_shape, bool), len(counter_shape)
    for iteration in count() if M is None else range(_single(M, "the trip count")):
        if not _truth(condition):
            break
        number = np.array(iteration, np.int64, ndmin=rank)
        condition, *results = body([number, going, *carried, *outer])
        carried = results[:kept]
        steps.append(results[kept:])
    return _all_of([*carried, *_stacked(steps, empty_stacks[1 + kept :])], outputs)


def loop_input_shapes(M: Any, cond: Any, input_ranks: Sequence[int]) -> list[tuple[int, ...]]:
    """Return the shapes of the counter and the condition, by default those of the node's inputs."""
    if len(input_ranks) not in (0, 2) or not set(input_ranks) <= {0, 1}:
        raise InvalidModelError("the body must take a counter and a condition of rank 0 or 1")
    return [(1,) * rank for rank in input_ranks or [0 if x is None else x.ndim for x in (M, cond)]]


@operator("Scan", pure=False)
def scan(
    *inputs: Any,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    captured: int,
    empty_stacks: Sequence[Array],
    outputs: int,
) -> tuple[Any, ...]:
    own, outer = _split(inputs, captured)
    if not 0 < num_scan_inputs <= len(own):
        raise InvalidModelError(f"num_scan_inputs is {num_scan_inputs}, of {len(own)} inputs")
    state, scanned = _split(own, num_scan_inputs)
    kept = len(state)
    sources = [
        np.moveaxis(x, axis, 0)[:: -1 if backward else 1]
        for x, axis, backward in with_settings(scanned, scan_input_axes, scan_input_directions)
    ]
    steps: list[Sequence[Any]] = []
    for position in range(_common_length(sources)):
        results = body([*state, *(x[position, ...] for x in sources), *outer])
        state = results[:kept]
        steps.append(results[kept:])
    stacks = _stacked(steps, empty_stacks[kept:])
    placed = [
        np.moveaxis(x[:: -1 if backward else 1], 0, axis)
        for x, axis, backward in with_settings(stacks, scan_output_axes, scan_output_directions)
    ]
    return _all_of([*state, *placed], outputs)


@operator("octavo.BatchedScan", pure=False)
def batched_scan(
    sequence_lens: Array | None,
    *inputs: Any,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    captured: int,
    empty_stacks: Sequence[Array],
    outputs: int,
) -> tuple[Any, ...]:
    """Scan in opset 8: each item of a batch has its own length, and is padded with zeros."""
    own, outer = _split(inputs, captured)
    state, scanned = _split(own, num_scan_inputs)
    batch, longest = _common_length(own), own[-1].shape[1]
    lengths = np.full(batch, longest) if sequence_lens is None else sequence_lens
    if lengths.shape != (batch,) or ((lengths < 1) | (lengths > longest)).any():
        raise InvalidValueError(f"sequence_lens must be {batch} lengths from 1 to {longest}")
    items: list[Sequence[Any]] = []
    for item, length in enumerate(lengths):
        results = scan(
            *(x[item, ...] for x in state),
            *(x[item, :length] for x in scanned),
            *outer,
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
            captured=captured,
            empty_stacks=empty_stacks,
            outputs=outputs,
        )
        padded = [
            np.concatenate([x, np.zeros((longest - length, *x.shape[1:]), x.dtype)])
            for x in results[len(state) :]
        ]
        items.append([*results[: len(state)], *padded])
    empty = [np.empty((0, longest, *x.shape[1:]), x.dtype) for x in empty_stacks[len(state) :]]
    return tuple(_stacked(items, [*state, *empty]))


@operator("SequenceMap", pure=False)
def sequence_map(
    input_sequence: list[Array], *inputs: Any, body: Body, captured: int, outputs: int
) -> tuple[Any, ...]:
    others, outer = _split(inputs, captured)
    own = [input_sequence, *others]
    steps = [
        _all_of(body([*(x[i] if isinstance(x, list) else x for x in own), *outer]), outputs)
        for i in range(_common_length([x for x in own if isinstance(x, list)]))
    ]
    return tuple([step[position] for step in steps] for position in range(outputs))


def _split(inputs: Sequence[Any], last: int) -> tuple[Sequence[Any], Sequence[Any]]:
    return inputs[: len(inputs) - last], inputs[len(inputs) - last :]


def _single(x: Array, role: str) -> Any:
    if not isinstance(x, np.ndarray) or x.size != 1:
        raise InvalidValueError(f"{role} must be a tensor of one element")
    return x.item()


def _truth(condition: Array) -> bool:
    if not isinstance(truth := _single(condition, "the condition"), bool):
        raise InvalidTypeError(f"the condition must be bool, but it is {condition.dtype}")
    return truth


def _all_of(results: Sequence[Any], outputs: int) -> tuple[Any, ...]:
    if len(results) < outputs:
        raise InvalidModelError(f"it has {outputs} outputs, but its body gives {len(results)}")
    return tuple(results)


def _common_length(sequences: Sequence[Any]) -> int:
    if len(lengths := {len(x) for x in sequences}) != 1:
        raise InvalidValueError(f"the inputs must have one length, but have {sorted(lengths)}")
    return lengths.pop()


def with_settings(
    arrays: Sequence[Any], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Any, int, int]]:
    zeros = [0] * len(arrays)
    if {len(axes), len(directions)} - {0, len(arrays)}:
        raise InvalidModelError(f"axes and directions must each list {len(arrays)} numbers")
    return list(zip(arrays, axes or zeros, directions or zeros, strict=True))


def _stacked(steps: Sequence[Sequence[Any]], empty: Sequence[Array]) -> Sequence[Array]:
    return [*map(stack, zip(*steps, strict=True))] if steps else empty
