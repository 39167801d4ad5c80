"""`octavo quantize` and `octavo compare`"""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import octavo
from octavo.cli import options
from octavo.cli.terminal import print_json, print_table, say, showing_progress, styled
from octavo.errors import OctavoError
from octavo.files import FilePath, refuse_overwrite, replacing
from octavo.quantizer.options import Measure, Mode, check_metric, check_options

if TYPE_CHECKING:
    from octavo.quantizer.report.report import Report

_LAYERS_SHOWN = 8
_FEEDS = "an .npz file with an array for each input, or a folder of them"

MaxError = Annotated[
    float | None,
    typer.Option(
        metavar="E",
        help="The budget: the relative RMS error of each output, or its --metric, or inf for none. "
        "Default: a limit that suits each output's kind.",
    ),
]
MetricName = Annotated[
    Measure | None,
    typer.Option("--metric", help="Hold every output to this measure, whatever its kind."),
]
Outputs = Annotated[
    list[str] | None,
    typer.Option("--judge", metavar="OUTPUT", help="Judge only this output. May be repeated."),
]
Html = Annotated[
    Path | None,
    typer.Option("--html", metavar="FILE", help="Also write the report as one web page."),
]
Trace = Annotated[
    bool,
    typer.Option(
        " /--no-trace",
        help="Do not report each layer's error, which may take a float run for each.",
        show_default=False,
    ),
]


