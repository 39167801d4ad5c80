"""`octavo exec`"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from octavo.compat.switch import MODELS_VARIABLE, RECORD_VARIABLE, switching_variables
from octavo.errors import FileAccessError, InvalidValueError, MissingFileError

# Everything after the program's name is the program's.
SETTINGS = {"allow_interspersed_args": False}


class Invocation(NamedTuple):
    """The command does not own its process if another Python program calls `main`."""

    owns_process: bool


def execute(
    context: typer.Context,
    program: Annotated[
        str, typer.Argument(metavar="PROGRAM", help="A Python script, or a command on the PATH.")
    ],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...")] = None,
    is_module: Annotated[
        bool, typer.Option("-m", help="PROGRAM is a module, as for `python -m`.")
    ] = False,
    record: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Keep each model that it opens, and a sample of its feeds."
        ),
    ] = None,
    models: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Run the quantized models of a recorded folder."),
    ] = None,
) -> None:
    """Run an unedited program with octavo in place of ONNX Runtime.

    \b
    octavo exec app.py --its-own-option
    octavo exec --record work app.py
    octavo quantize work
    octavo exec --models work app.py
    """
    command = [*_command(program, is_module), *(arguments or ())]
    environment = {**os.environ, **switching_variables(os.environ)}
    if models:
        environment[MODELS_VARIABLE] = str(_quantized_folder(models))
    if record:
        environment[RECORD_VARIABLE] = str(_writable_folder(record))
    try:
        # The program takes this process over, and so gets its signals. Windows cannot do that.
        if context.obj == Invocation(owns_process=True) and os.name == "posix":
            os.execve(command[0], command, environment)
        raise typer.Exit(subprocess.run(command, env=environment, check=False).returncode)
    except OSError as error:
        raise FileAccessError(f'"{program}" cannot be run: {error.strerror}') from error


def _command(program: str, is_module: bool) -> list[str]:
    if is_module:
        return [sys.executable, "-m", program]
    found = shutil.which(program)
    if program == "-" or (Path(program).exists() and not (found and _is_not_python(found))):
        return [sys.executable, program]
    if not found:
        raise MissingFileError(f'"{program}" is neither a script nor a command on the PATH')
    return [found]


def _is_not_python(executable: str) -> bool:
    """Whether a file is a native program, or a script for another interpreter."""
    with Path(executable).open("rb") as file:
        line = file.readline(256)
    return b"\0" in line or (line.startswith(b"#!") and b"python" not in line)


def _quantized_folder(folder: Path) -> Path:
    from octavo.session.recordings import recordings_in

    if not any(recording.quantized.exists() for recording in recordings_in(folder)):
        raise InvalidValueError(
            f'no model in "{folder}" has been quantized; run `octavo quantize` on the folder'
        )
    return folder.absolute()


def _writable_folder(folder: Path) -> Path:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(0, "it is read-only")
    except OSError as error:
        raise FileAccessError(f'"{folder}" cannot be recorded in: {error.strerror}') from error
    return folder.absolute()
