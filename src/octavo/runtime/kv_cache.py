"""Let a key-value cache that is fed back from the previous run grow in place.

A cache is an output that is an input with rows added. At first it is an ordinary array. Once a run
is fed an array that an earlier one returned, the outputs become read-only views of storage with
spare capacity, and a run that is fed all those views only writes its new rows after theirs. Tokens
that a view covers are never written again, and each set of views is continued at most once. Only
the padding after a shorter sequence of a batch is filled in later.
"""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import accumulate
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidIndexError
from octavo.runtime.binding import Binding, Output, allocate_outputs, picker
from octavo.runtime.decoding_step import DecodingStep
from octavo.runtime.executor import Executor, contiguous
from octavo.runtime.huge_pages import discard
from octavo.runtime.plan import RECORD_ROWS, ROWS_AXIS, Plan
from octavo.runtime.pool import aligned

_reserved_rows = ContextVar("reserved_rows", default=0)


@contextmanager
def reserving_rows(count: int) -> Iterator[None]:
    """Give the caches of the runs in this block capacity for `count` rows, from the first on."""
    token = _reserved_rows.set(count)
    try:
        yield
    finally:
        _reserved_rows.reset(token)


class _Storage:
    """`capacity` rows for each cache, `RECORD_ROWS` among them. Caches of one type are a stack, to
    be cut at once."""

    def __init__(self, stacks: Sequence[Output], rows: int) -> None:
        """The capacity is for `rows` and some more, whatever those of the stacks' shapes are."""
        reserved = _reserved_rows.get()
        spare = reserved - rows if rows <= reserved else max(64, rows // 2)
        self.capacity, self._stacks = rows + spare + RECORD_ROWS, stacks
        self.arrays: list[Array] = []
        self._read_only: list[Array] = []
        for (*outer, _, width), dtype in stacks:
            shape = (*outer, self.capacity, width)
            memory = aligned(math.prod(shape) * dtype.itemsize)
            self.arrays.extend(memory.view(dtype).reshape(shape))
            # NumPy lets a view be made writeable again, unless its buffer is read-only.
            self._read_only.append(np.frombuffer(memory.data.toreadonly(), dtype).reshape(shape))

    def views(self, length: int) -> list[Array]:
        views: list[Array] = []
        for stack in self._read_only:
            views.extend(stack[..., :length, :])
        return views

    def holds(self, rows: int) -> bool:
        return rows + RECORD_ROWS <= self.capacity

    def moved(self, rows: int, needed: int) -> _Storage:
        """Return larger storage with these first rows, and let this one's memory go meanwhile."""
        larger = _Storage(self._stacks, needed)
        for source, target in zip(self.arrays, larger.arrays, strict=True):
            target[..., :rows, :] = source[..., :rows, :]
            discard(source)
        return larger

    def place(self, sequence: int, caches: Sequence[Array], rows: int, *, pads_left: bool) -> None:
        """Write a single sequence's caches, with zeros up to `rows`, as a run would leave them."""
        length = caches[0].shape[ROWS_AXIS]
        start = rows - length if pads_left else 0
        for (source,), storage in zip(caches, self.arrays, strict=True):
            target = storage[sequence]
            target[:, :start] = target[:, start + length : rows] = 0
            target[:, start : start + length] = source
            if (records := target[:, -RECORD_ROWS:].view(np.uint8)).shape[-1] >= 4:
                records[..., :4].view(np.int32)[:] = start + length

    def keep(self, sequences: Sequence[int], rows: int) -> None:
        """Keep only these sequences, in this order. None may move to a later place."""
        count = len(sequences)
        moves = [(source, target) for target, source in enumerate(sequences) if source != target]
        assert all(source > target for source, target in moves)
        for storage in self.arrays:
            for source, target in moves:
                for part in (slice(rows), slice(-RECORD_ROWS, None)):
                    storage[target, :, part] = storage[source, :, part]
        self.arrays = [storage[:count] for storage in self.arrays]
        self._read_only = [stack[:, :count] for stack in self._read_only]
        self._stacks = [(stack.shape, stack.dtype) for stack in self._read_only]


class _Returned(NamedTuple):
    """Lasts as long as the first cache of a run does. Ordinary arrays have no storage or
    `others`. After a run that added one row, `step` is ready to add the next."""

    first: weakref.ref[Array]
    others: Sequence[Array]
    storage: _Storage | None
    step: DecodingStep | None


class KVCacheExecutor(Executor):
    """Runs a plan that has `caches`."""

    def __init__(
        self,
        plan: Plan,
        constants: Sequence[Array],
        functions: Sequence[Callable[..., Sequence[Array]]],
        threads: int,
    ) -> None:
        super().__init__(plan, constants, functions, threads)
        self._returned: dict[int, _Returned] = {}
        by_type = defaultdict(list)
        for past, present in plan.caches:
            by_type[plan.outputs[present]].append((past, present))
        self._stacks = [[present for _, present in pairs] for pairs in by_type.values()]
        pasts, presents = zip(*(pair for pairs in by_type.values() for pair in pairs), strict=True)
        self._first_past, self._first_present = pasts[0], presents[0]
        self._caches, self._later_caches = picker(pasts), picker(pasts[1:])
        self._inputs = _Ends(pasts, len(plan.inputs))
        self._outputs = _Ends(presents, len(plan.outputs))

    def run(
        self, binding: Binding, inputs: Sequence[Array], outputs: list[Array] | None = None
    ) -> list[Array]:
        if not outputs and (results := self.run_if_next(inputs)):
            return results
        earlier = self._returned.pop(id(inputs[self._first_past]), None)
        if outputs or not (earlier or _reserved_rows.get()):
            outputs = super().run(binding, inputs, outputs)
            self._remember(outputs[self._first_present], (), None, None)
            return outputs
        length = binding.outputs[self._first_present][0][ROWS_AXIS]
        if earlier and (storage := earlier.storage) and storage.holds(length):
            arrays = self._inputs.join(storage.arrays, self._inputs.others(inputs))
            spare = storage.capacity - inputs[self._first_past].shape[ROWS_AXIS]
            if all(map(is_, self._later_caches(inputs), earlier.others)):
                # The kernel will not overwrite a token, as going back asks it to.
                with suppress(InvalidIndexError):
                    return self._run_in(storage, binding, arrays, spare)
        types = [(len(stack), *binding.outputs[stack[0]]) for stack in self._stacks]
        storage = _Storage([((count, *shape), dtype) for count, shape, dtype in types], length)
        return self._run_in(storage, binding, inputs, 0)

    def run_if_next(self, inputs: Sequence[Any]) -> list[Array] | None:
        """Run if the inputs, which may be anything, ask for the step after one that has run."""
        if not (taken := self._take(inputs)):
            return None
        storage, step = taken
        others = allocate_outputs(step.outputs)
        if not (step.point_to([*self._inputs.others(inputs), *others]) and step.run()):
            self._remember(inputs[self._first_past], self._later_caches(inputs), storage, None)
            return None
        views = storage.views(step.rows)
        self._remember(views[0], views[1:], storage, step)
        return [*self._outputs.join(views, others)]

    @contextmanager
    def stepping(self, inputs: list[Array]) -> Iterator[DecodingStep | None]:
        """Lend the step that continues the caches among `inputs`, if there is one, so that it can
        run without making views each time. Afterwards `inputs` has the grown caches."""
        if not (taken := self._take(inputs)):
            yield None
            return
        storage, step = taken
        try:
            yield step
        finally:
            self._replace_caches(inputs, storage, step.rows)

    def resize(self, inputs: list[Any], rows: int, needed: int) -> None:
        """If the caches among `inputs` are in storage, replace them by their first `rows`, with
        capacity for `needed`. That never takes memory for two copies, but it spoils all earlier
        views, so the caller must be their only user. They must have no padding."""
        earlier = self._returned.get(id(first := inputs[self._first_past]))
        if not (earlier and (storage := earlier.storage)):
            return
        fits = storage.holds(needed)
        if (rows < first.shape[ROWS_AXIS] or not fits) and self._claim(inputs, earlier):
            self._replace_caches(inputs, storage if fits else storage.moved(rows, needed), rows)

    def join(
        self, sequences: Iterable[list[Any]], count: int, rows: int, *, pads_left: bool
    ) -> list[Any]:
        """Given the inputs of `count` single sequences, one at a time, return the last one's with
        the caches of them all, padded to `rows`."""
        storage = None
        for number, inputs in zip(range(count), sequences, strict=True):
            caches = self._caches(inputs)
            storage = storage or _Storage(self._batch_stacks(caches, count), rows)
            storage.place(number, caches, rows, pads_left=pads_left)
        assert storage
        self._replace_caches(inputs, storage, rows)
        return inputs

    def _batch_stacks(self, caches: Sequence[Array], count: int) -> list[Output]:
        sizes = [*map(len, self._stacks)]
        firsts = (caches[first] for first in accumulate(sizes[:-1], initial=0))
        return [((n, count, *x.shape[1:]), x.dtype) for n, x in zip(sizes, firsts, strict=True)]

    def select(self, inputs: list[Any], sequences: Sequence[int], rows: int) -> bool:
        """If the caches among `inputs` are in storage, replace them by the first `rows` of some of
        their sequences, and return True. Like `resize`, this spoils all earlier views."""
        earlier = self._returned.get(id(inputs[self._first_past]))
        if not (earlier and earlier.storage and self._claim(inputs, earlier)):
            return False
        earlier.storage.keep(sequences, rows)
        self._replace_caches(inputs, earlier.storage, rows)
        return True

    def _replace_caches(self, inputs: list[Any], storage: _Storage, rows: int) -> None:
        views = storage.views(rows)
        self._remember(views[0], views[1:], storage, None)
        inputs[:] = self._inputs.join(views, self._inputs.others(inputs))

    def _take(self, inputs: Sequence[Any]) -> tuple[_Storage, DecodingStep] | None:
        earlier = self._returned.get(id(inputs[self._first_past]))
        if earlier and earlier.storage and earlier.step and self._claim(inputs, earlier):
            return earlier.storage, earlier.step
        return None

    def _claim(self, inputs: Sequence[Any], earlier: _Returned) -> bool:
        """Only one caller gets to continue a set of views."""
        is_same = all(map(is_, self._later_caches(inputs), earlier.others))
        return is_same and self._returned.pop(id(inputs[self._first_past]), None) is earlier

    def _run_in(
        self, storage: _Storage, binding: Binding, inputs: Sequence[Array], spare_in: int
    ) -> list[Array]:
        length = binding.outputs[self._first_present][0][ROWS_AXIS]
        resized = self.bindings.with_spare_rows(binding, (spare_in, storage.capacity - length))
        others = allocate_outputs(self._outputs.others(binding.outputs))
        views = storage.views(length)
        outputs = self._outputs.join(storage.arrays, others)
        self.launch(resized, (*inputs, *outputs))
        step = None
        if length == binding.shapes[self._first_past][ROWS_AXIS] + 1:
            rest = map(contiguous, self._inputs.others(inputs))
            arrays = *self._inputs.join(storage.arrays, [*rest]), *outputs
            step = DecodingStep(self, resized, arrays, storage.capacity)
        self._remember(views[0], views[1:], storage, step)
        return [*self._outputs.join(views, others)]

    def _remember(
        self,
        first: Array,
        others: Sequence[Array],
        storage: _Storage | None,
        step: DecodingStep | None,
    ) -> None:
        returned, key = self._returned, id(first)
        watched = weakref.ref(first, lambda _: returned.pop(key, None))
        returned[key] = _Returned(watched, others, storage, step)


class _Ends:
    """Splits a plan's inputs, or its outputs, into the caches and the others."""

    def __init__(self, caches: Sequence[int], count: int) -> None:
        others = sorted(set(range(count)).difference(caches))
        self.others = picker(others)
        self._in_order = picker(np.argsort([*caches, *others]).tolist())

    def join(self, caches: Sequence[Array], others: Sequence[Array]) -> tuple[Array, ...]:
        return self._in_order([*caches, *others])
