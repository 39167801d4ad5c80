"""Packing is an operator, so that a packed weight is a constant with a recipe like any other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from octavo.dtypes.bit_fields import pack_bits, unpack_bits
from octavo.dtypes.elements import Array, Element, integer_limits
from octavo.graph.dims import product, round_up, symbol
from octavo.graph.nodes import TensorType, Value, topological_order
from octavo.jit import targets
from octavo.jit.indices import planned
from octavo.jit.targets.target import Target
from octavo.jit.values import LANES, U8
from octavo.kernels.access import Access
from octavo.kernels.gemm.layouts.nibble_panels import NibblePanels
from octavo.kernels.gemm.packing import MATRIX_LAYOUTS, MatrixLayout, PackMatrices
from octavo.ops.core.table import operator
from octavo.runtime.assembly import Step, assemble
from octavo.runtime.buffers import View
from octavo.runtime.executor import Executor, contiguous
from octavo.runtime.huge_pages import weight_memory
from octavo.runtime.plan import Plan
from octavo.runtime.staging import at_run_time


def packing(matrices: View, layout: MatrixLayout, packed: View) -> PackMatrices:
    batch, source = at_run_time((matrices.shape[:-2], Access.of(matrices)))
    return PackMatrices(batch, source, layout, packed.address)


def _panels_rule(matrices: Value, *, layout: str) -> TensorType:
    size = MATRIX_LAYOUTS[layout](*matrices.shape[-2:]).size
    return TensorType(U8, (*matrices.shape[:-2], planned(size)))


@operator("octavo.PackPanels", rule=_panels_rule)
def pack_panels(matrices: Array, *, layout: str) -> Array:
    """Pack `[..., K, N]` in a layout, with the kernel that packs activations."""
    swapped = matrices.strides[-1] > matrices.strides[-2]
    source = contiguous(matrices.swapaxes(-1, -2) if swapped else matrices)
    source = source.reshape(product(source.shape[:-2]), *source.shape[-2:])
    executor = _packer(matrices.dtype, layout, swapped, targets.current())
    binding = executor.bind((source.shape,))
    assert binding
    ((shape, _),) = binding.outputs
    packed = weight_memory(math.prod(shape))
    executor.run(binding, [source], [packed])
    return packed.reshape(*matrices.shape[:-2], shape[-1])


def compile_packers(constants: Sequence[Value], target: Target) -> None:
    """Compile the kernels that computing these constants may need."""
    nodes = topological_order(constants, through_constants=True)
    packers = (node for node in nodes if node.op == "octavo.PackPanels")
    for dtype, layout in {(node.operands[0].dtype, node.attributes["layout"]) for node in packers}:
        for swapped in (False, True):
            _packing_plan(dtype, layout, swapped, target)


@cache
def _packer(dtype: Element, layout: str, swapped: bool, target: Target) -> Executor:
    return Executor(_packing_plan(dtype, layout, swapped, target), [], [], 1)


def _packing_plan(dtype: Element, layout: str, swapped: bool, target: Target) -> Plan:
    source = View.dense(dtype, tuple(map(symbol, "abc")), kind="input")
    matrices = source.transpose((0, 2, 1)) if swapped else source
    panels = MATRIX_LAYOUTS[layout](*matrices.shape[-2:])
    packed = View.dense(U8, (source.shape[0], planned(panels.size)), kind="output")
    return assemble([Step(packing(matrices, panels, packed))], [source], [packed], [], target)


def nibble_layout(
    scales: Array, zero_points: Value | None, depth: int, columns: int, block: int, bits: int
) -> NibblePanels:
    """Scales that came from a bfloat16 checkpoint lose nothing in half the space."""
    short = not (scales.view(np.uint32) & 0xFFFF).any()
    point_bytes = 0 if zero_points is None else zero_points.dtype.itemsize
    return NibblePanels(depth, columns, block, 2 if short else 4, point_bytes, bits)


def _fields_rule(integers: Value, *, bits: int, multiple: int) -> TensorType:
    return TensorType(U8, (integers.shape[0], round_up(integers.shape[1] * bits, multiple) // 8))


@operator("octavo.PackFields", rule=_fields_rule)
def pack_fields(integers: Array, *, bits: int, multiple: int) -> Array:
    """Pack rows as MatMulNBits does, each to a `multiple` of bits. The lowest value becomes 0."""
    fields = integers.astype(np.uint8) - np.uint8(integer_limits(integers.dtype)[0] % 256)
    fields = np.pad(fields & 2**bits - 1, [(0, 0), (0, -fields.shape[1] % (multiple // bits))])
    return pack_bits(fields, bits)


def _nibbles_rule(*_: Value | None, **layout: int) -> TensorType:
    return TensorType(U8, (NibblePanels(**layout).size,))


@operator("octavo.PackNibbles", rule=_nibbles_rule)
def pack_nibbles(
    weights: Array, scales: Array, zero_points: Array | None = None, **fields: int
) -> Array:
    """Pack the constant inputs of a MatMulNBits."""
    layout = NibblePanels(**fields)
    packed = weight_memory(layout.size).reshape(-1, layout.panel_bytes)

    def place(start: int, by_column: Array) -> None:
        width, whole = by_column.shape[1], layout.columns // LANES
        section = packed[:, start : start + width * LANES * by_column.itemsize].view(
            by_column.dtype
        )
        section = section.reshape(len(packed), width, LANES).swapaxes(1, 2)
        section[:whole] = by_column[: whole * LANES].reshape(whole, LANES, width)
        section[whole:, : layout.columns % LANES] = by_column[whole * LANES :]

    place(0, np.ascontiguousarray(weights).reshape(layout.columns, -1).view(np.uint32))
    bits = np.ascontiguousarray(scales).reshape(layout.columns, -1).view(np.uint32)
    place(layout.scales_at, bits if layout.scale_bytes == 4 else (bits >> 16).astype(np.uint16))
    if zero_points is not None:
        points = np.ascontiguousarray(zero_points).reshape(layout.columns, -1)
        points = unpack_bits(points, layout.bits) if points.dtype == U8 else points
        place(layout.zero_points_at, points[:, : layout.blocks])
    return packed.reshape(-1)
