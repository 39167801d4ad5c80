"""`compare_models`: hold a quantized model, from any tool, against its float original."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack

from octavo.errors import InvalidValueError
from octavo.formats.onnx_reader import Source
from octavo.graph.model import Model
from octavo.quantizer.calibration.samples import LARGEST_BATCH, SampleSource, read_samples
from octavo.quantizer.context import Context
from octavo.quantizer.layers import Layer
from octavo.quantizer.options import Metric, check_metric, check_options, listed_names
from octavo.quantizer.preparation import prepare
from octavo.quantizer.progress import Progress, quiet
from octavo.quantizer.report.attribution import Blame, Tracer
from octavo.quantizer.report.findings import LayerReport, ModelReport
from octavo.quantizer.report.judge import Budget
from octavo.quantizer.report.report import Report
from octavo.quantizer.report.yardstick import Yardstick
from octavo.quantizer.running import Runner
from octavo.quantizer.sources import name_of, read_either, read_float_model


def compare_models(
    original: Source,
    quantized: Source,
    samples: SampleSource | None = None,
    *,
    max_error: float | None = None,
    metric: Metric | None = None,
    outputs: str | Iterable[str] | None = None,
    trace_layers: bool = True,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Report the sizes and speeds of two models and, with samples, the error and its causes.

    `original` is ONNX, and `quantized` may also be a `.octavo` file. The other arguments are as for
    `quantize_model`. A model that is over the budget is not refused: the verdict says so.
    """
    check_options("auto", samples is not None, max_error, False, False)
    check_metric(metric, samples is not None)
    progress = progress or quiet
    progress("Reading", 0, 0)
    document = read_float_model(original)
    reference, (model, size) = document.model, read_either(quantized)
    _check_ports(reference, model)
    budget = Budget(
        max_error, metric, None if outputs is None else listed_names(outputs, "outputs")
    )
    budget.check(reference)
    context = Context(prepare(reference), progress, threads)
    with ExitStack() as stack:
        feeds = read_samples(samples, reference.inputs, stack, LARGEST_BATCH)
        progress("Compiling the float model", 0, 0)
        yardstick = Yardstick(context, Runner(reference, threads), feeds, budget, stack)
        found, seconds = [], None
        if yardstick.timed is not None:
            runner = yardstick.compiled(model)
            found, seconds = yardstick.measure(runner), runner.seconds(yardstick.timed)
            del runner
        blames = Tracer(context, yardstick).blame(model) if feeds and trace_layers else {}
    if feeds and trace_layers and (unmatched := len(context.layers) - len(blames)):
        yardstick.notes.append(
            f"{unmatched} of {len(context.layers)} layers did not run, or have no result of the "
            "same name in the quantized model. Any error of theirs is counted with the next layer."
        )
    return Report(
        mode=None,
        original=ModelReport(name_of(original), document.bytes, yardstick.seconds),
        quantized=ModelReport(name_of(quantized), size, seconds),
        shapes=yardstick.shapes(),
        outputs=found,
        measured=len(feeds),
        held_out=True,
        layers=describe_layers(context.layers, dict.fromkeys(context.layers, ""), blames),
        notes=yardstick.notes,
    )


def describe_layers(
    layers: Sequence[Layer], precisions: Mapping[Layer, str], blames: Mapping[Layer, Blame]
) -> list[LayerReport]:
    return [
        LayerReport(x.name, x.node.op, x.size, precisions.get(x, "float"), *blames.get(x, ())[:2])
        for x in layers
    ]


def _check_ports(original: Model, quantized: Model) -> None:
    for role in ("inputs", "outputs"):
        ours, theirs = ({p.name: p.type for p in getattr(m, role)} for m in (original, quantized))
        if differing := sorted({name for name, _ in ours.items() ^ theirs.items()}):
            listed = ", ".join(f'"{name}"' for name in differing[:5])
            raise InvalidValueError(
                f"the two models do not have the same {role}: they differ in {listed}; "
                "compare a quantized model with the one that it was made from"
            )
