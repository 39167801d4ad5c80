"""Keep a bounded sample of a model's feeds, spread evenly over all of its runs.

Each set of feeds is named by its hash, and the folder keeps the lowest names. That is a uniform
sample of the distinct feeds, whichever processes bring them and in whatever order. It needs no lock
and no count of the runs, and is whole at every moment, so a worker may be killed.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

from octavo.dtypes.elements import Array
from octavo.errors import TooLargeError
from octavo.formats.container import stored_bytes
from octavo.formats.npz import write_outputs
from octavo.session.recordings import Recording

MAX_SAMPLES = 256
MAX_BYTES = 256 << 20


class Sampler:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._cutoff = "g"  # No name from this one on would be kept. It is past every hex digit.
        self._sizes: dict[str, int] = {}

    def offer(self, feeds: Mapping[str, Array]) -> None:
        digest = hashlib.sha256(
            repr([(n, x.dtype.str, x.shape) for n, x in feeds.items()]).encode()
        )
        for array in feeds.values():
            digest.update(stored_bytes(array).data)
        path = self.recording.samples / f"{digest.hexdigest()[:16]}.npz"
        if path.name >= self._cutoff or path.exists():
            return
        if (size := sum(array.nbytes for array in feeds.values())) > MAX_BYTES:
            raise TooLargeError(f"its feeds take {size:,} bytes, and the limit is {MAX_BYTES:,}")
        write_outputs(path, feeds, private=True)
        self._trim()

    def _trim(self) -> None:
        folder, count, total = self.recording.samples, 0, 0
        for name in self.recording.sample_names():
            try:
                if name not in self._sizes:
                    self._sizes[name] = (folder / name).stat().st_size
                count, total = count + 1, total + self._sizes[name]
                if count > MAX_SAMPLES or total > MAX_BYTES:
                    self._cutoff = min(self._cutoff, name)
                    (folder / name).unlink()
            except FileNotFoundError:  # Another process has removed it.
                continue
