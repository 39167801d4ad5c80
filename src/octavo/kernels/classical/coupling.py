"""Class probabilities from the probabilities of pairs of classes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from octavo.graph.dims import Index
from octavo.jit.builder import Builder
from octavo.jit.values import F32, Vec
from octavo.kernels.access import Access
from octavo.kernels.lines import LineKernel
from octavo.runtime.kernel import Job, Regions


@dataclass(frozen=True)
class CouplePairs(LineKernel):
    """Minimizes p·Qp a coordinate at a time, and keeps the gradient Qp current as it goes."""

    samples: Index
    classes: Index
    rounds: int
    tolerance: float
    wins: Access
    output: Access

    def lines(self) -> tuple[Index, ...]:
        return (self.samples,)

    def line_cycles(self) -> Index:
        return 40 * self.classes * self.classes

    def regions(self) -> Regions:
        return {"q": (F32, self.classes * self.classes), "gradient": (F32, self.classes)}

    def _sum(self, b: Builder, term: Callable[[Index], Vec]) -> Vec:
        total = b.variable(b.constant(0, F32))
        for j in b.range(self.classes):
            total.value += term(j)
        return total.value

    def emit_line(self, b: Builder, job: Job, *line: Index) -> None:
        n, wins, p = self.classes, self.wins.within(line), self.output.at(*line)
        q, gradient, count = job.scratch["q"], job.scratch["gradient"], b.index(n).cast(F32)
        for i in b.range(n):
            for j in b.range(n):
                q[i * n + j] = -wins.at(i, j)[0] * wins.at(j, i)[0]
            q[i * n + i] = self._sum(b, lambda j: wins.at(j, i)[0] * wins.at(j, i)[0])
            p[i] = 1 / count
        rounds = b.variable(0)
        with b.loop() as proceed_if:
            for i in b.range(n):
                gradient[i] = self._sum(b, lambda j: q[i * n + j] * p[j])
            loss = self._sum(b, lambda j: p[j] * gradient[j])
            limit = self.tolerance / count
            unsettled = self._sum(b, lambda j: (abs(gradient[j] - loss) >= limit).cast(F32))
            proceed_if((unsettled > 0) & (rounds.value < self.rounds))
            rounds.value += 1
            for i in b.range(n):
                step = (self._sum(b, lambda j: p[j] * gradient[j]) - gradient[i]) / q[i * n + i]
                p[i] += step
                for j in b.range(n):
                    gradient[j] = (gradient[j] + step * q[i * n + j]) / (1 + step)
                    p[j] /= 1 + step
