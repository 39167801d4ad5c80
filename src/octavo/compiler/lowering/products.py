"""Lower matrix products, and what convolutions share with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from octavo.compiler.lowering.maps import elementwise
from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.compiler.lowering.weight_only import packed_blocks, packed_dequantized
from octavo.compiler.weights import packing, panels_for
from octavo.dtypes.elements import name_of
from octavo.graph.dims import Dim, Shape, Size, product, round_up, typical
from octavo.graph.expression import Expr, operand
from octavo.graph.nodes import Node, Value
from octavo.jit.values import F32, I32, LANES, U8
from octavo.kernels.access import Access
from octavo.kernels.contraction.dequantizing import DequantizingProduct
from octavo.kernels.contraction.floats import FloatProduct
from octavo.kernels.contraction.integers import IntegerProduct
from octavo.kernels.contraction.kernel import Contraction
from octavo.kernels.contraction.layouts import NibblePanels
from octavo.kernels.contraction.lone_rows import OftenLone
from octavo.kernels.contraction.nibbles import NibbleProduct
from octavo.kernels.contraction.patches import Patches, Slide
from octavo.kernels.contraction.product import Product, Tile
from octavo.kernels.contraction.runs import RunProduct
from octavo.kernels.contraction.words import WordProduct
from octavo.kernels.epilogue import Epilogue
from octavo.ops.core.build import call
from octavo.ops.microsoft.blocks import quantizes_activations
from octavo.runtime.buffers import View, merge_axes
from octavo.runtime.kernel import late

# With fewer rows than this in each, separate products would spend their time reading weights.
_FEWEST_ROWS = 32
# With fewer columns than this, streams of weights would be too short to gain from.
_FEWEST_STREAMED = 256


@dataclass(frozen=True)
class PendingProduct:
    """A contraction that lacks only its epilogue.

    `arrange` puts a view of the result's shape in the order positions, then columns; `source` has
    the same positions and then channels. The first `batched` positions choose the weights. More of
    them become batch axes if some operand of the epilogue does not step evenly through them.
    """

    schedule: Schedule
    node: Node
    kind: str
    source: View
    slides: tuple[Slide, ...]
    batched: int
    product: Callable[[int], Product]
    row_operands: Sequence[View] = ()
    arrange: Callable[[View], View] = lambda view: view
    order: Sequence[int] | None = None
    finalize: Callable[[Contraction], Any] = lambda kernel: kernel

    def __call__(self, expression: Expr, inputs: Sequence[View], result: Value) -> bool:
        operands = [self.arrange(view) for view in inputs]
        for output in (
            self.schedule.room_for(result, self.order),
            View.dense(result.dtype, result.shape, self.order),
        ):
            stored = self.arrange(output)
            split = self._split([*operands, *self.row_operands, stored])
            if split is not None and stored.is_unit(-1):
                break
        else:
            return False
        *positions, columns = stored.shape
        plain = len(positions) - len(self.slides)
        rows = merge_axes(tuple(positions[split:plain]), [self.source.strides[split:plain]])
        rows = rows or ([] if self.slides else [(1, (0,))])
        strides = (
            *self.source.strides[:split],
            *(step for _, (step,) in rows),
            *self.source.strides[plain:-1],
        )
        shape = (*(size for size, _ in rows), *positions[plain:])
        channels = self.source.shape[-1]
        adjacent = bool(self.slides) and strides[-1] * self.slides[-1].dilation == channels
        patches = Patches(
            Access(self.source.address, strides), shape, channels, self.slides, adjacent
        )
        epilogue = Epilogue(
            expression, tuple(by_rows(view, split) for view in operands), by_rows(stored, split)
        )
        tile, arithmetic = Tile.fitting(self.schedule.target, columns), self.product(split)
        if isinstance(arithmetic, RunProduct) and _is_too_slight_for_runs(patches, columns):
            arithmetic = WordProduct(**vars(arithmetic))
        batch = tuple(positions[:split])
        kernel = self.finalize(Contraction(batch, patches, columns, arithmetic, tile, epilogue))
        summary = describe(self.schedule, self.node, arithmetic)
        self.schedule.add(
            kernel, self.kind, output, self.node, multiply_adds=kernel.multiply_adds(), **summary
        )
        self.schedule.place(result, output)
        return True

    def _split(self, views: Sequence[View]) -> int | None:
        """Return how many positions must be batch axes for the rest to be evenly spaced rows."""
        positions = views[-1].shape[:-1]
        for split in range(self.batched, len(positions) - max(1, len(self.slides)) + 1):
            if len(merge_axes(positions[split:], [view.strides[split:-1] for view in views])) <= 1:
                enough = typical(product(positions[split:])) >= _FEWEST_ROWS
                return (
                    split
                    if split == self.batched or enough or len(views) == 1 + len(self.row_operands)
                    else None
                )
        return None


def _is_too_slight_for_runs(patches: Patches, columns: Size) -> bool:
    """Whether each row is short, or meets few columns, or is a patch of an image's colours."""
    colours = bool(patches.slides) and typical(patches.channels) <= 4
    slight = typical(columns) <= 32 or typical(patches.depth) <= 24
    return (colours or slight) and typical(patches.rows) >= _FEWEST_ROWS


