"""Find the outputs that extend an input, and leave capacity for `runtime.kv_cache`."""

from __future__ import annotations

from octavo.compiler.rewriting import made_by
from octavo.graph.copying import bodies_of
from octavo.graph.dims import Dim, Size
from octavo.graph.nodes import Graph, Value
from octavo.runtime.buffers import Kind, View
from octavo.runtime.plan import ROWS_AXIS, SPARE_ROWS


def find_caches(graph: Graph) -> list[tuple[int, int]]:
    """Return the positions of each cache's input and output. All have the same lengths."""
    pairs: dict[int, int] = {}
    lengths = None
    for position, present in enumerate(graph.outputs):
        node = made_by(present, "octavo.Append", "Concat")
        if not node or present.ndim != 4 or node.attributes.get("axis", ROWS_AXIS) % 4 != ROWS_AXIS:
            continue
        past = node.operands[0]
        own = (past.shape[ROWS_AXIS], present.shape[ROWS_AXIS])
        alone = graph.outputs.count(present) == 1 and present.dtype.itemsize <= 8
        grows = past in graph.inputs and isinstance(own[0], Dim)
        if grows and alone and own == (lengths := lengths or own):
            pairs.setdefault(graph.inputs.index(past), position)
    return list(pairs.items())


def has_decoding_branch(graph: Graph) -> bool:
    """Whether a branch extends one of its inputs, as in a decoder that is merged with the form for
    its first step. The graph need not have types."""
    branches = (body for node in graph.nodes() if node.op == "If" for body in bodies_of(node))
    return any(
        node.op == "Concat" and node.operands[0] in body.inputs
        for body in branches
        for node in body.nodes()
    )


def end_view(value: Value, kind: Kind, *, is_cache: bool) -> View:
    """Return the view of one of the graph's inputs or outputs."""
    if not is_cache:
        return View.dense(value.dtype, value.shape, kind=kind)
    shape: list[Size] = list(value.shape)
    shape[ROWS_AXIS] += SPARE_ROWS[kind == "output"]
    storage = View.dense(value.dtype, tuple(shape), kind=kind)
    return storage.window(ROWS_AXIS, 0, value.shape[ROWS_AXIS])
