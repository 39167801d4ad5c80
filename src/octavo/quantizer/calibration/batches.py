"""Take batches apart where the model does not say that its first axis is a batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from octavo.errors import OctavoError
from octavo.quantizer.calibration.samples import Spool
from octavo.quantizer.report.measures import Errors
from octavo.quantizer.running import Feeds, Runner

# A row with fewer multiply-adds than this is not worth a run of its own.
_MIN_WORK = 1e8
_SAME = 1e-4


def unbatched(samples: Sequence[Feeds], runner: Runner, stack: ExitStack) -> Sequence[Feeds]:
    """Return single rows, if the model is seen to compute a batch's last row alone as it does in
    the batch. There are then more samples to hold out, and each is quicker to trace."""
    batch = next((feeds for feeds in samples if _length(feeds) > 1), None)
    if batch is None or runner.work(batch) < _MIN_WORK * _length(batch):
        return samples
    together = runner(batch)
    try:
        alone = runner(list(_rows(batch))[-1])
    except OctavoError:
        return samples
    if _length(together) != _length(batch):
        return samples
    if Errors().add(alone, list(_rows(together))[-1]).worst() > _SAME:
        return samples
    return Spool(stack, (row for feeds in samples for row in _rows(feeds)))


def _length(arrays: Feeds) -> int:
    """Return the length of a first axis that all the arrays have, or 0."""
    firsts = {x.shape[:1] if isinstance(x, np.ndarray) else () for x in arrays.values()}
    return max(firsts.pop(), default=0) if len(firsts) == 1 else 0


def _rows(arrays: Feeds) -> Iterator[Feeds]:
    if not (length := _length(arrays)):
        yield arrays
    for row in range(length):
        yield {name: x[row : row + 1] for name, x in arrays.items()}