def whole_vectors(size: Size, lanes: int = LANES) -> Size:
    """Leave a size to run time if that costs no code for a tail."""
    return late(size, lanes) if size % lanes == 0 else size


def by_rows(view: View, split: int) -> Access:
    """Return a view's strides for the batch axes, the other positions as one, and columns."""
    rows = merge_axes(view.shape[split:-1], [view.strides[split:-1]])
    return Access(
        view.address, (*view.strides[:split], rows[0][1][0] if rows else 0, view.strides[-1])
    )


def describe(schedule: Schedule, node: Node, arithmetic: Product | None = None) -> dict[str, str]:
    """Return what a product computes in, and why if that is float."""
    if isinstance(arithmetic, NibbleProduct):
        return {"arithmetic": f"int8 x int{arithmetic.layout.bits}"}
    if isinstance(arithmetic, DequantizingProduct):
        return {
            "arithmetic": f"float32 x int{arithmetic.layout.bits}",
            "reason": schedule.float_reasons.get(node.name, "the model keeps activations in float"),
        }
    x, w = (name_of(value.dtype) for value in node.operands[:2])
    reason = schedule.float_reasons.get(node.name, "") if x == "float32" else ""
    return {"arithmetic": f"{x} x {w}", "reason": reason}


def packed(schedule: Schedule, matrices: Value | View, batch: Shape) -> View:
    """Return panels for each position in `batch`. A constant is packed once, ahead of any run."""
    if isinstance(matrices, Value) and matrices.is_constant:
        panels = schedule.view(call("octavo.PackPanels", matrices))
    else:
        source = schedule.view(matrices) if isinstance(matrices, Value) else matrices
        panels = View.dense(U8, (*source.shape[:-2], panels_for(source).size))
        schedule.add(packing(source, panels), "pack", panels, arithmetic=name_of(source.dtype))
    return panels.broadcast_to((*batch, panels.shape[-1]))


def arithmetic_of(
    schedule: Schedule,
    node: Node,
    panels: View,
    zero_points: View | None,
    weight_zero_points: View | None,
) -> Callable[[int], Product]:
    """Return a function that gives the product for a number of batch axes.

    The zero points have the positions' axes and then one more: of length 1, or for the columns.
    """
    x, w = node.operands[:2]
    points = (
        _packed_zero_points(schedule, w, node.input(3), weight_zero_points)
        if x.dtype != F32
        else None
    )

    def padded(view: View, split: int) -> tuple[Size, ...]:
        return (*view.strides[:-1], *[0] * split)[:split]

    def product_for(split: int) -> Product:
        weights = Access(panels.address, padded(panels, split))
        if x.dtype == F32:
            return FloatProduct(weights)
        zero_point: Access | int = 0
        if (
            zero_points
            and (given := node.operands[2]).is_constant
            and given.constant.size == 1
            and given.constant.item() in (0, -128)
        ):
            zero_point = given.constant.item()
        elif zero_points:
            rows = by_rows(zero_points, split)
            zero_point = replace(rows, strides=rows.strides[:-1])
        columns = (
            Access(points.address, (*padded(points, split), points.strides[-1])) if points else None
        )
        return (IntegerProduct if schedule.target.has_dot else RunProduct)(
            weights, x.dtype, zero_point, columns
        )

    return product_for


