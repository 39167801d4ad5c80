"""Measure each output in the way that suits its kind, and hold it to a budget."""

from __future__ import annotations

import math
import numbers
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidTypeError, InvalidValueError
from octavo.formats.npz import flattened
from octavo.graph.model import Model
from octavo.quantizer.options import Metric
from octavo.quantizer.report import measures
from octavo.quantizer.report.alignment import aligned, spectrogram
from octavo.quantizer.report.findings import OutputReport
from octavo.quantizer.report.kinds import Output, classify_outputs
from octavo.quantizer.running import Feeds

# The default budget. docs/quantizing.md has the task results that it gives.
LIMITS: Mapping[str, Mapping[str, float]] = {
    "logits": {"kl": 0.01, "rms": 0.2},
    "probabilities": {"kl": 0.01},
    "embedding": {"cosine": 0.002},
    "audio": {"rms": 0.1},
    "values": {"rms": 0.05},
    "cache": {"rms": 0.05},
    "labels": {"top1": 0.02},
}
_METRIC_LIMITS = {"rms": 0.05, "cosine": 0.002, "kl": 0.01, "top1": 0.02}
_OWN_METRIC_LIMIT = 0.01
_SHOWN = {"logits": ("top1", "kl"), "probabilities": ("top1", "kl")}


@dataclass(frozen=True)
class Budget:
    """What the caller asked for. The default limits on errors are `slack` times as wide."""

    max_error: float | None = None
    metric: Metric | None = None
    outputs: Sequence[str] | None = None
    slack: float = 1

    def limits(self, kind: str) -> dict[str, float]:
        if callable(self.metric):
            return {}
        if self.max_error is not None:
            return {self.metric or "rms": self.max_error} if self.max_error < math.inf else {}
        defaults = {self.metric: _METRIC_LIMITS[self.metric]} if self.metric else LIMITS[kind]
        # KL divergences and cosines go with the square of an error.
        powers = {"kl": 2, "cosine": 2}
        return {name: x * self.slack ** powers.get(name, 1) for name, x in defaults.items()}

    def check(self, model: Model) -> None:
        known = [port.name for port in model.outputs]
        if self.outputs is None:
            return
        if not self.outputs or (unknown := [name for name in self.outputs if name not in known]):
            problem = f'there is no output "{unknown[0]}"' if self.outputs else "outputs is empty"
            listed = ", ".join(f'"{name}"' for name in known[:8]) + ", ..." * (len(known) > 8)
            raise InvalidValueError(f"{problem}; the model gives {listed}")


