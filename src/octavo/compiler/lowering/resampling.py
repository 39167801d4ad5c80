"""Lower `octavo.Resample`, in the layout that its input has."""

from __future__ import annotations

from collections.abc import Sequence

from octavo.compiler.fusion import Chain
from octavo.compiler.lowering.epilogues import complete, whole_tail
from octavo.compiler.lowering.layout import channels_last
from octavo.compiler.lowering.schedule import NoKernel, Schedule
from octavo.dtypes.elements import name_of
from octavo.graph.dims import Size
from octavo.graph.nodes import Value
from octavo.jit.values import F32, LANES
from octavo.kernels.access import Access
from octavo.kernels.conv.resampling import Resample, Taps
from octavo.runtime.buffers import View
from octavo.runtime.staging import multiple_at_run_time


def resample(schedule: Schedule, chains: Sequence[Chain]) -> None:
    (chain,) = chains
    node = chain.anchor
    x, result = node.operands[0], node.outputs[0]
    if result.dtype != F32 or 0 in result.shape:
        raise NoKernel("the kernel gives float32 images that are not empty")
    source, (images, channels, height, width) = schedule.view(x), x.shape
    pixels = source.transpose(channels_last(4))
    interleaved = channels != 1 and pixels.strides[2:] == (channels, 1)
    order = channels_last(4) if interleaved else range(4)
    source = pixels if interleaved else schedule.with_unit_stride(source)
    tail = whole_tail(schedule, chain)
    output = schedule.allocate(tail.result, order)
    if not output.is_unit(order[-1]):
        output = View.dense(tail.result.dtype, result.shape, order)
    stored, *operands = (Access.of(view.transpose(order)) for view in (output, *tail.inputs))

    def taps(positions: Value, weights: Value, length: Size) -> Taps:
        first, second = (schedule.with_unit_stride(schedule.view(v)) for v in (positions, weights))
        count, outputs = positions.shape
        return Taps(Access.of(first), Access.of(second), count, outputs, length)

    zero_point = node.input(5)
    kernel = Resample(
        planes=(images,) if interleaved else (images, channels),
        interleaved=interleaved,
        channels=multiple_at_run_time(channels, LANES) if interleaved else 1,
        source=Access.of(source),
        zero_point=schedule.view(zero_point).address if zero_point else None,
        down=taps(node.operands[1], node.operands[2], height),
        across=taps(node.operands[3], node.operands[4], width),
        epilogue=tail.epilogue(operands, stored),
    )
    schedule.add(kernel, "pool", output, arithmetic=name_of(x.dtype))
    complete(schedule, chain, tail, output)
