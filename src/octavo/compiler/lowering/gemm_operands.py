"""A GEMM's weights and zero points, in the forms that microkernels read."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from octavo.compiler.lowering.maps import elementwise
from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.compiler.lowering.weight_only import packed_blocks, packed_dequantized
from octavo.compiler.passes.narrow_constants import before_widening, narrowest_exact_type
from octavo.compiler.weights import packing
from octavo.dtypes.elements import name_of
from octavo.graph.dims import Shape, Size, round_up
from octavo.graph.expression import operand
from octavo.graph.nodes import Node, Value
from octavo.jit.indices import planned
from octavo.jit.values import F32, I32, LANES, U8
from octavo.kernels.access import Access
from octavo.kernels.gemm.layouts.byte_panels import BytePanels
from octavo.kernels.gemm.layouts.nibble_panels import NibblePanels
from octavo.kernels.gemm.microkernel import Microkernel, Problem
from octavo.ops.core.build import call
from octavo.ops.microsoft.blocks import quantizes_activations
from octavo.runtime.buffers import View, merge_axes


@dataclass(frozen=True)
class Weights:
    """`matrices` has a K by N matrix for each position in `batch`, or else is already packed in
    `blocks`. `zero_points` are as `packed_zero_points` gives them. Constant float32 weights that
    are `streamed`, for one row at a time, are packed in 16 bits if that loses nothing."""

    matrices: Value | View
    batch: Shape = ()
    zero_points: View | None = None
    blocks: NibblePanels | None = None
    quantizes: bool = False
    streamed: bool = False

    @cached_property
    def _narrow(self) -> Value | None:
        return before_widening(self.matrices) if isinstance(self.matrices, Value) else None

    @cached_property
    def _narrow_type(self) -> str:
        if self._narrow:
            return name_of(self._narrow.dtype)
        x = self.matrices
        if self.streamed and isinstance(x, Value) and x.is_constant and x.dtype == F32:
            return narrowest_exact_type(x.constant)
        return ""

    def described(self, problem: Problem) -> Problem:
        """Add to a problem how these weights are stored."""
        narrow = self._narrow_type
        return replace(
            problem, blocks=self.blocks, quantizes_activations=self.quantizes, narrow_weights=narrow
        )

    def packed(
        self, schedule: Schedule, microkernel: type[Microkernel], batch_axes: int
    ) -> tuple[Access, Access | None]:
        """Return the panels in a microkernel's layout, and their zero points."""

        def batch_strides(view: View) -> tuple[Size, ...]:
            return (*view.strides[:-1], *[0] * batch_axes)[:batch_axes]

        panels, points = self._panels(schedule, microkernel), self.zero_points
        by_column = None
        if points:
            by_column = Access(points.address, (*batch_strides(points), points.strides[-1]))
        return Access(panels.address, batch_strides(panels)), by_column

    def _panels(self, schedule: Schedule, microkernel: type[Microkernel]) -> View:
        """A constant is packed once, ahead of any run."""
        matrices = self._narrow or self.matrices
        if isinstance(matrices, Value) and matrices.is_constant:
            if not self.blocks:
                matrices = call("octavo.PackPanels", matrices, layout=microkernel.layout.name)
            panels = schedule.view(matrices)
        else:
            source = schedule.view(matrices) if isinstance(matrices, Value) else matrices
            layout = microkernel.layout(*source.shape[-2:])
            if isinstance(layout, BytePanels):
                layout = replace(layout, is_portable=False)
            panels = View.dense(U8, (*source.shape[:-2], planned(layout.size)))
            kernel = packing(source, layout, panels)
            schedule.add(kernel, "pack", panels, arithmetic=name_of(source.dtype))
        return panels.broadcast_to((*self.batch, panels.shape[-1]))


def matrix_weights(schedule: Schedule, node: Node) -> Weights:
    """Return the right operand of a matrix product."""
    (a, b), (*batch, _, n) = node.operands[:2], (1, *node.outputs[0].shape)
    if node.op == "com.microsoft.MatMulNBits":
        if node.input(4):
            raise NoKernel("the kernel takes no g_idx")
        if 0 in b.shape:
            raise NoKernel("the weights are empty")
        if a.dtype != F32 or a.ndim < 2 or not all(x.is_constant for x in node.operands[1:]):
            raise NoKernel("the kernel takes float32 matrices and constant weights")
        panels, blocks = packed_blocks(node)
        quantizes = quantizes_activations(node.input(3), None, **node.attributes)
        return Weights(panels, blocks=blocks, quantizes=quantizes)
    if a.dtype == F32 and (found := packed_dequantized(b)):
        return Weights(found[0], blocks=found[1])
    shape, zero_points = tuple(batch[1:]), None
    if given := node.input(3):
        spread = schedule.view(given).broadcast_to((*shape, 1, n))
        zero_points = View(spread.address, (*shape, n), (*spread.strides[:-2], spread.strides[-1]))
    zero_points = packed_zero_points(schedule, node, zero_points)
    return Weights(b, shape, zero_points, streamed=schedule.decodes)


def activation_zero_point(node: Node, zero_points: View | None, batch_axes: int) -> Access | int:
    """The zero points that make the activations unsigned or leave them alone are compiled in."""
    if zero_points is None:
        return 0
    given = node.operands[2]
    if given.is_constant and given.constant.size == 1 and given.constant.item() in (0, -128):
        return given.constant.item()
    rows = by_rows(zero_points, batch_axes)
    return replace(rows, strides=rows.strides[:-1])


def by_rows(view: View, split: int) -> Access:
    """Return a view's strides for the batch axes, the other positions as one, and columns."""
    rows = merge_axes(view.shape[split:-1], [view.strides[split:-1]])
    return Access(
        view.address, (*view.strides[:split], rows[0][1][0] if rows else 0, view.strides[-1])
    )


def packed_zero_points(schedule: Schedule, node: Node, view: View | None) -> View | None:
    """Return the zero points of the weights as they are packed, in int32, unless all are zero."""
    given, shift = node.input(3), 128 if node.operands[1].dtype == U8 else 0
    if (given is None and not shift) or (
        given and given.is_constant and (given.constant == shift).all()
    ):
        return None
    if view is None:
        return schedule.view(call("Identity", np.array([-shift], I32))).broadcast_to((1,))
    shape = tuple(
        1 if stride == 0 else size for size, stride in zip(view.shape, view.strides, strict=True)
    )
    points = View.dense(I32, (*shape[:-1], round_up(shape[-1], LANES))).window(
        len(shape) - 1, 0, shape[-1]
    )
    source = View(view.address, shape, view.strides)
    schedule.add(
        elementwise(operand(0, view.dtype).cast(I32) - shift, [source], points),
        "elementwise",
        points,
    )
    return points.broadcast_to(view.shape)
