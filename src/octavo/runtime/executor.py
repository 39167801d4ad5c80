"""Run a plan from Python: give it memory, call its entry point, and do its steps in NumPy."""

from __future__ import annotations

import ctypes
import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from octavo.dtypes.elements import Array, element
from octavo.errors import DivisionByZeroError, InvalidIndexError, InvalidValueError, TooLargeError
from octavo.jit import cache as code_cache
from octavo.runtime import frame
from octavo.runtime.array_addresses import address_writer
from octavo.runtime.binding import Binding, Bindings, address_of, allocate_outputs
from octavo.runtime.cancelling import current_flag, refuse_cancelled
from octavo.runtime.plan import HostStep, Plan, Tensor
from octavo.runtime.pool import aligned, native, pool_of
from octavo.runtime.recycling import MIN_RUN_BYTES, Recycler

# Native code returns to Python about this often, so that Ctrl-C is noticed.
_CYCLES_PER_CALL = 3 * 10**8

FAILURES = {
    frame.OUT_OF_RANGE: (InvalidIndexError, "index {} is out of range for an axis of length {}"),
    frame.UNKNOWN_CATEGORY: (InvalidValueError, "{} is not one of the categories"),
    frame.ZERO_DIVISOR: (DivisionByZeroError, "integer division by zero"),
}


class Stop(NamedTuple):
    """The number of the step that has just run, and a function that reads a tensor."""

    step: int
    read: Callable[[Tensor], Array]


