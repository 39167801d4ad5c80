"""Lower matrix products, and the convolutions that are GEMMs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from octavo.compiler.fusion import Chain
from octavo.compiler.lowering.epilogues import Tail, bare_tail, complete, whole_tail
from octavo.compiler.lowering.gemm_operands import (
    Weights,
    activation_zero_point,
    by_rows,
    matrix_weights,
)
from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.dtypes.elements import name_of
from octavo.graph.dims import Dim, Index, product, typical
from octavo.graph.nodes import Node
from octavo.jit.indices import min_size
from octavo.jit.values import F32
from octavo.kernels.access import Access
from octavo.kernels.either import Either
from octavo.kernels.gemm.driver import Gemm, Section
from octavo.kernels.gemm.im2col import Im2col, WindowAxis
from octavo.kernels.gemm.microkernel import Operands, Problem, Tile
from octavo.kernels.gemm.microkernels import choose_microkernel
from octavo.kernels.gemm.short import ShortGemm
from octavo.runtime.buffers import View, merge_axes
from octavo.runtime.kernel import Kernel

# With fewer rows than this in each, separate GEMMs would spend their time reading weights.
_MIN_ROWS = 32
# With fewer columns than this, a GEMV would not repay the time to compile it.
_MIN_STREAMED = 256


@dataclass(frozen=True)
class Draft:
    """One chain as a GEMM, which may yet share its step with others."""

    chain: Chain
    tail: Tail
    output: View
    problem: Problem
    batch: tuple[Index, ...]
    source: Im2col
    tile: Tile
    section: Section

    def multiply_adds(self) -> Index:
        return product(self.batch) * self.source.m * self.source.k * self.section.n


@dataclass(frozen=True)
class GemmOperands:
    """A GEMM that lacks only its tail.

    `arrange` puts a view of the result's shape in the order positions, then columns; `source` has
    the same positions and then channels, and so has `zero_points`, with one channel. The first
    `batched` positions choose the weights. More of them become batch axes if some operand of the
    epilogue does not step evenly through them. `order` is the result's, if no reader prefers one.
    """

    schedule: Schedule
    source: View
    zero_points: View | None
    weights: Weights
    batched: int
    axes: tuple[WindowAxis, ...] = ()
    arrange: Callable[[View], View] = lambda view: view
    order: Sequence[int] | None = None

    def draft(self, chain: Chain, tail: Tail) -> Draft:
        """Take the tail if its operands' layouts allow, and otherwise only store the sums."""
        found = self._draft(chain, tail) or self._draft(chain, bare_tail(chain))
        assert found
        return found

    def _draft(self, chain: Chain, tail: Tail) -> Draft | None:
        operands, result = [self.arrange(view) for view in tail.inputs], tail.result
        for output in (
            self.schedule.allocate(result, self.order),
            View.dense(result.dtype, result.shape, self.order),
        ):
            stored = self.arrange(output)
            split = self._split(operands, stored)
            if split is not None and stored.is_unit(-1):
                break
        else:
            return None
        *positions, n = stored.shape
        source, (x, *_) = self._rows(positions, split), chain.anchor.operands
        sizes = typical(source.m), typical(n), typical(source.k)
        channels = typical(source.channels) if self.axes else None
        problem = self.weights.described(Problem(x.dtype, *sizes, image_channels=channels))
        kind = choose_microkernel(self.schedule.target, problem)
        weights, weight_zero_points = self.weights.packed(self.schedule, kind, split)
        zero_point = activation_zero_point(chain.anchor, self.zero_points, split)
        microkernel = kind.of(problem, Operands(weights, zero_point, weight_zero_points))
        epilogue = tail.epilogue((by_rows(x, split) for x in operands), by_rows(stored, split))
        tile, section = kind.tile(self.schedule.target, n), Section(n, microkernel, epilogue)
        return Draft(chain, tail, output, problem, tuple(positions[:split]), source, tile, section)

    def _rows(self, positions: Sequence[Any], split: int) -> Im2col:
        plain, own = len(positions) - len(self.axes), self.source.strides
        rows = merge_axes(tuple(positions[split:plain]), [own[split:plain]])
        rows = rows or ([] if self.axes else [(1, (0,))])
        strides = (*own[:split], *(step for _, (step,) in rows), *own[plain:-1])
        shape, channels = (*(size for size, _ in rows), *positions[plain:]), self.source.shape[-1]
        adjacent = bool(self.axes) and strides[-1] * self.axes[-1].dilation == channels
        return Im2col(Access(self.source.address, strides), shape, channels, self.axes, adjacent)

    def _split(self, operands: Sequence[View], stored: View) -> int | None:
        """Return how many positions must be batch axes for the rest to be evenly spaced rows."""
        views = [*operands, stored, *([self.zero_points] if self.zero_points else [])]
        positions = stored.shape[:-1]
        for split in range(self.batched, len(positions) - max(1, len(self.axes)) + 1):
            if len(merge_axes(positions[split:], [view.strides[split:-1] for view in views])) <= 1:
                enough = typical(product(positions[split:])) >= _MIN_ROWS
                return split if split == self.batched or enough or not operands else None
        return None


