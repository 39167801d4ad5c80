"""`octavo exec`"""

import os
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from octavo.cli.launching import command_for, launch
from octavo.compat.switch import MODELS_VARIABLE, RECORD_VARIABLE
from octavo.errors import FileAccessError, InvalidValueError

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
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGS")] = None,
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
    command, variables = [*command_for(program, is_module=is_module), *(arguments or ())], {}
    if models:
        variables[MODELS_VARIABLE] = str(_quantized_folder(models))
    if record:
        variables[RECORD_VARIABLE] = str(_writable_folder(record))
    launch(command, variables, owns_process=context.obj == Invocation(owns_process=True))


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
