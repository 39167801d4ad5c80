"""A decoder's run that adds one row to each KV cache, kept ready to run again for the next rows.

A step streams all the weights through the processor's caches, so whatever Python then touches is a
miss. An ordinary run handles every cache's shape, dtype and address. This has a frame of its own
that already points to the caches, and changes only the words that differ.
"""

from __future__ import annotations

import ctypes
import weakref
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from operator import attrgetter
from typing import Any

from octavo.dtypes.elements import Array
from octavo.errors import InvalidIndexError
from octavo.runtime import frame
from octavo.runtime.array_addresses import address_writer
from octavo.runtime.binding import Binding, address_of, picker
from octavo.runtime.cancelling import current_flag
from octavo.runtime.executor import Executor, contiguous
from octavo.runtime.limits import physical_memory
from octavo.runtime.plan import RECORD_ROWS, ROWS_AXIS
from octavo.runtime.pool import native

_kind_of = attrgetter("__class__", "dtype", "ndim")


class DecodingStep:
    """Follows the run that had this binding. `arrays` are that run's inputs and outputs, with each
    cache as its whole storage of `capacity` rows.

    The caches have `rows` rows. `outputs` are the shapes and dtypes of the other outputs. Whoever
    has the only use of the caches may lower `rows` to drop the last of a single sequence.
    """

    def __init__(
        self, executor: Executor, binding: Binding, arrays: Sequence[Array], capacity: int
    ) -> None:
        plan, (pasts, presents) = executor.plan, zip(*executor.plan.caches, strict=True)
        inputs = sorted(set(range(len(plan.inputs))).difference(pasts))
        outputs = sorted(set(range(len(plan.outputs))).difference(presents))
        self.rows = binding.outputs[presents[0]][0][ROWS_AXIS]
        self.outputs = [binding.outputs[i] for i in outputs]
        # The executor holds this step, and a cycle would keep the weights after a session closes.
        self._executor: Executor = weakref.proxy(executor)
        self.capacity = capacity

        self._binding = binding = replace(binding, sizes=binding.sizes[:], words=binding.words[:])
        self._header = executor.bindings.header(binding.words, binding.sizes)
        self._work_out = partial(native("octavo_run"), ctypes.byref(self._header))
        # Where each input's dimensions start among the words, and which words hold `rows` as it
        # is before a run, or after.
        starts = [*accumulate((1 + len(shape) for shape in plan.inputs), initial=1)]
        self._inputs = [(starts[i], i in plan.scalars) for i in inputs]
        self._past_words = [starts[i] + ROWS_AXIS for i in pasts]
        self._total_words: list[int] = []
        self._scalars: list[tuple[int, Array]] = []
        # The sizes that must be those of the arrays for the outputs, and the one that must grow.
        self._output_sizes = picker([size for i in outputs for size in plan.outputs[i][1]])
        self._expected = self._output_sizes(binding.sizes)
        self._length, self._memory = plan.outputs[presents[0]][1][ROWS_AXIS], plan.arena_bytes

        self._space = space = executor.new_workspace()
        space.arrays += arrays
        space.write_addresses()
        self._positions = [*inputs, *(len(plan.inputs) + i for i in outputs)]
        self._kinds = [_kind_of(arrays[position]) for position in self._positions]
        self._others: list[Array] = []
        self._addresses = array("q", [0] * len(self._positions))
        self._find_addresses = address_writer(self._others, address_of(self._addresses))

    def point_to(self, others: Sequence[Any]) -> bool:
        """Use these inputs that are not caches, and then these outputs, in the runs from now on.
        Return False unless they are arrays with the first run's dtypes and ranks."""
        try:
            if [*map(_kind_of, others)] != self._kinds:
                return False
        except AttributeError:
            return False
        self._others[:] = others
        try:
            self._find_addresses()
        except ValueError:
            self._others[:] = others = [*map(contiguous, others)]
            self._find_addresses()
        space, first, words = self._space, self._executor.first_array, self._binding.words
        for position, x, address in zip(self._positions, others, self._addresses, strict=True):
            space.arrays[position], space.words[first + position] = x, address
        self._scalars, self._total_words = [], []
        self._expected = tuple(size for x in others[len(self._inputs) :] for size in x.shape)
        for (word, is_scalar), x in zip(self._inputs, others, strict=False):
            for size in x.shape:
                words[word] = size
                word += 1
            if is_scalar:
                if x.size != 1:
                    return False
                self._scalars.append((word, x))
        return True

    def use_as_mask(self, number: int) -> None:
        """One of the inputs that are not caches is [1, capacity]. Give each run a column of it for
        each row, the new ones included."""
        start, is_scalar = self._inputs[number]
        assert self._others[number].shape == (1, self.capacity) and not is_scalar
        self._total_words.append(start + 1)

    @property
    def spare_rows(self) -> int:
        return self.capacity - RECORD_ROWS - self.rows

    def run(self, count: int = 1) -> bool:
        """Add rows. Return False, and leave the rows as they were, if that takes an ordinary run:
        the storage is full, the plan does not hold, other sizes change, or an index is bad. The
        step is then of no more use."""
        rows, binding, space = self.rows, self._binding, self._space
        if (spare := self.capacity - rows) - count < RECORD_ROWS:
            return False
        words, sizes = binding.words, binding.sizes
        for word in self._past_words:
            words[word] = rows
        for word in self._total_words:
            words[word] = rows + count
        for word, scalar in self._scalars:
            words[word] = scalar.item()
        words[-2], words[-1] = spare, spare - count
        if (
            self._work_out() != frame.NEEDS_MEMORY
            or sizes[self._length] != rows + count
            or self._output_sizes(sizes) != self._expected
        ):
            return False
        memory, shared = sizes[self._memory], self._header[frame.SHARED] != 0
        if memory > space.words[frame.ARENA_BYTES] or shared != binding.shared or not space.binding:
            if memory > physical_memory():
                return False
            binding.memory, binding.shared = memory, shared
            space.prepare(binding)
        if (flag := current_flag.get()) is not space.flag:
            space.watch(flag)
        try:
            while self._executor.call_native(space, shared):
                pass
        except InvalidIndexError:
            return False
        self.rows = rows + count
        return True
