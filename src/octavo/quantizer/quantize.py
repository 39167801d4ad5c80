"""`quantize_model`: from a float model to a quantized file and a report, in one call."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from octavo.errors import FileAccessError, InvalidTypeError, InvalidValueError, MissingFileError
from octavo.files import FilePath, has_extension, refuse_overwrite
from octavo.formats.onnx_document import Document
from octavo.formats.onnx_reader import Source
from octavo.formats.onnx_writer import write_onnx
from octavo.quantizer.calibration.batches import unbatched
from octavo.quantizer.calibration.samples import (
    LARGEST_BATCH,
    SampleSource,
    hold_out,
    read_samples,
    sample_files,
    spread,
)
from octavo.quantizer.context import Context
from octavo.quantizer.layers import Layer
from octavo.quantizer.modes.attention import long_attention
from octavo.quantizer.modes.dynamic import DynamicScheme
from octavo.quantizer.modes.int4 import Int4Scheme
from octavo.quantizer.modes.scheme import Scheme
from octavo.quantizer.modes.static import StaticScheme
from octavo.quantizer.options import Metric, Mode, check_metric, check_options, listed_names
from octavo.quantizer.preparation import prepare
from octavo.quantizer.progress import Progress, quiet
from octavo.quantizer.report.comparison import describe_layers
from octavo.quantizer.report.findings import ModelReport
from octavo.quantizer.report.judge import Budget, budget_used
from octavo.quantizer.report.report import Report
from octavo.quantizer.report.yardstick import Yardstick
from octavo.quantizer.running import Feeds, Runner
from octavo.quantizer.search import Search
from octavo.quantizer.selection import select_layers
from octavo.quantizer.sources import name_of, read_float_model
from octavo.session.packing import pack
from octavo.units import counted

_MAX_MEASURED = 64
# Samples are thinned out so that a pass over them takes at most this many multiply-adds. There are
# a dozen passes that measure, and one that calibrates.
_MEASURING_WORK, _CALIBRATING_WORK, _MIN_CALIBRATED = 1.5e11, 1e12, 16
# Four-bit weights are chosen to give up quality for size, so their default budget is wider.
_INT4_SLACK = 4


def quantize_model(
    source: Source,
    target: FilePath,
    mode: Mode = "auto",
    samples: SampleSource | None = None,
    max_error: float | None = None,
    *,
    metric: Metric | None = None,
    outputs: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
    reduce_range: bool = False,
    contrib_operators: bool = False,
    trace_layers: bool = True,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Quantize a float ONNX model, and write it as ONNX, or packed if `target` ends in `.octavo`.

    `samples` are any iterable of feeds, an `.npz` file or a folder of them. With them, `auto`
    chooses each layer's precision, and every mode is held to a budget: layers are raised in
    precision until the model is within it, and if that cannot be done, nothing is written.

    By default each output has the limit that suits its kind. `max_error` sets another, on the
    relative RMS error or on `metric`, and `math.inf` sets none. `metric` is "rms", "cosine", "kl",
    "top1", or a function of the float and the quantized outputs, by name, that returns an error.
    `outputs` names those to judge. `exclude` has operators, or names and patterns of layers, to
    keep in float; "Attention" keeps the products around each softmax.

    `reduce_range` uses seven bits of the eight, which x86 without VNNI multiplies faster.
    `contrib_operators` lets `int4` write ONNX Runtime's `com.microsoft` operators. `trace_layers`
    reports each layer's error. `progress` is called with a task, the parts of it that are done, and
    their number or 0.
    """
    check_options(mode, samples is not None, max_error, reduce_range, contrib_operators)
    check_metric(metric, samples is not None)
    judged = None if outputs is None else listed_names(outputs, "outputs")
    budget = Budget(max_error, metric, judged, _INT4_SLACK if mode == "int4" else 1)
    path = _writable(target)
    progress = progress or quiet
    progress("Reading", 0, 0)
    document = read_float_model(source)
    if path.exists() and any(file.exists() and path.samefile(file) for file in document.files):
        raise InvalidValueError(f'"{target}" is the float model itself; name another target')
    refuse_overwrite(path, sample_files(samples))
    budget.check(original := document.model)
    context = Context(prepare(original), progress, threads, reduce_range, contrib_operators)
    if not context.layers:
        raise InvalidValueError(
            f"{name_of(source)} has no float weights to quantize; if it is quantized already, "
            "start from its float original"
        )
    excluded = listed_names(exclude, "exclude")
    layers, notes = select_layers(context, [name for name in excluded if name != "Attention"])
    with ExitStack() as stack:
        calibrates = mode != "dynamic"
        feeds = read_samples(samples, original.inputs, stack, 1 if calibrates else LARGEST_BATCH)
        progress("Compiling the float model", 0, 0)
        runner = Runner(original, threads)
        feeds = unbatched(feeds, runner, stack) if calibrates else feeds
        calibration, unseen = hold_out(feeds) if calibrates else ((), feeds)
        measured = spread(calibration if unseen is None else unseen, _MAX_MEASURED)
        yardstick = Yardstick(context, runner, measured, budget, stack, _MEASURING_WORK)
        del runner
        if mode != "int4":
            max_samples = max(_MIN_CALIBRATED, int(_CALIBRATING_WORK // yardstick.work))
            calibration = spread(calibration, max_samples)
        schemes = _schemes(mode, context, layers, calibration)
        options = {"eager": mode == "auto", "by_size": mode == "int4"}
        with_attention = mode == "auto" and measured and "Attention" not in excluded
        attention = long_attention(context, measured[0]) if with_attention else []
        search = Search(context, layers, schemes, yardstick, attention=attention, **options)
        result = search.run()
        if attention:
            blocks = counted(len(attention), "long attention block")
            notes.append(f"In integers: {result.integer_attention} of {blocks}.")
        timed = yardstick.timed
        seconds = result.runner.seconds(timed) if result.runner and timed is not None else None
        result.runner = None
        blames = result.blames or {}
        if measured and trace_layers and not blames:
            blames = search.tracer.blame(result.model)
        progress("Writing", 0, 0)
        files = _write(replace(document, model=result.model), path)
    return Report(
        mode=mode,
        original=ModelReport(name_of(source), document.bytes, yardstick.seconds),
        quantized=ModelReport(str(target), sum(file.stat().st_size for file in files), seconds),
        shapes=yardstick.shapes(),
        outputs=result.outputs,
        measured=len(yardstick.samples),
        held_out=unseen is not None,
        layers=describe_layers(context.layers, result.precisions, blames if trace_layers else {}),
        notes=[*notes, *yardstick.notes, *(f"The weights are in {file}." for file in files[1:])],
        repaired=budget_used(search.first_outputs) > 1,
    )


def _writable(target: FilePath) -> Path:
    """Refuse now what would otherwise fail after the long work."""
    if not isinstance(target, str | os.PathLike):
        raise InvalidTypeError(f"the target is a path, not {type(target).__name__}")
    path = Path(target)
    if path.is_dir():
        raise FileAccessError(f'"{target}" is a folder; name a file in it')
    if not path.parent.is_dir():
        raise MissingFileError(f'"{target}" cannot be written: its folder does not exist')
    return path


def _schemes(
    mode: Mode, context: Context, layers: Sequence[Layer], samples: Sequence[Feeds]
) -> list[Scheme]:
    """Return a mode's cheapest scheme, and then any that are more precise but still not float."""
    if mode == "int4":
        return [Int4Scheme(context, layers, samples), DynamicScheme(context, last_bit=True)]
    if mode == "dynamic" or not samples:
        return [DynamicScheme(context)]
    static = StaticScheme(context, layers, samples, cautious=mode == "auto")
    if mode == "static":
        return [static]
    return [static, *(DynamicScheme(context, last_bit=x, unfolding=True) for x in (False, True))]


def _write(document: Document, path: Path) -> list[Path]:
    if not has_extension(path, ".octavo"):
        return write_onnx(document, path)
    with tempfile.TemporaryDirectory() as folder:
        pack(write_onnx(document, Path(folder, "model.onnx"))[0], path)
    return [path]
