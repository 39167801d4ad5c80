"""`octavo export`"""

from pathlib import Path
from typing import Annotated

import typer

import octavo
from octavo.cli import options
from octavo.cli.feeds import load_feeds
from octavo.cli.terminal import print_json, say, working
from octavo.units import file_size


def export(
    model: options.Model,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to write the files.")],
    name: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NAME", help="The prefix of functions and files. Default: FOLDER's."
        ),
    ] = None,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            metavar="NAME",
            help="An instruction set, such as avx2 or neondot, or all. May be repeated, and the "
            "library picks the best that a processor has. Default: this processor's.",
        ),
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(
            "--inputs",
            "-i",
            metavar="FILE",
            help="Sample inputs that the library must have a plan for. May be repeated.",
        ),
    ] = None,
    triple: Annotated[
        str | None,
        typer.Option(
            "--triple",
            metavar="TRIPLE",
            help="The platform, such as x86_64-windows-msvc. Default: that of $CC, or of cc.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a model as a small native library, for C and .NET.

    \b
    octavo export model.onnx digits --target avx2 --target avx512vnni
    """
    names = [each for given in targets or () for each in given.split(",")]
    with working("Exporting"):
        samples = []
        if inputs:
            with octavo.InferenceSession(model, fuse=False) as session:
                samples = [load_feeds(session, path) for path in inputs]
        exported = octavo.export_library(
            model, folder, name=name, targets=names, samples=samples, triple=triple
        )
    sizes = {str(path): path.stat().st_size for path in exported.files}
    if as_json:
        library = exported.library and str(exported.library)
        report = {"name": exported.name, "targets": exported.targets, "library": library}
        print_json({**report, "link_command": exported.link_command, "files": sizes})
        return
    say(f"Exported {exported.name} for {', '.join(exported.targets)}:")
    for path, size in sizes.items():
        say(f"  {path} ({file_size(size)})")
