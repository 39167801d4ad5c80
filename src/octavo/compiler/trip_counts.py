"""Work out how often a typed Loop runs, also where it is written as `while time < steps`."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from octavo.compiler.rewriting import made_by
from octavo.compiler.scalars import Scalars
from octavo.graph.assumptions import require_at_most
from octavo.graph.dims import Size, Undecided, maximum, minimum, product
from octavo.graph.nodes import Value
from octavo.ops.core.float_sizes import EXACT_LIMIT, is_cast


class TripCount:
    """Each of the `carried` values is given as the body takes it, as it starts, and as the body
    gives it. Counters are compared as floats too, as tf2onnx has them, so they must stay small."""

    def __init__(
        self, scalars: Scalars, counter: Value, carried: Iterable[tuple[Value, Value, Value]]
    ) -> None:
        self._scalars = scalars
        # What each value that rises by one is in the first iteration.
        self._firsts: dict[Value, int] = {counter: 0}
        for before, initial, after in carried:
            if (first := _whole_number(initial)) is not None and _step(after) == (before, 1):
                self._firsts[before] = first
        self._compared: list[int] = []

    def of(self, limit: Value | None, condition: Value | None, again: Value) -> Size:
        """The count may be negative for none."""
        counts = [1 + maximum(repeats, 0) for repeats in self._repeats(again)]
        if limit:
            counts.append(self._known(limit))
        if not counts:
            raise Undecided("the number of iterations")
        count = reduce(minimum, counts)
        for first in self._compared:
            require_at_most(count + first, EXACT_LIMIT, "a counter is too large for float32")
        return count * self._truth(condition) if condition else count

    def _repeats(self, again: Value) -> list[Size]:
        """Return for how many iterations each part of a condition holds, if not for all."""
        if again.is_constant and again.constant.item():
            return []
        if both := made_by(again, "And"):
            return [repeats for part in both.operands for repeats in self._repeats(part)]
        if less := made_by(again, "Less"):
            counter, offset = _step(_uncast(less.operands[0]))
            if counter in self._firsts:
                self._compared.append(first := self._firsts[counter] + offset)
                bound = self._known(less.operands[1])
                return [(min(bound, 2 * EXACT_LIMIT) if isinstance(bound, int) else bound) - first]
        raise Undecided("the number of iterations")

    def _truth(self, condition: Value) -> Size:
        if (known := self._scalars.size_of(condition)) is not None:
            return known
        if both := made_by(condition, "And"):
            return product(map(self._truth, both.operands))
        less = made_by(condition, "Less")
        if less and (first := _whole_number(less.operands[0])) is not None:
            return minimum(maximum(self._known(less.operands[1]) - first, 0), 1)
        raise Undecided("whether the loop starts")

    def _known(self, value: Value) -> Size:
        value = _uncast(value)
        size = _whole_number(value) if value.dtype.kind == "f" else self._scalars.size_of(value)
        if size is None:
            raise Undecided("the number of iterations")
        return size


def _whole_number(value: Value) -> int | None:
    """Return a constant if it is one of the counts that float32 holds exactly."""
    if not value.is_constant or product(value.shape) != 1 or not _holds_counts(value):
        return None
    number = value.constant.item()
    return int(number) if 0 <= number < EXACT_LIMIT and number == int(number) else None


def _holds_counts(value: Value) -> bool:
    return value.dtype.kind in "if" and value.dtype.itemsize >= 4


def _uncast(value: Value) -> Value:
    """Look through a conversion of an integer to a float, which keeps the order of counts."""
    if (cast := value.producer) and is_cast(cast) and not value.is_constant:
        source = cast.operands[0]
        if source.dtype.kind == "i" and value.dtype.kind == "f" and _holds_counts(value):
            return source
    return value


def _step(value: Value) -> tuple[Value, int]:
    """Split a value into another and a count that is added to it."""
    if add := made_by(value, "Add"):
        for base, other in (add.operands, add.operands[::-1]):
            if (step := _whole_number(other)) is not None:
                return base, step
    return value, 0
