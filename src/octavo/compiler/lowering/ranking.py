"""Lower TopK, and the searches of NonMaxSuppression and DynamicTimeWarping."""

from __future__ import annotations

from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import Size
from octavo.graph.nodes import Node
from octavo.jit.values import F16, F32, F64, I64
from octavo.kernels.access import Access
from octavo.kernels.ranking.heap import MAX_POSITIONS
from octavo.kernels.ranking.suppression import SuppressBoxes
from octavo.kernels.ranking.time_warping import WarpingMoves
from octavo.kernels.ranking.top_k import TopK
from octavo.runtime.buffers import View
from octavo.runtime.staging import at_run_time


def _require_positions(count: Size) -> None:
    if isinstance(count, int) and count > MAX_POSITIONS:
        raise NoKernel(f"it ranks more than {MAX_POSITIONS:,} elements")
    require_at_most(count, MAX_POSITIONS, "there are too many elements to rank")


def top_k(schedule: Schedule, node: Node) -> None:
    x = node.operands[0]
    if x.dtype.kind not in "iu" and x.dtype not in (F16, F32, F64):
        raise NoKernel(f"kernels do not rank {x.dtype}")
    axis, outputs = node.attributes["axis"] % x.ndim, list(map(schedule.allocate, node.outputs))
    _require_positions(x.shape[axis])
    if len(outputs) == 1:
        outputs.append(View.dense(I64, outputs[0].shape))
    order = [*(other for other in range(x.ndim) if other != axis), axis]
    source, *results = (view.transpose(order) for view in (schedule.view(x), *outputs))
    sizes = source.shape[:-1], source.shape[-1], results[0].shape[-1]
    kernel = TopK(*sizes, bool(node.attributes["largest"]), *map(Access.of, (source, *results)))
    schedule.add(at_run_time(kernel), "rank", *outputs)
    for value, view in zip(node.outputs, outputs, strict=False):
        schedule.place(value, view)


def suppress_boxes(schedule: Schedule, node: Node) -> None:
    boxes, scores, _, overlap, *floor = map(schedule.view, node.operands)
    kept, counts = map(schedule.allocate_contiguous, node.outputs)
    images, classes, count = scores.shape
    _require_positions(count)
    kernel = SuppressBoxes(
        *(images, classes, count, kept.shape[2], bool(node.attributes["centered"])),
        *(Access.of(boxes), Access.of(scores), Access.of(overlap)),
        Access.of(floor[0]) if floor else None,
        *(Access.of(kept), Access.of(counts)),
    )
    schedule.add(kernel, "rank", kept, counts, arithmetic=scores.dtype.name)
    for value, view in zip(node.outputs, (kept, counts), strict=True):
        schedule.place(value, view)


def warping_moves(schedule: Schedule, node: Node) -> None:
    costs, moves = schedule.view(node.operands[0]), schedule.allocate(node.outputs[0])
    height, width = costs.shape
    kernel = WarpingMoves(height, width, Access.of(costs), Access.of(moves))
    schedule.add(kernel, "rank", moves, arithmetic="float32")
    schedule.place(node.outputs[0], moves)