class Workspace:
    """The frame and the arena of one run at a time. `arrays` are its inputs and outputs."""

    __slots__ = ("arrays", "binding", "flag", "memory", "reference", "words", "write_addresses")

    def __init__(self, template: array[int], first_array: int) -> None:
        self.words = (ctypes.c_int64 * len(template)).from_buffer_copy(template)
        self.reference = ctypes.byref(self.words)
        self.arrays: list[Array] = []
        first = ctypes.addressof(self.words) + 8 * first_array
        self.write_addresses = address_writer(self.arrays, first)
        self.memory = np.empty(0, np.uint8)
        self.binding: Binding | None = None
        self.flag: Array | None = None

    def prepare(self, binding: Binding) -> None:
        words = self.words
        if len(self.memory) < binding.memory:
            # Sizes that creep upward, as a decoder's do, should not need new pages on each run.
            size = max(binding.memory, len(self.memory) * 9 // 8)
            self.memory, self.binding = np.empty(0, np.uint8), None
            self.memory = aligned(size)
            words[frame.ARENA], words[frame.ARENA_BYTES] = self.memory.ctypes.data, size
        words[frame.SIZES], words[frame.SHARED] = address_of(binding.sizes), binding.shared
        self.binding = binding

    def watch(self, flag: Array | None) -> None:
        self.flag, self.words[frame.CANCEL] = flag, 0 if flag is None else flag.ctypes.data


class Executor:
    """A plan with its code and constants. Any number of threads may run it at once."""

    def __init__(
        self,
        plan: Plan,
        constants: Sequence[Array],
        functions: Sequence[Callable[..., Sequence[Array]]],
        threads: int,
    ) -> None:
        self.plan, self.threads = plan, threads
        self._constants, self._functions = list(constants), functions
        self._native, self._pool = native("octavo_run"), pool_of(threads)
        self.bindings = Bindings(plan, threads)
        self.bind = self.bindings.__getitem__
        self._idle: list[Workspace] = []
        self._recycler = Recycler()
        self.max_kept: float = math.inf  # A run that takes more memory than this gives it back.
        self._kernels = [*map(code_cache.hold, plan.kernels())]
        self._code = array("q", [kernel.address() for kernel in self._kernels])

        first, count = frame.FRAME_HEADER + len(constants), len(plan.inputs) + len(plan.outputs)
        self.first_array = first
        self._frame = words = array("q", [0] * (first + count))
        words[frame.TABLE], words[frame.CODE] = map(address_of, (self.bindings.table, self._code))
        words[frame.QUEUE], words[frame.BUDGET] = self._pool.queue, _CYCLES_PER_CALL
        if constants:
            address_writer(self._constants, address_of(words) + 8 * frame.FRAME_HEADER)()

    def run(
        self, binding: Binding, inputs: Sequence[Array], outputs: list[Array] | None = None
    ) -> list[Array]:
        """Run on arrays that have the plan's dtypes and the binding's shapes."""
        if not outputs:
            recycles = binding.output_bytes >= MIN_RUN_BYTES and self.max_kept == math.inf
            outputs = (self._recycler.allocate if recycles else allocate_outputs)(binding.outputs)
        self.launch(binding, [*inputs, *outputs])
        return outputs

    def launch(self, binding: Binding, arrays: Sequence[Array]) -> None:
        """Run on the inputs and then the outputs. Those are contiguous."""
        space = self._enter(binding, arrays)
        while self.call_native(space, binding.shared):
            pass
        if binding.memory <= self.max_kept:
            space.arrays.clear()
            self._idle.append(space)

    def walk(
        self, binding: Binding, inputs: Sequence[Array], outputs: list[Array] | None = None
    ) -> Iterator[Stop]:
        """Stop before the first step, and after each that runs."""
        space = self._enter(binding, [*inputs, *(outputs or binding.new_outputs())])
        read, following = partial(self._array, space), 0
        space.words[frame.BUDGET] = 0
        yield Stop(-1, read)
        while 0 <= following < len(self.plan.steps):
            self.call_native(space, binding.shared)
            yield Stop(following, read)
            following = space.words[frame.RESUME] - 1
        space.words[frame.BUDGET], space.words[frame.RESUME] = _CYCLES_PER_CALL, 0
        space.arrays.clear()
        self._idle.append(space)

    def new_workspace(self) -> Workspace:
        return Workspace(self._frame, self.first_array)

    def _enter(self, binding: Binding, arrays: Sequence[Array]) -> Workspace:
        try:
            space = self._idle.pop()
        except IndexError:
            space = self.new_workspace()
        if space.binding is not binding:
            space.prepare(binding)
        if (flag := current_flag.get()) is not space.flag:
            space.watch(flag)
        space.arrays += arrays
        try:
            space.write_addresses()
        except ValueError:
            count = len(self.plan.inputs)
            space.arrays[:count] = map(contiguous, arrays[:count])
            space.write_addresses()
        return space

    def call_native(self, space: Workspace, shared: bool) -> bool:
        """Run until the entry point returns, do what it asks, and return whether there is more."""
        if shared and self._pool.resting:
            self._pool.wake()
        if not (status := self._native(space.reference)):
            return False
        if status == frame.CANCELLED:
            refuse_cancelled()
        if status == frame.PAUSED:
            return True
        step = self.plan.steps[space.words[frame.RESUME] - 2]
        if status == frame.BAD_INDEX:
            value, limit = space.words[frame.BAD_VALUE], space.words[frame.BAD_LIMIT]
            error, message = FAILURES[space.words[frame.FAILED]]
            raise error(f"{step.summary.name}: {message.format(value, limit)}")
        assert status == frame.HOST_STEP and isinstance(step, HostStep)
        results = self._functions[step.function]([self._array(space, t) for t in step.inputs])
        for tensor, result in zip(step.outputs, results, strict=True):
            np.copyto(self._array(space, tensor), result, casting="no")
        return True

    def _array(self, space: Workspace, tensor: Tensor) -> Array:
        assert space.binding
        sizes, dtype = space.binding.sizes, element(tensor.dtype)
        shape, strides = [sizes[i] for i in tensor.shape], [sizes[i] for i in tensor.strides]
        if 0 in shape:
            return np.empty(shape, dtype)
        owner, position = space.memory, tensor.base - frame.FRAME_HEADER
        if position >= 0:
            held = len(self._constants)
            owner = self._constants[position] if position < held else space.arrays[position - held]
        memory = owner.reshape(-1).view(np.uint8)
        return np.ndarray(shape, dtype, memory, sizes[tensor.offset], strides)


def contiguous(array: Array) -> Array:
    """Return the array, or a copy of it, as native code reads it."""
    try:
        return array if array.flags.c_contiguous else array.copy()
    except MemoryError as error:
        raise TooLargeError(f"there is no memory for a contiguous copy: {error}") from None
