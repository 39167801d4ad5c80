"""Lower the product of a mixture of experts."""

from __future__ import annotations

from dataclasses import asdict
from operator import index

from octavo.compiler.lowering.gemm_operands import Weights
from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.compiler.weights import nibble_layout
from octavo.graph.dims import product, round_up, typical
from octavo.graph.nodes import Node, Value
from octavo.jit.indices import planned
from octavo.jit.values import F32, I64, LANES
from octavo.kernels.access import Access
from octavo.kernels.gemm.grouped import GroupedGemm, Groups, SortIntoGroups, max_blocks
from octavo.kernels.gemm.microkernel import Operands, Problem
from octavo.kernels.gemm.microkernels import choose_microkernel
from octavo.ops.core.build import call, op
from octavo.ops.core.shorthand import transpose
from octavo.ops.microsoft.blocks import quantizes_activations
from octavo.ops.onnx.tensor.movement import reshaped
from octavo.runtime.buffers import View
from octavo.runtime.staging import at_run_time, multiple_at_run_time

# A block's rows should stay in a second-level cache while the weights stream past them.
_BLOCK_BYTES, _BLOCK_ROWS = 256 * 1024, 96


def grouped_product(schedule: Schedule, node: Node) -> None:
    (x, chosen, matrices, *_), (result,) = node.operands, node.outputs
    if x.dtype != F32 or not all(value.is_constant for value in node.operands[2:]):
        raise NoKernel("the kernel takes float32 rows and constant weights")
    (tokens, slots), (experts, n, _), k = chosen.shape, matrices.shape, index(x.shape[2])
    weights = _quantized(node, k) if node.input(3) else None
    weights = weights or Weights(transpose(matrices, (0, 2, 1)), (experts,))
    rows = max(1, typical(tokens * slots) // typical(experts))
    problem = weights.described(Problem(F32, rows, typical(n), k))
    kind = choose_microkernel(schedule.target, problem)
    panels, _ = weights.packed(schedule, kind, 1)
    if weights.blocks:
        panels = Access(panels.pointer, (weights.blocks.size // experts,))
    microkernel, tile = (
        kind.of(problem, Operands(at_run_time(panels))),
        kind.tile(schedule.target, n),
    )
    fitting = min(_BLOCK_ROWS, _BLOCK_BYTES // index(planned(microkernel.row_bytes(k))))
    block_rows = max(2, fitting // tile.height) * tile.height

    order = View.dense(I64, (tokens * slots,))
    blocks = View.dense(I64, (planned(max_blocks(tokens * slots, experts, block_rows)), 3))
    groups = at_run_time(Groups(tokens, slots, experts, block_rows, order.address, blocks.address))
    sort = SortIntoGroups(at_run_time(Access.of(schedule.view(chosen))), groups)
    schedule.add(sort, "sort", order, blocks)

    source = schedule.with_unit_stride(schedule.view(x)).broadcast_to((tokens, slots, k))
    output = View.dense(F32, result.shape)
    ends = (at_run_time(Access(view.address, view.strides[:2])) for view in (source, output))
    sizes = k, multiple_at_run_time(n, LANES), microkernel.compiled_n(n)
    tiles = tile, microkernel.gemv_tile() or tile
    activations = "int8" if weights.quantizes else "float32"
    stored = f"int{weights.blocks.bits}" if weights.blocks else problem.narrow_weights or "float32"
    arithmetic = f"{activations} x {stored}"
    kernel = GroupedGemm(groups, next(ends), next(ends), *sizes, microkernel, tiles)
    work = product(result.shape) * k
    schedule.add(kernel, "matmul", output, multiply_adds=work, arithmetic=arithmetic)
    schedule.place(result, output)


def _quantized(node: Node, k: int) -> Weights:
    """Pack all the experts as one matrix, in which each has whole panels."""
    _, _, matrices, scales, *zero_points = node.operands
    (experts, n, blocks), bits = map(index, scales.shape), node.attributes["bits"]
    block, padded = k // blocks, index(round_up(n, LANES))
    quantizes = quantizes_activations(node.input(4), None, **node.attributes)
    if block * bits % 32 or scales.dtype != F32:
        raise NoKernel("the kernel takes float32 scales, and blocks of whole 32-bit words")
    if quantizes and (block < 16 or block.bit_count() != 1):
        raise NoKernel("to round activations, the kernel takes blocks of a power of two from 16 up")

    def stacked(x: Value) -> Value:
        x = x if padded == n else op.Pad(x, [0, 0, 0, 0, padded - n, 0])
        return reshaped(x, (experts * padded, x.shape[2]))

    layout = nibble_layout(scales.constant, node.input(4), k, experts * padded, block, bits)
    operands = map(stacked, (matrices, scales, *zero_points))
    panels = call("octavo.PackNibbles", *operands, **asdict(layout))
    return Weights(panels, blocks=layout, quantizes=quantizes)