def as_gemm(schedule: Schedule, drafts: Sequence[Draft], *, coarse: bool = False) -> Kernel:
    """Return the kernel for any number of rows. `coarse` is as for `Tile`."""
    first, sections = drafts[0], [draft.section for draft in drafts]
    if len(drafts) == 1 and ShortGemm.suits(first.source, first.section):
        return ShortGemm.of(schedule.target, first.batch, first.source, first.section)
    tile = replace(first.tile, coarse=coarse)
    return Gemm.of(schedule.target, first.batch, first.source, tile, sections)


def add_step(schedule: Schedule, kernel: Kernel, kind: str, drafts: Sequence[Draft]) -> None:
    node, problem = drafts[0].chain.anchor, drafts[0].problem
    summary = describe(schedule, node)
    if problem.blocks and problem.quantizes_activations:
        summary = {"arithmetic": f"int8 x int{problem.blocks.bits}"}
    elif problem.blocks:
        reason = schedule.float_reasons.get(node.name, "the model keeps activations in float")
        summary = {"arithmetic": f"float32 x int{problem.blocks.bits}", "reason": reason}
    elif problem.narrow_weights:
        summary["arithmetic"] = f"float32 x {problem.narrow_weights}"
    work, outputs = sum(x.multiply_adds() for x in drafts), (x.output for x in drafts)
    schedule.add(kernel, kind, *outputs, name=node.name, multiply_adds=work, **summary)
    for draft in drafts:
        complete(schedule, draft.chain, draft.tail, draft.output)


def describe(schedule: Schedule, node: Node) -> dict[str, str]:
    """Return the types that a node multiplies, and why if they are float."""
    x, w = (name_of(value.dtype) for value in node.operands[:2])
    reason = schedule.float_reasons.get(node.name, "") if x == "float32" else ""
    return {"arithmetic": f"{x} x {w}", "reason": reason}


def matrix_products(schedule: Schedule, chains: Sequence[Chain]) -> None:
    """Lower products of the same rows, into one step if their microkernels and layouts agree."""
    group: list[Draft] = []
    for chain, operands in [(chain, _operands(schedule, chain.anchor)) for chain in chains]:
        unplaced = {draft.tail.result: draft.output for draft in group}
        draft = operands.draft(chain, whole_tail(schedule, chain, unplaced))
        if not all(_may_follow(draft, other) for other in group):
            _add_products(schedule, group)
            group = []
        group.append(draft)
        if draft.tail.result is not chain.result:
            _add_products(schedule, group)
            group = []
    if group:
        _add_products(schedule, group)


def _operands(schedule: Schedule, node: Node) -> GemmOperands:
    a, (*positions, _) = node.operands[0], node.outputs[0].shape
    if node.op == "MatMul" and a.dtype != F32:
        raise NoKernel(f"products of {a.dtype} have no kernel")
    weights = matrix_weights(schedule, node)
    source = schedule.with_unit_stride(schedule.view(a)).broadcast_to((*positions, a.shape[-1]))
    zero_points = None
    if node.op == "MatMulInteger" and (given := node.input(2)):
        zero_points = schedule.view(given)
        if given.ndim == 1:
            zero_points = View(zero_points.address, (*given.shape, 1), (*zero_points.strides, 0))
        zero_points = zero_points.broadcast_to((*positions, 1))
    batch = () if weights.blocks else node.operands[1].shape[:-2]
    first = len(positions) - len(batch)
    batched = max((first + axis for axis, size in enumerate(batch) if size != 1), default=0)
    return GemmOperands(schedule, source, zero_points, weights, batched)


def _add_products(schedule: Schedule, drafts: Sequence[Draft]) -> None:
    """Add one step, with a GEMV if its weights are wide and it has one row or the model decodes."""
    first, sections = drafts[0], [draft.section for draft in drafts]
    m, tile = first.source.m, first.section.microkernel.gemv_tile()
    kernel = as_gemm(schedule, drafts)
    is_wide = any(isinstance(x.n, int) and x.n >= _MIN_STREAMED for x in sections)
    if tile and is_wide and (m == 1 or (schedule.caches and isinstance(m, Dim))):
        one_row = replace(first.source, shape=(1,) * len(first.source.shape))
        gemv = Gemm.of(schedule.target, first.batch, one_row, tile, sections)
        kernel = gemv if m == 1 else Either(min_size(1, m) - min_size(1, m // 2), gemv, kernel)
    add_step(schedule, kernel, "matmul", drafts)


def _may_follow(draft: Draft, other: Draft) -> bool:
    """Whether two GEMMs differ only in their weights and tails, and all that the first reads of the
    other's work is the result in the same place."""
    written = other.section.epilogue.output
    return _form(draft) == _form(other) and all(
        view.buffer is not other.output.buffer
        or (x == written and draft.section.n == other.section.n)
        for view, x in zip(draft.tail.inputs, draft.section.epilogue.inputs, strict=True)
    )


def _form(draft: Draft) -> Any:
    microkernel = draft.section.microkernel
    own = {field.name: getattr(microkernel, field.name) for field in fields(microkernel)}
    own |= {
        name: x.strides for name, x in own.items() if type(x) is Access and name != "zero_point"
    }
    return draft.batch, draft.source, draft.tile, type(microkernel), own
