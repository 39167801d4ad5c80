"""What quantizing a model saved, and what it cost."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from octavo.quantizer.report.findings import LayerReport, ModelReport, OutputReport
from octavo.quantizer.report.page import render
from octavo.units import counted, duration, file_size

_LAYERS_SHOWN = 5
_OUTPUTS_SHOWN = 3
# With fewer samples than this, none are held out.
_ENOUGH_SAMPLES = 16
# A model that gains less than this is said to be hardly faster.
_WORTHWHILE = 1.1


@dataclass(frozen=True)
class Report:
    """`outputs` has the errors against the float model, and is empty without samples. They were
    `measured` on that many samples, which are `held_out` if calibration did not see them. The times
    are for inputs of `shapes`. A model is `repaired` if the budget needed layers to be raised."""

    mode: str | None
    original: ModelReport
    quantized: ModelReport
    shapes: dict[str, list[int]]
    outputs: list[OutputReport]
    measured: int
    held_out: bool
    layers: list[LayerReport]
    notes: list[str]
    repaired: bool = False

    @property
    def errors(self) -> dict[str, float]:
        """The relative RMS error of each output that was judged."""
        return {x.name: x.errors["rms"] for x in self.outputs if "rms" in x.errors}

    @property
    def within_budget(self) -> bool | None:
        """None if nothing was measured, or there was no budget."""
        limited = [output for output in self.outputs if output.limits]
        return all(output.budget_used <= 1 for output in limited) if limited else None

    @property
    def verdict(self) -> str:
        if not self.outputs:
            return "Not checked: the error cannot be measured without samples."
        if self.within_budget is None:
            return "Not judged: the error was measured, but held to no budget."
        worst = max(self.outputs, key=lambda output: output.budget_used)
        if not self.within_budget:
            return f'Over the budget in "{worst.name}": expect answers to change.'
        repair = ", after raising the precision of some layers" if self.repaired else ""
        return f"Within the budget{repair}."

    @property
    def next_step(self) -> str:
        floats = [x for x in self.layers if x.precision in ("float", "int8 weights")]
        if not self.outputs:
            gain = "to measure the error" + (" and hold it to a budget" if self.mode else "")
            convolutions = sum(x.operator in ("Conv", "ConvTranspose") for x in floats)
            if convolutions and self.mode != "int4":
                gain += (
                    f". With them, mode auto can also run {counted(convolutions, 'convolution')} "
                    "in integers, which is usually two to three times as fast"
                )
            return f"Give samples of typical inputs, {gain}."
        if self.within_budget is None:
            return "Try the model on your own task before relying on it."
        if not self.within_budget:
            return "Quantize the float model with octavo and these samples, which meets the budget."
        if not self.held_out:
            return (
                f"Give at least {_ENOUGH_SAMPLES} samples, or compare on others: the error was "
                "measured on those that calibrated the model, and may be larger on new inputs."
            )
        if self.mode == "dynamic" and any(x.operator.startswith("Conv") for x in floats):
            return "Use mode auto, which also runs convolutions in integers."
        if (self.speedup or _WORTHWHILE) < _WORTHWHILE and self.mode != "int4":
            looser = "; a looser max_error may gain speed" if self.repaired else ""
            return f"Use it for its size, since it is hardly faster on these inputs{looser}."
        return "Use it. The budget holds for inputs like the samples."

    @property
    def error(self) -> float | None:
        """The relative RMS error of the output that has most."""
        return max(self.errors.values(), default=None)

    @property
    def compression(self) -> float:
        return self.original.bytes / self.quantized.bytes

    @property
    def speedup(self) -> float | None:
        before, after = self.original.seconds, self.quantized.seconds
        return before / after if before and after else None

    def worst_layers(self) -> list[LayerReport]:
        """Return the layers that have an effect on the outputs, the largest first."""
        return sorted((x for x in self.layers if x.effect), key=lambda x: -(x.effect or 0))

    def facts(self) -> dict[str, str]:
        """Return the summary as headings and sentences."""
        before, after = self.original, self.quantized
        sizes = f"{file_size(before.bytes)} to {file_size(after.bytes)}"
        facts = {"Verdict": self.verdict, "Next": self.next_step}
        facts["Size"] = f"{sizes}, {_times(self.compression, 'smaller', 'larger')}"
        if before.seconds and after.seconds:
            times = f"{duration(before.seconds)} to {duration(after.seconds)}"
            ratio = _times(before.seconds / after.seconds, "faster", "slower")
            shapes = list(dict.fromkeys(map(str, self.shapes.values())))
            inputs = "inputs" if self.measured else "invented inputs"
            facts["Time"] = f"{times}, {ratio} on {inputs} of {', '.join(shapes[:3]) or 'nothing'}"
        if self.outputs:
            ranked = sorted(self.outputs, key=lambda output: -output.budget_used)
            parts = [output.describe() for output in ranked[:_OUTPUTS_SHOWN]]
            if others := ranked[_OUTPUTS_SHOWN:]:
                parts.append(f"{counted(len(others), 'other output')} with less")
            kind = "sample" if self.held_out else "calibration sample"
            facts["Error"] = "; ".join(parts)
            facts["Samples"] = f"measured on {counted(self.measured, kind)}"
            if self.held_out and self.mode in ("auto", "static", "int4"):
                facts["Samples"] += " that calibration did not see"
        else:
            facts["Error"] = "not measured; give samples to see it"
        if self.mode:
            counts = Counter(layer.precision for layer in self.layers)
            facts["Layers"] = ", ".join(f"{n} in {name}" for name, n in counts.most_common())
        return facts

    def to_dict(self) -> dict[str, Any]:
        derived = (
            "verdict",
            "next_step",
            "within_budget",
            "error",
            "errors",
            "compression",
            "speedup",
        )
        return {name: getattr(self, name) for name in derived} | asdict(self)

    def to_html(self) -> str:
        """Return one page that needs no other file."""
        title = f"{self.quantized.name} against {self.original.name}"
        return render(title, self.facts(), self.notes, self.layers, self.worst_layers())

    def __str__(self) -> str:
        lines = [f"{heading:9}{text}" for heading, text in self.facts().items()]
        lines += [f"{x.effect:9.3g} from {x.name}" for x in self.worst_layers()[:_LAYERS_SHOWN]]
        return "\n".join([*lines, *self.notes])


def _times(ratio: float, better: str, worse: str) -> str:
    return f"{ratio:.1f}x {better}" if ratio >= 1 else f"{1 / ratio:.1f}x {worse}"
