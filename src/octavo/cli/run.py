"""`octavo run`"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import octavo
from octavo.cli import options
from octavo.cli.feeds import describe_feeds, load_feeds
from octavo.cli.terminal import print_json, print_table, say, shape_text, working
from octavo.files import refuse_overwrite

if TYPE_CHECKING:
    from octavo.dtypes.elements import Array

_SHOWN = 4


def run(
    model: options.Model,
    inputs: options.Inputs = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save the outputs as .npz or .npy."),
    ] = None,
    dims: options.Dims = None,
    threads: options.Threads = None,
    unfused: Annotated[bool, typer.Option("--no-fuse", help="Run node by node in NumPy.")] = False,
    as_json: options.Json = False,
) -> None:
    """Run a model once, and show or save its outputs.

    \b
    octavo run model.onnx --inputs batch.npz --output result.npz
    """
    from octavo.formats.npz import flattened, write_outputs

    with (
        working("Running"),
        octavo.InferenceSession(model, threads=threads, fuse=not unfused) as session,
    ):
        if output:
            refuse_overwrite(output, [*session.files, inputs])
        feeds = load_feeds(session, inputs, dims)
        names = [port.name for port in session.get_outputs()]
        results = dict(zip(names, session.run(None, feeds), strict=True))
    if output:
        write_outputs(output, results)
    summaries = [_summary(name, array) for name, array in flattened(results)]
    if as_json:
        print_json({"invented": not inputs, "outputs": summaries, "file": output and str(output)})
        return
    say(describe_feeds(feeds, inputs))
    say()
    print_table(["Output", "Type", "Shape", ">Min", ">Max", "First values"], map(_row, summaries))
    if output:
        say()
        say(f"Saved to {output}")


def _summary(name: str, array: Array) -> dict[str, Any]:
    ordered = array.size and array.dtype.kind not in "OUc"
    first = array.flat[:_SHOWN].tolist()
    return {
        "name": name,
        "dtype": "string" if array.dtype.kind in "OU" else array.dtype.name,
        "shape": list(array.shape),
        "size": array.size,
        "min": array.min().item() if ordered else None,
        "max": array.max().item() if ordered else None,
        "first": list(map(str, first)) if array.dtype.kind == "c" else first,
    }


def _row(summary: dict[str, Any]) -> list[str]:
    def text(value: Any) -> str:
        return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)

    first = " ".join(map(text, summary["first"])) + " …" * (summary["size"] > _SHOWN)
    limits = (text(summary["min"]), text(summary["max"]))
    return [summary["name"], summary["dtype"], shape_text(summary["shape"]), *limits, first]
