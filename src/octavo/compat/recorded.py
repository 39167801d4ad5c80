"""What `octavo exec --record` and `--models` do to each session that a program opens."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any

from octavo.compat.switch import MODELS_VARIABLE, RECORD_VARIABLE
from octavo.errors import OctavoError
from octavo.formats.container import is_container
from octavo.formats.onnx_external import ModelFiles
from octavo.session.recordings import add_recording, find_recording
from octavo.session.sampling import Sampler
from octavo.session.sources import load, release


def quantized_for(source: Any, files: ModelFiles) -> Path | None:
    """Return the model to run in place of this one, if there is one."""
    if not (folder := os.environ.get(MODELS_VARIABLE)) or not _is_model(source):
        return None
    recording = find_recording(Path(folder), _contents(source), files)
    if recording and recording.quantized.exists():
        return recording.quantized
    state = "has not been quantized" if recording else "was not recorded"
    warnings.warn(f'{_label(files)} {state} in "{folder}", so it runs as it is', stacklevel=4)
    return None


def sampler_for(source: Any, files: ModelFiles) -> Sampler | None:
    """Keep a model that has opened. What cannot be recorded does not stop the program."""
    if not (folder := os.environ.get(RECORD_VARIABLE)) or not _is_model(source):
        return None
    try:
        loaded = load(source, files)  # This finds its external data.
        release(loaded.identity.values)
        if loaded.reference or is_container((contents := _contents(source)) or b""):
            return None  # Only an ONNX model can be quantized.
        return Sampler(add_recording(Path(folder), contents, files))
    except (OctavoError, OSError) as error:
        warnings.warn(f"{_label(files)} is not recorded: {error}", stacklevel=4)
        return None


def _is_model(source: Any) -> bool:
    kinds = (str, os.PathLike, bytes, bytearray, memoryview)
    return isinstance(source, kinds) or hasattr(source, "SerializeToString")


def _contents(source: Any) -> bytes | None:
    if isinstance(source, str | os.PathLike):
        return None
    return source.SerializeToString() if hasattr(source, "SerializeToString") else bytes(source)


def _label(files: ModelFiles) -> str:
    return f'"{files.path}"' if files.path else "a model in memory"
