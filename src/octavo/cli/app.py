"""The list of commands. A command imports the heavy layers in its body, so that help is quick."""

from typing import Annotated

import typer

from octavo import __version__
from octavo.cli.bench import bench
from octavo.cli.chat import chat
from octavo.cli.demo import demo
from octavo.cli.execute import SETTINGS, execute
from octavo.cli.export import export
from octavo.cli.inspect import inspect
from octavo.cli.pack import pack
from octavo.cli.quantize import compare, quantize
from octavo.cli.run import run
from octavo.cli.warm import warm

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo)
app.command()(run)
app.command()(chat)
app.command("exec", context_settings=SETTINGS)(execute)
app.command()(bench)
app.command()(inspect)
app.command()(quantize)
app.command()(compare)
app.command()(pack)
app.command()(warm)
app.command()(export)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"octavo {__version__}")
        raise typer.Exit


@app.callback()
def _octavo(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Run, time, inspect and quantize ONNX models on the CPU."""
