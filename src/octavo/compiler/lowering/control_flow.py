"""Lower If and Loop to the steps of their bodies, with jumps around them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from octavo.compiler.lowering.in_place import overwrite
from octavo.compiler.lowering.indexing import write_row
from octavo.compiler.lowering.schedule import Schedule
from octavo.graph.appending import FIRST_CARRIED_IN
from octavo.graph.nodes import Graph, Node, constant
from octavo.jit.values import I64, U8
from octavo.kernels.indexing.loop_counter import CountIteration
from octavo.runtime.assembly import Jump, Step
from octavo.runtime.buffers import Address, View

LowerNode = Callable[[Schedule, Node], None]


def branch(schedule: Schedule, node: Node, lower_node: LowerNode) -> None:
    """Both branches write their results to the same places."""
    condition, *captured = map(schedule.view, node.operands)
    outputs = list(map(schedule.allocate, node.outputs))

    def emit(name: str) -> None:
        body = node.attributes[name]
        with schedule.inside(body, captured, dict(zip(body.outputs, outputs, strict=True))):
            for result, output in zip(_lower(schedule, body, lower_node), outputs, strict=True):
                schedule.copy(result, output)

    to_else, to_end = Jump(condition.address), Jump()
    schedule.jump(to_else, "if")
    emit("then_branch")
    schedule.jump(to_end)
    to_else.target = schedule.jump(Jump())
    emit("else_branch")
    to_end.target = _end(schedule, node, outputs)


def loop(schedule: Schedule, node: Node, lower_node: LowerNode) -> None:
    """The carried values live where the node's results do, and are replaced after an iteration."""
    body, end = node.attributes["body"], len(node.inputs) - node.attributes["captured"]
    limit, condition = (schedule.view(x) if x else None for x in node.inputs[:FIRST_CARRIED_IN])
    initial = [schedule.view(x) for x in node.inputs[FIRST_CARRIED_IN:end] if x]
    captured = [schedule.view(x) for x in node.inputs[end:] if x]
    outputs = list(map(schedule.allocate, node.outputs))
    carried, stacks = outputs[: len(initial)], outputs[len(initial) :]
    counter, going = View.dense(I64, body.inputs[0].shape), View.dense(U8, ())

    def count(condition: View | None, *, starts: bool) -> None:
        max_trips, byte = (
            limit.address if limit else None,
            condition.as_bits() if condition else None,
        )
        kernel = CountIteration(
            starts, max_trips, byte.address if byte else None, counter.address, going.address
        )
        schedule.add(kernel, "count", counter, going)

    for source, destination in zip(initial, carried, strict=True):
        schedule.copy(source, destination)
    count(condition, starts=True)
    first, to_end = len(schedule.steps), Jump(going.address)
    head = schedule.jump(to_end, node.attributes["operator"].lower(), counter, *carried)
    with schedule.inside(body, [counter, going, *carried, *captured], {}):
        again, *results = _lower(schedule, body, lower_node)
        for row, stack in zip(results[len(carried) :], stacks, strict=True):
            write_row(schedule, row, stack, counter)
        # A result that is a view of the counter or of a carried value is about to be overwritten.
        replaced = {view.buffer for view in (counter, *carried)}
        results = [
            schedule.dense_copy(new) if new.buffer in replaced and new != old else new
            for new, old in zip(results, carried, strict=False)
        ]
        count(again, starts=False)
        pairs = zip(results, carried, strict=True)
        for new, old in [pair for pair in pairs if not overwrite(schedule, first, *pair)]:
            schedule.copy(new, old)
        _clear_again(schedule, first)
    schedule.jump(Jump(target=head))
    to_end.target = _end(schedule, node, outputs)


def _lower(schedule: Schedule, body: Graph, lower_node: LowerNode) -> list[View]:
    owner = schedule.node
    for node in body.nodes():
        lower_node(schedule, node)
    schedule.node = owner
    return list(map(schedule.view, body.outputs))


def _end(schedule: Schedule, node: Node, outputs: Sequence[View]) -> Step:
    """Add a step that does nothing, at which the node's results are complete."""
    end = schedule.jump(Jump(), "jump", *outputs)
    for value, view in zip(node.outputs, outputs, strict=True):
        schedule.place(value, view)
    return end


def _clear_again(schedule: Schedule, first: int) -> None:
    """Each iteration has to find the body's own zeroed buffers as the start of a run does."""
    earlier = {buffer for step in schedule.steps[:first] for buffer in step.buffers}
    zero = schedule.view(constant(np.zeros((), U8)))
    for buffer in dict.fromkeys(b for step in schedule.steps[first:] for b in step.buffers):
        if buffer.kind == "zeroed" and buffer not in earlier:
            whole = View(Address(buffer, 0, U8), (buffer.size,), (1,))
            schedule.copy(zero.broadcast_to(whole.shape), whole)
