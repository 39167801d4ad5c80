"""Reuse the memory of large outputs that their caller has dropped.

The C library gives such memory back to the system, and faulting it in again can take longer than
computing what goes in it.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from octavo.dtypes.elements import Array
from octavo.runtime.binding import Output, allocate_outputs
from octavo.runtime.pool import aligned

# Recycling an array takes a few microseconds, so it needs a run with this much output, and an
# array of this size.
MIN_RUN_BYTES, _MIN_ARRAY_BYTES = 2 << 20, 1 << 20


class Recycler:
    """Keeps at most as many idle blocks as one run has taken."""

    def __init__(self) -> None:
        self._idle: deque[Array] = deque(maxlen=0)

    def allocate(self, outputs: Sequence[Output]) -> list[Array]:
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in outputs]
        count = sum(size >= _MIN_ARRAY_BYTES for size in sizes)
        if not count:
            return allocate_outputs(outputs)
        if self._idle.maxlen != count:
            self._idle = deque(maxlen=count)
        idle, blocks = self._idle, []
        with suppress(IndexError):  # Each is taken by one thread only.
            while True:
                blocks.append(idle.pop())
        arrays = []
        for size, (shape, dtype) in zip(sizes, outputs, strict=True):
            if size < _MIN_ARRAY_BYTES:
                arrays += allocate_outputs([(shape, dtype)])
                continue
            fits = (i for i, block in enumerate(blocks) if size <= len(block) <= size * 5 // 4)
            block = aligned(size) if (found := next(fits, None)) is None else blocks.pop(found)
            # Its base is no array, so every view of the output, however indirect, refers to this.
            lease = np.frombuffer(block.data, np.uint8, size)
            weakref.finalize(lease, idle.append, block).atexit = False
            arrays.append(lease.view(dtype).reshape(shape))
        return arrays