def _packed_zero_points(
    schedule: Schedule, w: Value, given: Value | None, view: View | None
) -> View | None:
    """Return the zero points of the weights as they are packed, in int32, unless all are zero."""
    shift = 128 if w.dtype == U8 else 0
    if (given is None and not shift) or (
        given and given.is_constant and (given.constant == shift).all()
    ):
        return None
    if view is None:
        return schedule.view(call("Identity", np.array([-shift], I32))).broadcast_to((1,))
    shape = tuple(
        1 if stride == 0 else size for size, stride in zip(view.shape, view.strides, strict=True)
    )
    room = View.dense(I32, (*shape[:-1], round_up(shape[-1], LANES))).window(
        len(shape) - 1, 0, shape[-1]
    )
    source = View(view.address, shape, view.strides)
    schedule.add(
        elementwise(operand(0, view.dtype).cast(I32) - shift, [source], room), "elementwise", room
    )
    return room.broadcast_to(view.shape)


def matrix_product(schedule: Schedule, node: Node) -> None:
    (a, b), (result,) = node.operands[:2], node.outputs
    if node.op == "MatMul" and a.dtype != F32:
        raise NoKernel(f"products of {a.dtype} have no kernel")
    if node.op == "MatMul" and (weights := packed_dequantized(b)):
        _blocked_product(schedule, node, DequantizingProduct, *weights)
        return
    *positions, columns = result.shape
    batched = max(
        (len(positions) - b.ndim + axis + 2 for axis, n in enumerate(b.shape[:-2]) if n != 1),
        default=0,
    )
    batch = tuple(positions[:-1])
    source = schedule.with_unit_stride(schedule.view(a)).broadcast_to((*positions, a.shape[-1]))
    zero_points = weight_zero_points = None
    if given := node.input(2):
        zero_points = schedule.view(given)
        if given.ndim == 1:
            zero_points = View(zero_points.address, (*given.shape, 1), (*zero_points.strides, 0))
        zero_points = zero_points.broadcast_to((*positions, 1))
    if given := node.input(3):
        spread = schedule.view(given).broadcast_to((*batch, 1, columns))
        weight_zero_points = View(
            spread.address, (*batch, columns), (*spread.strides[:-2], spread.strides[-1])
        )
    arithmetic = arithmetic_of(
        schedule, node, packed(schedule, b, batch), zero_points, weight_zero_points
    )
    row_operands = [zero_points] if zero_points else []
    schedule.deferred[result] = PendingProduct(
        schedule, node, "matmul", source, (), batched, arithmetic, row_operands
    )


def nibble_product(schedule: Schedule, node: Node) -> None:
    if node.input(4):
        raise NoKernel("the kernel takes no g_idx")
    a = node.operands[0]
    if a.dtype != F32 or a.ndim < 2 or not all(value.is_constant for value in node.operands[1:]):
        raise NoKernel("the kernel takes float32 matrices and constant weights")
    in_integers = quantizes_activations(node.input(3), None, **node.attributes)
    kind = NibbleProduct if in_integers else DequantizingProduct
    _blocked_product(schedule, node, kind, *packed_blocks(node))


def _blocked_product(
    schedule: Schedule,
    node: Node,
    kind: type[NibbleProduct | DequantizingProduct],
    panels: Value,
    layout: NibblePanels,
) -> None:
    source = schedule.with_unit_stride(schedule.view(node.operands[0]))
    arithmetic = kind(Access(schedule.view(panels).address, ()), layout)
    schedule.deferred[node.outputs[0]] = PendingProduct(
        schedule, node, "matmul", source, (), 0, lambda _: arithmetic
    )


def expect_lone_rows(schedule: Schedule) -> None:
    """Give large matrix products code for a single row, if they have one or the model decodes."""
    for step in schedule.steps:
        if step.kind != "matmul" or not isinstance(kernel := step.action, Contraction):
            continue
        rows = kernel.patches.rows
        likely = rows == 1 or (schedule.caches and isinstance(rows, Dim))
        large = isinstance(kernel.columns, int) and kernel.columns >= _FEWEST_STREAMED
        if likely and large and not isinstance(kernel.product, WordProduct):
            step.action = OftenLone(kernel)
