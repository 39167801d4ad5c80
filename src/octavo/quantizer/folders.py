"""Quantize each model that `octavo exec --record` kept, on its own samples."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from octavo.errors import FileAccessError, OctavoError
from octavo.files import FilePath
from octavo.quantizer.progress import Progress
from octavo.quantizer.quantize import quantize_model
from octavo.quantizer.report.report import Report
from octavo.session.recordings import Recording, recordings_in


class Outcome(NamedTuple):
    """Without a `report` the model stays as it was, and `reason` says why."""

    recording: Recording
    report: Report | None
    reason: str = ""


def quantize_folder(folder: FilePath, progress: Progress, **options: Any) -> Iterator[Outcome]:
    """`options` are those of `quantize_model`. A model that cannot be quantized does not stop the
    others. Any earlier result for it is deleted, so that programs run its original."""
    for recording in recordings_in(folder):
        report, reason = None, "it never ran, so there are no samples to check it on"
        if samples := recording.sample_files():
            shown = partial(_named, progress, recording.name)
            try:
                report = quantize_model(
                    recording.model, recording.quantized, samples=samples, progress=shown, **options
                )
            except FileAccessError:
                raise
            except OctavoError as error:
                reason = str(error)
        if not report:
            recording.quantized.unlink(missing_ok=True)
        yield Outcome(recording, report, "" if report else reason)


def _named(progress: Progress, name: str, task: str, done: int, count: int) -> None:
    progress(f"{name}: {task}", done, count)
