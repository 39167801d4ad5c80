"""Let a loop's body write a carried value over the old one, which saves copying it back."""

from __future__ import annotations

from dataclasses import replace

from octavo.compiler.lowering.schedule import Schedule
from octavo.graph.dims import product
from octavo.kernels.elementwise.pointwise import Elementwise
from octavo.runtime.assembly import Jump, Step
from octavo.runtime.buffers import Address, View


def overwrite(schedule: Schedule, first: int, new: View, old: View) -> bool:
    """Give `new` the memory of `old`, if the body, whose steps start at `first`, is done with that
    by the time it writes `new`. Return whether it was."""
    steps, buffer = schedule.steps, new.buffer
    is_whole = new.address.offset == 0 and buffer.size == product(new.shape) * new.dtype.itemsize
    is_dense = new.transpose(new.order()).is_contiguous()
    if buffer.kind != "arena" or buffer.home or not (is_whole and is_dense):
        return False
    start = next((i for i, step in enumerate(steps) if buffer in step.buffers), -1)
    if start < first or new.broadcast_to(new.shape).strides != old.broadcast_to(old.shape).strides:
        return False
    later = steps[start + 1 :]
    if any(old.buffer in step.buffers or _returns_to(step, steps[: start + 1]) for step in later):
        return False
    if old.buffer in (writer := steps[start]).buffers:
        kernel = writer.action
        if not isinstance(kernel, Elementwise) or not _is_aligned(kernel, new, old):
            return False
        if writer.kind == "copy":  # As before a scatter. The elements are now there already.
            steps[start] = Step(Jump(), "jump")
        else:
            steps[start] = replace(writer, action=replace(kernel, in_place=True))
        schedule.results[steps[start]] = schedule.results.pop(writer, {})
    buffer.home = old.address
    return True


def _returns_to(step: Step, earlier: list[Step]) -> bool:
    return isinstance(step.action, Jump) and step.action.target in earlier


def _is_aligned(kernel: Elementwise, new: View, old: View) -> bool:
    """Whether a kernel reads of `old` only the element that it is about to replace."""
    if type(kernel) is not Elementwise or not kernel.output:
        return False
    written = kernel.output.pointer
    if not isinstance(written, Address) or written.buffer is not new.buffer:
        return False
    place = (old.address.offset + written.offset, written.dtype.itemsize, kernel.output.strides)
    return all(
        (x.pointer.offset, x.dtype.itemsize, x.strides) == place
        for x in kernel.inputs
        if isinstance(x.pointer, Address) and x.pointer.buffer is old.buffer
    )
