"""The parts of a report: what was found about each model, output and layer."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelReport:
    """`bytes` includes external data. `seconds` is a run's median time, if one could be made."""

    name: str
    bytes: int
    seconds: float | None


@dataclass(frozen=True)
class OutputReport:
    """`errors` has the measures that suit the output's kind, and `limits` the budget for some.

    `rms` is relative, `cosine` is one minus the mean cosine, `kl` is in nats, and `top1` is the
    share of rows whose best class changed. A metric of the caller's own is an output of its own.
    """

    name: str
    kind: str
    errors: dict[str, float]
    limits: dict[str, float]

    @property
    def budget_used(self) -> float:
        """The largest share of a limit. It is in squares, in which layers' errors add up."""
        shares = (
            (self.errors[measure] / limit) ** (2 if measure == "rms" else 1)
            for measure, limit in self.limits.items()
        )
        return max(shares, default=0.0)

    def describe(self) -> str:
        parts = (
            _spelled(measure, error)
            + (
                f" (limit {_figure(measure, self.limits[measure])})"
                if measure in self.limits
                else ""
            )
            for measure, error in self.errors.items()
        )
        return f'"{self.name}", {self.kind}: {", ".join(parts)}'


@dataclass(frozen=True)
class LayerReport:
    """`own_error` is what the layer adds to its result, with all that lies between it and the
    layers before it. `effect` is the error of the outputs if no other layer had any. Both are
    relative RMS. `precision` is empty for another tool's model."""

    name: str
    operator: str
    weights: int
    precision: str
    own_error: float | None = None
    effect: float | None = None


_TITLES = {
    "rms": "relative RMS",
    "cosine": "cosine",
    "kl": "KL divergence",
    "top1": "top-1 agreement",
}


def _spelled(measure: str, error: float) -> str:
    return f"{_TITLES.get(measure, measure)} {_figure(measure, error)}"


def _figure(measure: str, error: float) -> str:
    if measure == "top1":
        return f"{1 - error:.1%}"
    return f"{1 - error:.5g}" if measure == "cosine" else f"{error:.3g}"
