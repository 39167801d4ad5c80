"""Find the sequences that a Loop only appends to, which is how a scripted list is exported."""

from __future__ import annotations

from collections.abc import Sequence

from octavo.graph.nodes import Graph, Node, Value

# A Loop and its body take two things before the carried values, and the body gives one.
FIRST_CARRIED_IN, FIRST_CARRIED_OUT = 2, 1


def appended_items(loop: Node) -> dict[int, Value]:
    """Return, by position among the carried values, the one item that each iteration appends to
    a sequence that it does not read."""
    body: Graph = loop.attributes["body"]
    own = body.inputs[FIRST_CARRIED_IN : len(body.inputs) - loop.attributes["captured"]]
    items, outputs = {}, list(body.outputs)
    for i, (before, after) in enumerate(zip(own, outputs[FIRST_CARRIED_OUT:], strict=False)):
        node = after.producer
        while node and node.op == "Identity":
            node = node.operands[0].producer
        if node and node.op == "SequenceInsert" and node.operands[:-1] == [before]:
            outputs[FIRST_CARRIED_OUT + i] = items[i] = node.operands[1]
    read = {*outputs, *(x for node in Graph([], outputs).nodes() for x in node.operands)}
    return {i: item for i, item in items.items() if own[i] not in read}


def stacked_sequences(graph: Graph, nodes: Sequence[Node]) -> set[Value]:
    """Return both ends of each sequence that starts empty, is appended to by one Loop, and is then
    only concatenated. A plan can hold its items as the rows of one tensor."""
    empty = {node.outputs[0] for node in nodes if node.op == "SequenceEmpty"}
    loops = [node for node in nodes if node.op == "Loop" and not empty.isdisjoint(node.operands)]
    if not loops:
        return set()
    reads = [x for node in nodes if node.op != "ConcatFromSequence" for x in node.operands]
    reads += graph.outputs
    concatenated = {node.operands[0] for node in nodes if node.op == "ConcatFromSequence"}
    ends: set[Value] = set()
    for loop in loops:
        for i in appended_items(loop):
            first, last = loop.input(FIRST_CARRIED_IN + i), loop.outputs[i : i + 1]
            is_private = first in empty - concatenated and reads.count(first) == 1
            if first and is_private and last and last[0] not in reads:
                ends.update((first, *last))
    return ends
