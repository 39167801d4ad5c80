"""`octavo pack`"""

from pathlib import Path
from typing import Annotated

import typer

import octavo
from octavo.cli import options
from octavo.cli.feeds import load_feeds
from octavo.cli.terminal import print_json, say, working
from octavo.files import has_extension, refuse_overwrite
from octavo.units import file_size


def pack(
    model: options.Model,
    destination: Annotated[
        Path | None,
        typer.Argument(metavar="FILE", help="Default: the model's name with .octavo."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The same as FILE.")
    ] = None,
    inputs: Annotated[
        Path | None,
        typer.Option(
            "--inputs",
            "-i",
            metavar="FILE",
            help="Sample inputs, which reveal the convolutions inside control flow.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a model as one .octavo file, which opens at once.

    \b
    octavo pack model.onnx model.octavo
    """
    if destination and output:
        raise typer.BadParameter("name the file to write only once", param_hint="--output")
    path = destination or output or model.parent / f"{model.stem}.octavo"
    if has_extension(path, ".onnx"):
        raise typer.BadParameter(f"{path} would not be an ONNX file; end its name with .octavo")
    refuse_overwrite(path, [inputs])
    with working("Packing"):
        samples = []
        if inputs:
            with octavo.InferenceSession(model, fuse=False) as session:
                samples.append(load_feeds(session, inputs))
        octavo.pack(model, path, samples)
    size = path.stat().st_size
    if as_json:
        print_json({"file": str(path), "bytes": size})
    else:
        say(f"Wrote {path} ({file_size(size)})")
