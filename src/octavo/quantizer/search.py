"""Choose each layer's precision: the cheapest model that is measured to be within the budget."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from octavo.errors import InvalidValueError
from octavo.graph.model import Model
from octavo.quantizer.context import Context
from octavo.quantizer.costs import ATTENTION_RATES, layer_bytes, layer_time
from octavo.quantizer.editing import Editor
from octavo.quantizer.layers import Layer
from octavo.quantizer.modes.attention import Attention
from octavo.quantizer.modes.scheme import LAST_BIT, Precision, Scheme
from octavo.quantizer.modes.static import CHANNEL_SCALES, CLIPPING
from octavo.quantizer.repairs import Group, Level, Part, Repair, grouped, repairs_in_order
from octavo.quantizer.report.attribution import Blame, Tracer
from octavo.quantizer.report.findings import OutputReport
from octavo.quantizer.report.judge import budget_used
from octavo.quantizer.report.yardstick import Yardstick
from octavo.quantizer.running import Runner

# Larger integers are slower to multiply on x86 without VNNI, clipping risks extremes that the
# samples lack, and other runtimes are slow with scales for a convolution's input channels. So
# unless the budget needs them, these are used only if they leave at most this share of the error.
_MUST_LEAVE = {CLIPPING: 0.85, LAST_BIT: 0.6, CHANNEL_SCALES: 0.75}
# In `auto`, 1% of the cost is spent, whatever the budget, where it saves this many percent of that.
_BARGAIN = 4
# A model that uses no more of the budget than this is left as it is.
_AMPLY_WITHIN = 0.2
# The share of the cost that is the file's size. The rest is time.
_SIZE_SHARE = 0.15
# The search stops when a cheaper model could save no more than this share of the cost.
_CLOSE_ENOUGH = 0.03
_FEW_REPAIRS = 8
# The error of attention takes a model and a pass to measure, so it is done for this many spans.
_ATTENTION_SPANS = 4

# For each layer, its position among the schemes. One past the last is float. Attention is in
# integers at 0, and otherwise in float.
Levels = Mapping[Part, int]


@dataclass
class Trial:
    """A model that was built, and what it was measured to give. `runner` has it compiled."""

    model: Model
    precisions: dict[Layer, Precision]
    runner: Runner | None
    outputs: list[OutputReport]
    integer_attention: int = 0
    blames: dict[Layer, Blame] | None = None

    @property
    def budget_used(self) -> float:
        return budget_used(self.outputs)

    @property
    def error(self) -> float:
        """A figure to compare models by, in proportion to an RMS error, even with no budget."""
        plain = max((output.errors.get("rms", 0) for output in self.outputs), default=0)
        return math.sqrt(self.budget_used) or plain


class Search:
    """`schemes` go from the cheapest to the most precise, and float comes after them.

    A search that is `eager` also makes the repairs that are nearly free, though the budget does not
    need them. With `by_size`, what counts as the cost is the bytes of the weights.
    """

    def __init__(
        self,
        context: Context,
        layers: Sequence[Layer],
        schemes: Sequence[Scheme],
        yardstick: Yardstick,
        *,
        attention: Sequence[Attention] = (),
        eager: bool = False,
        by_size: bool = False,
    ) -> None:
        self._context, self._layers, self._schemes = context, layers, schemes
        self._yardstick, self._eager, self._by_size = yardstick, eager, by_size
        self._attention = attention
        self.tracer = Tracer(context, yardstick)
        self.first_outputs: list[OutputReport] = []

    def run(self) -> Trial:
        first = self._refined()
        self.first_outputs = first.outputs
        if first.budget_used <= (_AMPLY_WITHIN if self._eager else 1):
            return first
        first.blames = self._blame({})
        levels = self._levels(first)
        # The last repair would leave nothing quantized.
        repaired = self._repaired(first, levels, repairs_in_order(levels)[:-1])
        return repaired if repaired.budget_used < first.budget_used else first

    def _refined(self) -> Trial:
        """Try the first scheme without each of its refinements, and keep those that pay."""
        refinements = self._schemes[0].refinements if self._yardstick.samples else {}
        refinements.update(dict.fromkeys(refinements, True))
        best = self._try({})
        for name in refinements:
            refinements[name] = False
            without = self._try({}, f"Trying without {name}")
            share = _MUST_LEAVE.get(name, 1) if without.budget_used <= 1 else 1
            refinements[name] = best.error <= without.error * share
            best = best if refinements[name] else without
        return best

    def _blame(self, levels: Levels) -> dict[Layer, Blame]:
        """Attention stays in float, or its error would count as that of the layer after it."""
        return self.tracer.blame(self._build({**levels, **dict.fromkeys(self._attention, 1)})[0])

    def _attention_errors(self) -> dict[tuple[Attention, ...], float]:
        """Return the share of the budget that each span takes in an otherwise float model."""
        parts, errors = self._attention, {}
        count, task = min(len(parts), _ATTENTION_SPANS), "Trying attention in integers"
        floats: Levels = dict.fromkeys([*self._layers, *parts], len(self._schemes))
        for i in range(count):
            span = tuple(parts[i * len(parts) // count : (i + 1) * len(parts) // count])
            errors[span] = self._try({**floats, **dict.fromkeys(span, 0)}, task).budget_used
        return errors

    def _levels(self, first: Trial) -> dict[Group, Sequence[Level]]:
        """Estimate each group's error and cost in each scheme, and in float."""
        assert first.blames is not None
        layers, schemes, tracer = self._layers, self._schemes, self.tracer
        blames = [first.blames]
        for level in range(1, len(schemes)):
            raised = [x for x in layers if self._differs(x, level)]
            found = self._blame(dict.fromkeys(raised, level)) if raised else {}
            blames.append(blames[-1] | {x: found[x] for x in raised if x in found})
        errors = [{x: blame.budget_used for x, blame in found.items()} for found in [*blames, {}]]
        # Effects do not quite add up, and were traced on fewer samples than the model was measured.
        spans = self._attention_errors()
        traced = sum(errors[0].values())
        measured = max(first.budget_used - sum(spans.values()), first.budget_used / 4)
        scale = measured / traced if traced > 0 and 0 < measured < math.inf else 1

        def costs(x: Layer, scheme: Scheme | None) -> tuple[float, float]:
            precision = scheme.precision_of(x) if scheme else "float"
            fine = bool(scheme and scheme.refinements.get(LAST_BIT))
            time = layer_time(x, precision, tracer.sizes[x], tracer.calls[x], fine)
            return time, layer_bytes(x, precision)

        table = [{x: costs(x, scheme) for x in layers} for scheme in [*schemes, None]]
        time, size = (max(1, sum(column)) for column in zip(*table[0].values(), strict=True))
        share = 1 if self._by_size else _SIZE_SHARE
        time += ATTENTION_RATES[0] * sum(x.multiply_adds for x in self._attention)
        levels: dict[Group, Sequence[Level]] = {
            group: [
                Level(
                    scale * sum(error.get(x, 0) for x in group),
                    sum((1 - share) * cost[x][0] / time + share * cost[x][1] / size for x in group),
                )
                for error, cost in zip(errors, table, strict=True)
            ]
            for group in grouped(layers)
        }
        for span, error in spans.items():
            work = (1 - share) * sum(x.multiply_adds for x in span) / time
            levels[span] = [*map(Level, (error, 0), (work * rate for rate in ATTENTION_RATES))]
        return levels

    def _differs(self, layer: Layer, level: int) -> bool:
        """Whether a scheme does anything to a layer that the one before it does not."""
        precision = self._schemes[level].precision_of(layer)
        # A table follows any product that shares its weights, which would else be stored twice.
        follows = self._by_size or layer.tie in self._context.matrices
        return precision == "int8 dynamic" or (follows and layer.kind == "table")

    def _repaired(
        self, first: Trial, levels: Mapping[Group, Sequence[Level]], repairs: Sequence[Repair]
    ) -> Trial:
        """Find how many of the repairs are needed. Estimates choose the counts to try."""
        left = sum(choices[0].error for choices in levels.values())
        errors = list(itertools.accumulate((-x.error for x in repairs), initial=left))
        costs = list(itertools.accumulate((max(x.cost, 0) for x in repairs), initial=0.0))
        min_count = sum(x.worth >= _BARGAIN for x in repairs) if self._eager else 0
        # `low` repairs are too few. `high` are enough, if `best` shows that.
        low, high, best = min_count - 1, len(repairs), None
        count, aim = min_count, 0.9
        if first.budget_used > 1:
            low = max(low, 0)
            count = next((n for n in range(low + 1, high) if errors[n] <= aim), high)
        while True:
            raised = {x: repair.level for repair in repairs[:count] for x in repair.group}
            trial = self._try(raised, "Raising some layers' precision") if count else first
            if trial.budget_used <= 1:
                best, high = trial, count
            elif count == len(repairs):
                raise InvalidValueError(_refusal(trial.outputs, self._yardstick))
            else:
                low, aim = count, aim * (1 if best else 0.8)
            near = len(repairs) > _FEW_REPAIRS and costs[high] - costs[low + 1] <= _CLOSE_ENOUGH
            if best and (high - low <= 1 or near or best.budget_used > 0.85):
                return best
            # Correct the estimates by what was just measured.
            wanted = aim * errors[count] / trial.budget_used if trial.budget_used else math.inf
            margin = (high - low) // 4 if best else 0
            top = high - margin - bool(best)
            count = next((n for n in range(low + 1 + margin, top) if errors[n] <= wanted), top)

    def _build(self, levels: Levels) -> tuple[Model, dict[Layer, Precision]]:
        editor, precisions = Editor(self._context.model), dict[Layer, Precision]()
        for level, scheme in enumerate(self._schemes):
            layers = [x for x in self._layers if self._effective(x, levels.get(x, 0)) == level]
            if layers:
                scheme.apply(editor, layers)
                precisions |= {layer: scheme.precision_of(layer) for layer in layers}
        for attention in self._attention:
            if not levels.get(attention):
                attention.quantize(editor)
        return editor.finish(), precisions

    def _effective(self, layer: Layer, level: int) -> int:
        while 0 < level < len(self._schemes) and not self._differs(layer, level):
            level -= 1
        return level

    def _try(self, levels: Levels, task: str = "Measuring the error") -> Trial:
        model, precisions = self._build(levels)
        if self._yardstick.timed is None and not self._yardstick.samples:
            return Trial(model, precisions, None, [])
        runner = self._yardstick.compiled(model, task)
        in_integers = sum(not levels.get(x) for x in self._attention)
        return Trial(model, precisions, runner, self._yardstick.measure(runner, task), in_integers)


def _refusal(outputs: Sequence[OutputReport], yardstick: Yardstick) -> str:
    limit = yardstick.judge.budget.max_error
    budget = "the default budget" if limit is None else f"max_error={limit:g}"
    worst = max(outputs, key=lambda output: output.budget_used)
    return (
        f"{budget} cannot be met, so nothing was written. With only the least harmful layer "
        f"quantized, the error is still too large in {worst.describe()}. Allow more with "
        "max_error, judge other outputs, or keep the float model"
    )