def quantize(
    source: Annotated[
        str,
        typer.Argument(
            metavar="FLOAT",
            help="A float .onnx file, a name on the Hugging Face Hub, or a folder that "
            "`octavo exec --record` filled.",
        ),
    ],
    target: Annotated[
        Path | None,
        typer.Argument(
            metavar="TARGET", help="The .onnx or .octavo file to write. A folder needs none."
        ),
    ] = None,
    mode: Annotated[
        Mode,
        typer.Option(
            "--mode",
            "-m",
            help="auto: static, dynamic or float for each layer, whichever suits it. dynamic: 8 "
            "bits, with no data. static: 8 bits, calibrated on samples. int4: 4-bit weights, for "
            "language models.",
        ),
    ] = "auto",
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
    max_error: MaxError = None,
    metric: MetricName = None,
    outputs: Outputs = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LAYER",
            help="Keep in float an operator, or the layers whose names match. May be repeated.",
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
    octavo quantize resnet.onnx resnet.octavo --samples images/
    octavo quantize Xenova/all-MiniLM-L6-v2 minilm.onnx
    octavo quantize work/
    """
    is_folder = target is None and Path(source).is_dir()
    has_samples = is_folder or samples is not None
    _check(mode, has_samples, max_error, metric, reduce_range, contrib_operators)
    settings: dict[str, Any] = {
        "mode": mode,
        "max_error": max_error,
        "metric": metric,
        "outputs": outputs or None,
        "exclude": exclude or (),
        "reduce_range": reduce_range,
        "contrib_operators": contrib_operators,
        "trace_layers": trace,
        "threads": threads,
    }
    if is_folder:
        if samples or html or outputs or exclude:
            raise typer.BadParameter(
                "--samples, --html, --judge and --exclude are for one model; in a recorded folder, "
                "each has its own samples and gets its own report.html"
            )
        _quantize_folder(source, settings, as_json)
        return
    if target is None:
        raise typer.BadParameter("name the file to write", param_hint="TARGET")
    _check_page(html, [source], samples, target)
    with showing_progress() as progress:
        report = octavo.quantize_model(
            source, target, samples=samples, progress=progress, **settings
        )
    _publish(report, f"Wrote {target}", html, as_json)


def _quantize_folder(folder: str, settings: dict[str, Any], as_json: bool) -> None:
    from octavo.quantizer.folders import quantize_folder

    with showing_progress() as progress:
        outcomes = list(quantize_folder(folder, progress, **settings))
    for recording, report, reason in outcomes:
        page = recording.folder / "report.html"
        if report:
            _write_page(report, page)
        else:
            page.unlink(missing_ok=True)
        if as_json:
            continue
        if report:
            _print_report(report, f"Wrote {recording.quantized}", page, layers_shown=0)
        else:
            say(styled(f"{recording.name} stays as it is: ", "bold"), reason)
        say()
    done = sum(bool(outcome.report) for outcome in outcomes)
    if as_json:
        print_json(
            [
                {"model": x.name, "reason": reason, "report": report and report.to_dict()}
                for x, report, reason in outcomes
            ]
        )
    elif done:
        say(f"Quantized {done} of {len(outcomes)}. Next: octavo exec --models {folder} PROGRAM")
    if not done:
        raise typer.Exit(1)


def compare(
    original: Annotated[
        str, typer.Argument(metavar="FLOAT", help="A float .onnx file, or a name on the Hub.")
    ],
    quantized: Annotated[
        str,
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
    max_error: MaxError = None,
    metric: MetricName = None,
    outputs: Outputs = None,
    trace: Trace = True,
    html: Html = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Measure a quantized model against its float original.

    \b
    octavo compare float.onnx int8.onnx --inputs batch.npz --html report.html
    """
    _check("auto", inputs is not None, max_error, metric)
    _check_page(html, [original, quantized], inputs)
    with showing_progress() as progress:
        report = octavo.compare_models(
            *(original, quantized, inputs),
            max_error=max_error,
            metric=metric,
            outputs=outputs or None,
            trace_layers=trace,
            threads=threads,
            progress=progress,
        )
    _publish(report, f"{quantized} against {original}", html, as_json)


def _check(
    mode: Mode,
    has_samples: bool,
    max_error: float | None,
    metric: Measure | None,
    reduce_range: bool = False,
    contrib_operators: bool = False,
) -> None:
    try:
        check_options(mode, has_samples, max_error, reduce_range, contrib_operators)
        check_metric(metric, has_samples)
    except OctavoError as error:
        with_flags = re.sub(r"\w+_\w+|samples", r"--\g<0>", str(error)).replace("_", "-")
        raise typer.BadParameter(with_flags) from error


def _check_page(
    page: Path | None, models: Sequence[str], samples: Path | None, target: Path | None = None
) -> None:
    if not page:
        return
    if page.is_dir() or not page.parent.is_dir():
        raise typer.BadParameter(
            f"{page} is not a file in a folder that exists", param_hint="--html"
        )
    written = [target, target.with_name(f"{target.name}.data")] if target else []
    if any(path.resolve() == page.resolve() for path in written):
        raise typer.BadParameter(f"the page would overwrite {page}", param_hint="--html")
    if page.exists():
        from octavo.quantizer.calibration.samples import sample_files
        from octavo.quantizer.sources import files_of

        read: list[FilePath] = [file for model in models for file in files_of(model)]
        try:
            refuse_overwrite(page, [*read, *written, *sample_files(samples)])
        except OctavoError as error:
            raise typer.BadParameter(str(error), param_hint="--html") from error


def _publish(report: Report, title: str, page: Path | None, as_json: bool) -> None:
    if page:
        _write_page(report, page)
    if as_json:
        print_json(report.to_dict())
    else:
        _print_report(report, title, page, _LAYERS_SHOWN)


def _write_page(report: Report, page: Path) -> None:
    with replacing(page) as file:
        file.write(report.to_html().encode(errors="replace"))


def _print_report(report: Report, title: str, page: Path | None, layers_shown: int) -> None:
    say(styled(title, "bold"))
    say()
    for heading, text in report.facts().items():
        say(styled(f"{heading:9}", "bold"), text)
    if worst := report.worst_layers()[:layers_shown]:
        say()
        print_table(
            ["Layers that cause most error", ">Own error", ">Effect on output"],
            ([x.name, f"{x.own_error:.4f}", f"{x.effect:.4f}"] for x in worst),
        )
    for note in [*report.notes, *([f"The whole report is in {page}"] if page else [])]:
        say()
        say(note)
