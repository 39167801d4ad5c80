"""Run plans with an unreadable page beside every array, constant, buffer and scratch region.

A kernel that strays kills the process. Fresh memory holds NaN, so that reading it shows too, and
every step is offered to all threads, however small it is.
"""

import ctypes
import math
import mmap
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np

from octavo.graph.dims import round_up
from octavo.jit.memory import Pointer
from octavo.jit.values import I64
from octavo.runtime import arena, executor, frame, kernel
from octavo.runtime.plan import NativeStep
from support.targets import choosing, renamed

PAGE = mmap.PAGESIZE
# A word of the frame that the runtime leaves unused.
_ALLOCATOR = frame.FRAME_HEADER - 1


def _pages(size):
    memory = np.frombuffer(mmap.mmap(-1, round_up(max(size, 1), PAGE)), np.uint8)
    memory[:] = 0xFF
    return memory


def _fence(memory, offset):
    page = ctypes.c_void_p(memory.ctypes.data + int(offset)), ctypes.c_size_t(PAGE)
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(*page, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(*page, 0) == 0


def fenced_array(shape, dtype, after):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = _pages(size + 2 * PAGE)
    _fence(memory, 0)
    _fence(memory, len(memory) - PAGE)
    start = len(memory) - PAGE - size if after else PAGE
    return np.ndarray(shape, dtype, memory, start)


@contextmanager
def fenced(target, *, after):
    """Programs made and run in this block have their memory end, or else start, at a fence."""
    regions = {}

    def copied(array):
        result = fenced_array(array.shape, array.dtype, after)
        result[...] = array
        return result

    @ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)
    def allocate(thread, number, size):
        regions[thread, number] = region = fenced_array((size,), np.uint8, after)
        return region.ctypes.data

    def start_job(self, b, wanted, original=kernel.Job.__init__):
        original(self, b, wanted)
        _, words, scratch, *_ = b.arguments
        for number, (name, (dtype, count)) in enumerate(wanted.items()):
            size = count * dtype.itemsize
            address = b.call(Pointer.at(words, I64)[_ALLOCATOR], scratch, number, size)
            self.scratch[name] = Pointer.at(address, dtype)

    def lay_out(uses, sizes, original=arena.lay_out):
        zeroed = [[buffer for buffer in used if buffer.kind == "zeroed"] for used in uses]
        starts, zeroed_bytes, _ = original(zeroed, sizes)
        fences = [sizes.index_of(round_up(zeroed_bytes, PAGE))]
        for buffer in dict.fromkeys(b for used in uses for b in used if b.kind == "arena"):
            room = PAGE + round_up(buffer.size, PAGE)
            start = sizes.index_of(room - buffer.size if after else PAGE)
            starts[buffer] = sizes.combine("add", [fences[-1], start])
            fences.append(sizes.combine("add", [fences[-1], sizes.index_of(room)]))
        sizes.program.fences, sizes.program.long_step = fences, sizes.index_of(10**6)
        return starts, zeroed_bytes, sizes.combine("add", [fences[-1], sizes.index_of(PAGE)])

    def start_executor(self, plan, constants, *rest, original=executor.Executor.__init__):
        plan.steps = [
            step._replace(cycles=plan.sizes.long_step) if isinstance(step, NativeStep) else step
            for step in plan.steps
        ]
        original(self, plan, list(map(copied, constants)), *rest)

    def enter(self, binding, arrays, original=executor.Executor._enter):
        self._idle.clear()
        with mock.patch.object(executor, "aligned", _pages):
            space = original(self, binding, arrays)
        for place in getattr(self.plan.sizes, "fences", ()):  # A packer may be older than this.
            _fence(space.memory, binding.sizes[place])
        space.words[_ALLOCATOR] = ctypes.cast(allocate, ctypes.c_void_p).value
        return space

    def run(self, binding, inputs, outputs=None, original=executor.Executor.run):
        outputs = outputs or [fenced_array(*output, after) for output in binding.outputs]
        return original(self, binding, list(map(copied, inputs)), outputs)

    with ExitStack() as stack:
        stack.enter_context(choosing(renamed(target, "fenced")))
        for owner, name, replacement in (
            (kernel.Job, "__init__", start_job),
            (arena, "lay_out", lay_out),
            (executor.Executor, "__init__", start_executor),
            (executor.Executor, "_enter", enter),
            (executor.Executor, "run", run),
        ):
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield
