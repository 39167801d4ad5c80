"""The `octavo` command. Each subcommand is a function in a module of its own."""

import io
import sys
import warnings
from collections.abc import Sequence

from octavo.cli.launching import command_for, launch
from octavo.errors import OctavoError


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0 on success, 1 on failure, 2 on wrong usage and 130 on Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows cannot take every character.
        sys.stdout.reconfigure(errors="replace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            _dispatch(sys.argv[1:] if arguments is None else arguments, arguments is None)
    except (OctavoError, MemoryError) as error:
        _complain("error", str(error) or "out of memory")
        sys.exit(1)


def _dispatch(words: Sequence[str], owns_process: bool) -> None:
    match words:
        # There is nothing to parse, and the parser takes ten times as long to load as Python does.
        case ["exec", program, *rest] if not program.startswith("-"):
            launch([*command_for(program), *rest], {}, owns_process=owns_process)
    from octavo.cli.app import app
    from octavo.cli.execute import Invocation

    app(None if owns_process else words, prog_name="octavo", obj=Invocation(owns_process))


def _complain(severity: str, message: object) -> None:
    import typer

    from octavo.cli.terminal import printable

    typer.echo(f"octavo: {severity}: {printable(' '.join(str(message).split()))}", err=True)
