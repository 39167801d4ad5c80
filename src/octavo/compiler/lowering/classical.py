"""Lower the parts of classical models that no other operator expresses."""

from __future__ import annotations

from operator import index

from octavo.compiler.lowering.schedule import Schedule
from octavo.graph.dims import product
from octavo.graph.nodes import Node
from octavo.kernels.access import Access
from octavo.kernels.classical.coupling import CouplePairs
from octavo.kernels.classical.forest import Forest, NodeColumns
from octavo.kernels.classical.key_search import FindNumbers
from octavo.ops.ml import forest as tables
from octavo.ops.ml.support_vectors import COUPLING_ROUNDS, COUPLING_TOLERANCE
from octavo.runtime.buffers import View
from octavo.runtime.staging import at_run_time


def forest(schedule: Schedule, node: Node) -> None:
    x, nodes, roots, first_targets, weights = map(schedule.view, node.operands)
    output, aggregate = schedule.allocate_contiguous(node.outputs[0]), node.attributes["aggregate"]
    leaves, width = weights.shape
    kernel = Forest(
        *(at_run_time(x.shape[0]), at_run_time(roots.shape[0]), output.shape[1], width),
        aggregate=aggregate,
        no_vote=tables.NO_VOTE[aggregate],
        columns=NodeColumns(tables.FEATURE, tables.LOW, tables.HIGH, tables.OUTSIDE),
        x=at_run_time(Access.of(x)),
        nodes=Access.of(nodes.window(0, leaves, nodes.shape[0] - leaves)),
        roots=Access.of(roots),
        first_targets=Access.of(first_targets),
        weights=Access.of(weights),
        output=Access.of(output),
    )
    schedule.add(kernel, "trees", output)
    schedule.place(node.outputs[0], output)


def couple_pairs(schedule: Schedule, node: Node) -> None:
    wins, output = schedule.view(node.operands[0]), schedule.allocate_contiguous(node.outputs[0])
    samples, classes = output.shape
    limits = COUPLING_ROUNDS, COUPLING_TOLERANCE
    kernel = CouplePairs(samples, classes, *limits, Access.of(wins), Access.of(output))
    schedule.add(kernel, "rows", output)
    schedule.place(node.outputs[0], output)


def find_numbers(schedule: Schedule, node: Node) -> None:
    x, keys, positions = map(schedule.view, node.operands)
    output, length = schedule.allocate_contiguous(node.outputs[0]), product(x.shape)
    flat = x.reshape((length,)) or View(schedule.dense_copy(x).address, (length,), (1,))
    kernel = FindNumbers(
        *(length, index(keys.shape[0]), bool(node.attributes["must_find"])),
        *(Access.of(flat), Access.of(keys), Access.of(positions), Access(output.address, (1,))),
    )
    schedule.add(kernel, "table", output)
    schedule.place(node.outputs[0], output)
