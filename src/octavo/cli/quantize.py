"""`octavo quantize` and `octavo compare`"""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import octavo
from octavo.cli import options
from octavo.cli.terminal import print_json, print_table, say, showing_progress, styled
from octavo.errors import OctavoError
from octavo.files import replacing
from octavo.quantizer.options import Mode, check_options

if TYPE_CHECKING:
    from octavo.quantizer.report.report import Report

_LAYERS_SHOWN = 8
_FEEDS = "an .npz file with an array for each input, or a folder of them"

FloatModel = Annotated[Path, typer.Argument(metavar="FLOAT", help="A float .onnx file.")]
Html = Annotated[
    Path | None,
    typer.Option("--html", metavar="FILE", help="Also write the report as one web page."),
]
Trace = Annotated[
    bool,
    typer.Option(
        " /--no-trace",
        help="Do not trace the error to layers, which takes a float run for each.",
        show_default=False,
    ),
]


def quantize(
    source: FloatModel,
    target: Annotated[
        Path, typer.Argument(metavar="TARGET", help="The .onnx or .octavo file to write.")
    ],
    mode: Annotated[
        Mode,
        typer.Option(
            "--mode",
            "-m",
            help="dynamic: 8 bits, with no data, for text models. static: 8 bits, calibrated on "
            "samples, for image models. int4: 4-bit weights, for language models.",
        ),
    ] = "dynamic",
    samples: Annotated[
        Path | None,
        typer.Option(
            "--samples",
            "--inputs",
            "-i",
            metavar="PATH",
            help=f"Typical inputs, to calibrate on and to measure the error: {_FEEDS}.",
        ),
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(
            metavar="E",
            help="Keep the worst layers in higher precision until the relative RMS error on the "
            "samples is at most this, or fail.",
        ),
    ] = None,
    reduce_range: Annotated[
        bool,
        typer.Option(
            "--reduce-range",
            help="Use 7 bits of the 8: more error, but faster on x86 without VNNI.",
        ),
    ] = False,
    contrib_operators: Annotated[
        bool,
        typer.Option(
            "--contrib-operators",
            help="Write int4 as ONNX Runtime's com.microsoft operators, not standard ones.",
        ),
    ] = False,
    trace: Trace = True,
    html: Html = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Quantize a float model, and report what that saved and cost.

    \b
    octavo quantize bert.onnx bert-int8.onnx
    octavo quantize resnet.onnx resnet.octavo --mode static --samples images/ --max-error 0.05
    """
    try:
        check_options(mode, samples is not None, max_error, reduce_range, contrib_operators)
    except OctavoError as error:
        with_flags = re.sub(r"\w+_\w+|samples", r"--\g<0>", str(error)).replace("_", "-")
        raise typer.BadParameter(with_flags) from error
    _check_page(html, source, target, samples)
    with showing_progress() as progress:
        report = octavo.quantize_model(
            *(source, target, mode, samples, max_error),
            reduce_range=reduce_range,
            contrib_operators=contrib_operators,
            trace_layers=trace,
            threads=threads,
            progress=progress,
        )
    _publish(report, f"Wrote {target}", html, as_json)


def compare(
    original: FloatModel,
    quantized: Annotated[
        Path,
        typer.Argument(metavar="QUANTIZED", help="An .onnx or .octavo file, from any quantizer."),
    ],
    inputs: Annotated[
        Path | None,
        typer.Option(
            "--inputs",
            "--samples",
            "-i",
            metavar="PATH",
            help=f"Inputs to measure the error on: {_FEEDS}. Without it, only size and speed.",
        ),
    ] = None,
    trace: Trace = True,
    html: Html = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Measure a quantized model against its float original.

    \b
    octavo compare float.onnx int8.onnx --inputs batch.npz --html report.html
    """
    _check_page(html, original, quantized, inputs)
    with showing_progress() as progress:
        report = octavo.compare_models(
            original, quantized, inputs, trace_layers=trace, threads=threads, progress=progress
        )
    _publish(report, f"{quantized} against {original}", html, as_json)


def _check_page(page: Path | None, *others: Path | None) -> None:
    if page and (page.is_dir() or not page.parent.is_dir()):
        raise typer.BadParameter(
            f"{page} is not a file in a folder that exists", param_hint="--html"
        )
    if page and any(other and other.resolve() == page.resolve() for other in others):
        raise typer.BadParameter(f"the page would overwrite {page}", param_hint="--html")


def _publish(report: Report, title: str, page: Path | None, as_json: bool) -> None:
    if page:
        with replacing(page) as file:
            file.write(report.to_html().encode(errors="replace"))
    if as_json:
        print_json(report.to_dict())
        return
    say(styled(title, "bold"))
    say()
    for heading, text in report.facts().items():
        say(styled(f"{heading:7}", "bold"), text)
    if worst := report.worst_layers()[:_LAYERS_SHOWN]:
        say()
        print_table(
            ["Layers that cause most error", ">Own error", ">Effect on output"],
            ([x.name, f"{x.own_error:.4f}", f"{x.effect:.4f}"] for x in worst),
        )
    for note in [*report.notes, *[f"The whole report is in {page}"] * bool(page)]:
        say()
        say(note)