class Judge:
    """Unless outputs are named, caches are left out, and so are labels beside float outputs."""

    def __init__(self, model: Model, examples: Sequence[Mapping[str, Any]], budget: Budget) -> None:
        self.budget = budget
        found = classify_outputs(model, examples)
        choices = (
            [name for name in found if found[name].kind not in skipped]
            for skipped in (("cache", "labels"), ("cache",), ())
        )
        self.outputs = {name: found[name] for name in budget.outputs or next(filter(None, choices))}

    def kept(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return those of a run's outputs that judging needs."""
        everything = callable(self.budget.metric)
        return outputs if everything else {name: outputs[name] for name in self.outputs}

    def measure(
        self,
        runs: Iterable[tuple[Feeds, Mapping[str, Any], Mapping[str, Any]]],
        *,
        smooth: bool = False,
    ) -> list[OutputReport]:
        """Each run is a sample, the actual outputs and the expected ones.

        Counts of changed answers are too coarse to compare small errors by. With `smooth`, such
        limits give way to the default ones, as does having none.
        """
        budget = self.budget
        coarse = callable(budget.metric) or budget.metric == "top1" or budget.max_error == math.inf
        budget = Budget(slack=budget.slack) if smooth and coarse else budget
        limits = {name: budget.limits(output.kind) for name, output in self.outputs.items()}
        sums: dict[str, dict[str, Array]] = {
            name: defaultdict(lambda: np.zeros(2)) for name in self.outputs
        }
        own = []
        for feeds, actual, expected in runs:
            for name, output in self.outputs.items():
                wanted = [*_SHOWN.get(output.kind, ()), *LIMITS[output.kind], *limits[name], "rms"]
                for got, reference in _pairs(actual[name], expected[name], output, feeds):
                    for measure in dict.fromkeys(wanted):
                        if (found := _sums(measure, got, reference, output)) is not None:
                            sums[name][measure] += found
            if callable(budget.metric):
                own.append(_checked(budget.metric(expected, actual)))
        reports = []
        for name, output in self.outputs.items():
            errors = {measure: measures.ratio(*pair) for measure, pair in sums[name].items()}
            errors |= {"rms": math.sqrt(errors["rms"])} if "rms" in errors else {}
            applied = {measure: x for measure, x in limits[name].items() if measure in errors}
            reports.append(OutputReport(name, output.kind, errors, applied))
        if callable(budget.metric):
            label = getattr(budget.metric, "__name__", "metric")
            limit = budget.max_error or _OWN_METRIC_LIMIT
            applied = {"mean": limit} if limit < math.inf else {}
            reports.append(
                OutputReport(label, "your metric", {"mean": float(np.mean(own))}, applied)
            )
        return reports


def budget_used(outputs: Iterable[OutputReport]) -> float:
    return max((output.budget_used for output in outputs), default=0.0)


def _checked(error: Any) -> float:
    if not isinstance(error, numbers.Real | np.bool_):
        raise InvalidTypeError(
            f"the metric returned {type(error).__name__}; it must return a number, an error that "
            "is 0 for equal outputs"
        )
    return math.inf if math.isnan(error) else float(error)


def _pairs(
    actual: Any, expected: Any, output: Output, feeds: Feeds
) -> Iterable[tuple[Array | None, Array]]:
    """Yield the tensors of an output in forms that can be compared, with the classes last."""
    parts = dict(flattened({"": actual}))
    for part, wanted in flattened({"": expected}):
        if (got := parts.get(part)) is None or got.ndim != wanted.ndim:
            yield None, wanted
            continue
        if output.kind == "audio":
            got, wanted = (spectrogram(measures.widened(x)) for x in (got, wanted))
        elif output.axis == -1 and got.shape == wanted.shape:
            real = _real_tokens(feeds, wanted)
            got, wanted = (got, wanted) if real is None else (got[real], wanted[real])
        got, wanted = aligned(got, wanted)
        if got.shape != wanted.shape:
            yield None, wanted
        elif output.axis == -1 or wanted.ndim < 2:
            yield got, wanted
        else:
            yield np.moveaxis(got, output.axis, -1), np.moveaxis(wanted, output.axis, -1)


def _real_tokens(feeds: Feeds, output: Array) -> Array | None:
    """Return the positions of `[batch, token, ...]` that an attention mask says are no padding."""
    mask = feeds.get("decoder_attention_mask", feeds.get("attention_mask"))
    if output.ndim != 3 or getattr(mask, "shape", None) != output.shape[:2]:
        return None
    real = np.asarray(mask) == 1
    return real if real.any() and not np.asarray(mask)[~real].any() else None


def _sums(measure: str, actual: Array | None, expected: Array, output: Output) -> Any:
    """Return None where a measure has no meaning, as for strings."""
    is_labels = output.kind == "labels" or not measures.is_numeric(expected)
    if not measures.is_numeric(expected) and measure != "top1":
        return None
    if actual is None:
        return (math.inf, 0)
    if measure == "rms":
        return measures.squares(actual, expected)
    if is_labels:
        return measures.changed(actual, expected) if measure == "top1" else None
    rows = (x.reshape(-1, x.shape[-1] if x.ndim and x.size else 1) for x in (actual, expected))
    return measures.by_rows(measure, next(rows), next(rows), output.kind == "probabilities")
