"""What `optimized_model_filepath` gets: the model as it was given.

Programs open that file in later runs, or go on to edit it. Octavo's own optimizations have no
form in ONNX, and are kept in the code cache.
"""

import warnings
from pathlib import Path

from octavo.files import has_extension, opened, replacing
from octavo.formats.container import is_container
from octavo.formats.onnx_external import ModelFiles
from octavo.formats.onnx_reader import Source, checked_source

# The configuration entry that asks for ONNX Runtime's own format, whatever the extension.
_FORMAT_ENTRY = "session.save_model_format"


def write_copy(
    source: Source, files: ModelFiles, path: str, config_entries: dict[str, str]
) -> None:
    """`files` are those that a session has read the model through."""
    implied = "ORT" if has_extension(path, ".ort") else "ONNX"
    if config_entries.get(_FORMAT_ENTRY, implied) == "ORT":
        reason = "octavo does not write the .ort format"
    elif files.found:
        reason = "the model has external data"
    elif files.path and Path(path).exists() and files.path.samefile(path):
        reason = "it is the model's own file"
    elif is_container(contents := _contents(source)):
        reason = "the model is packed already"
    else:
        with replacing(path) as file:
            file.write(contents)
        return
    warnings.warn(
        f'optimized_model_filepath "{path}" is not written, since {reason}; '
        "`octavo.pack` saves a model that opens at once",
        stacklevel=4,
    )


def _contents(source: Source) -> bytes:
    if isinstance(source := checked_source(source), Path):
        with opened(source, "the model file") as file:
            return file.read()
    return source if isinstance(source, bytes) else source.SerializeToString()
