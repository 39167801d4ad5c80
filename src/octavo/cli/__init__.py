"""The `octavo` command. Each subcommand is a function in a module of its own."""

import io
import sys
import warnings
from collections.abc import Sequence

import typer

from octavo.cli.app import app
from octavo.cli.execute import Invocation
from octavo.cli.terminal import printable
from octavo.errors import OctavoError


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0 on success, 1 on failure, 2 on wrong usage and 130 on Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows cannot take every character.
        sys.stdout.reconfigure(errors="replace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            app(arguments, prog_name="octavo", obj=Invocation(owns_process=arguments is None))
    except (OctavoError, MemoryError) as error:
        _complain("error", str(error) or "out of memory")
        sys.exit(1)


def _complain(severity: str, message: object) -> None:
    typer.echo(f"octavo: {severity}: {printable(' '.join(str(message).split()))}", err=True)
