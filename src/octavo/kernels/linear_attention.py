"""The recurrence of linear attention, with or without a decay and the delta rule.

The columns of a head's state do not depend on each other. So a task keeps a strip of them in its
first-level cache and takes it through every token, and no sum runs across lanes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from octavo.graph.dims import ceil_div
from octavo.jit.builder import Builder, Span
from octavo.jit.indices import is_constant, unravel
from octavo.jit.math import fma
from octavo.jit.memory import Pointer
from octavo.jit.values import F32, LANES, Index, Vec, transpose
from octavo.kernels.access import Access, load_span, store_span
from octavo.runtime.kernel import Job, Kernel, Regions

# Two vectors are four independent chains on AVX2, and leave registers for what is added to them.
_STRIP = 2 * LANES


@dataclass(frozen=True)
class LinearAttention(Kernel):
    """Operands have strides for the batch, tokens, their own heads and features. A state has them
    for the batch, heads, key features and value features.

    A head of the state has `readers` heads of the output. `query_share` of those have one head of
    the query, and `key_share` heads of the state have one of the key. `kept` is the exponential of
    the decay, and `rates` is beta.
    """

    batch: Index
    length: Index
    heads: int
    readers: int
    query_share: int
    key_share: int
    key_size: int
    value_size: int
    scale: float
    query: Access
    key: Access
    value: Access
    kept: Access | None
    rates: Access | None
    past: Access | None
    output: Access
    present: Access

    @property
    def _strips(self) -> int:
        return ceil_div(self.value_size, _STRIP)

    def tasks(self) -> Index:
        return self.batch * self.heads * self._strips

    def cycles(self) -> Index:
        return self.tasks() * (self.length + 2) * self.key_size * (6 + 4 * self.readers)

    def regions(self) -> Regions:
        return {"state": (F32, self.key_size * _STRIP)}

    def emit(self, b: Builder, job: Job) -> None:
        state = job.scratch["state"]
        for task in job.tasks():
            item, head, strip = unravel(task, (self.batch, self.heads, self._strips))
            start = b.index(strip * _STRIP)
            count = (self.value_size - start).at_most(_STRIP) if self.value_size % _STRIP else None
            span = Span(start, _STRIP, count)
            if self.past:
                self._load(b, self.past.within([item, head]), span, state)
            else:
                state.fill(b.constant(0, F32), self.key_size * _STRIP)
            for token in b.range(self.length):
                self._step(b, (item, token), head, span, state)
            self._store(b, state, span, self.present.within([item, head]))

    def _step(
        self, b: Builder, place: Sequence[Index], head: Index, span: Span, state: Pointer
    ) -> None:
        key = self.key.within([*place, head // self.key_share])
        kept = self.kept and self.kept.within([*place, head])
        is_uniform = kept is None or is_constant(kept.strides[0], 0)
        uniform = kept.at()[0] if kept and is_uniform else None

        def rows() -> Iterator[tuple[Index, Vec]]:
            return ((i, (state + i * _STRIP).load(_STRIP)) for i in b.range(self.key_size))

        def emit_output(reader: Index, total: Vec) -> None:
            store_span(self.output.at(*place, reader), 1, span, total * self.scale)

        update = load_span(self.value.at(*place, head), 1, span)
        if self.rates:
            recalled = b.variable(b.constant(0, F32, _STRIP))
            for i, row in rows():
                weight = key.at(i)[0] * kept.at(i)[0] if kept and not is_uniform else key.at(i)[0]
                recalled.value = fma(weight.splat(_STRIP), row, recalled.value)
            decayed = recalled.value if uniform is None else recalled.value * uniform.splat(_STRIP)
            update = (update - decayed) * self.rates.at(*place, head)[0].splat(_STRIP)

        first = head * self.readers
        query = self.query.within([*place, first // self.query_share])
        total = b.variable(b.constant(0, F32, _STRIP))
        for i, row in rows():
            if kept:
                row *= (kept.at(i)[0] if uniform is None else uniform).splat(_STRIP)
            row = fma(key.at(i)[0].splat(_STRIP), update, row)
            (state + i * _STRIP).store(row)
            total.value = fma(query.at(i)[0].splat(_STRIP), row, total.value)
        emit_output(first, total.value)

        for other in b.range(1, self.readers):
            query = self.query.within([*place, (first + other) // self.query_share])
            total.value = b.constant(0, F32, _STRIP)
            for i, row in rows():
                total.value = fma(query.at(i)[0].splat(_STRIP), row, total.value)
            emit_output(first + other, total.value)

    def _squares(self, b: Builder, matrix: Access) -> Iterator[tuple[Index, Index]] | None:
        """Loop over the corners of a strip's squares, if a state can be transposed in those."""
        whole = self.key_size % LANES == 0 and self.value_size % _STRIP == 0
        if not whole or not is_constant(matrix.strides[0], 1):
            return None
        return ((i, j) for j in b.range(0, _STRIP, LANES) for i in b.range(0, self.key_size, LANES))

    def _load(self, b: Builder, past: Access, span: Span, state: Pointer) -> None:
        if squares := self._squares(b, past):
            for i, j in squares:
                columns = [past.at(i, span.start + j + n).load(LANES) for n in range(LANES)]
                for n, row in enumerate(transpose(columns)):
                    (state + ((i + n) * _STRIP + j)).store(row)
            return
        for i in b.range(self.key_size):
            (state + i * _STRIP).store(load_span(past.at(i), past.strides[1], span))

    def _store(self, b: Builder, state: Pointer, span: Span, present: Access) -> None:
        if squares := self._squares(b, present):
            for i, j in squares:
                rows = [(state + ((i + n) * _STRIP + j)).load(LANES) for n in range(LANES)]
                for n, column in enumerate(transpose(rows)):
                    present.at(i, span.start + j + n).store(column)
            return
        for i in b.range(self.key_size):
            store_span(present.at(i), present.strides[1], span, (state + i * _STRIP).load(_STRIP))
