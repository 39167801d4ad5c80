"""What quantized models are measured against."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from octavo.errors import OctavoError
from octavo.graph.model import Model
from octavo.quantizer.calibration.samples import Spool, spread
from octavo.quantizer.context import Context
from octavo.quantizer.progress import tracked
from octavo.quantizer.report.findings import OutputReport
from octavo.quantizer.report.judge import Budget, Judge
from octavo.quantizer.running import Feeds, Runner

_EXAMPLES = 4


class Yardstick:
    """The float model's outputs on some samples, and its speed. Without samples, inputs are
    invented to time it on. `runner` has the model as it was read.

    `work` is the multiply-adds of a run on the first sample. If all the samples would take more
    than `max_work`, fewer are used.
    """

    def __init__(
        self,
        context: Context,
        runner: Runner,
        samples: Sequence[Feeds],
        budget: Budget,
        stack: ExitStack,
        max_work: float | None = None,
    ) -> None:
        self._context = context
        self.notes: list[str] = []
        self.timed: Feeds | None = None
        self.seconds: float | None = None
        self.work = max(1, runner.work(samples[0])) if samples else 1
        if max_work:
            samples = spread(samples, max(_EXAMPLES, int(max_work // self.work)))
        self.samples = samples
        task = tracked(samples, len(samples), "Running the float model", context.progress)
        outputs = map(runner, task)
        examples = [x for _, x in zip(range(_EXAMPLES), outputs, strict=False)]
        self.judge = Judge(runner.model, examples, budget)
        self._expected = Spool(stack, map(self.judge.kept, examples))
        del examples
        for one in outputs:
            self._expected.append(self.judge.kept(one))
        try:
            feeds = samples[0] if samples else runner.invent_feeds()
            self.seconds, self.timed = runner.seconds(feeds), feeds
        except OctavoError as error:
            self.notes.append(f"Timing needs samples, because invented inputs failed: {error}")

    def measure(self, runner: Runner, task: str = "Measuring the error") -> list[OutputReport]:
        if not self.samples:
            return []
        pairs = zip(self.samples, self._expected, strict=True)
        task_pairs = tracked(pairs, len(self.samples), task, self._context.progress)
        return self.judge.measure((x, runner(x), expected) for x, expected in task_pairs)

    def compiled(self, model: Model, task: str = "Compiling the quantized model") -> Runner:
        self._context.progress(task, 0, 0)
        return Runner(model, self._context.threads)

    def shapes(self) -> dict[str, list[int]]:
        return {k: list(x.shape) for k, x in (self.timed or {}).items() if hasattr(x, "shape")}
