"""Einsum, as matrix products of transposed views."""

import re
from collections.abc import Collection, Sequence
from itertools import combinations
from typing import NamedTuple

from octavo.errors import InvalidValueError
from octavo.graph.assumptions import broadcast, require_equal
from octavo.graph.dims import Size, product, typical
from octavo.graph.nodes import Value
from octavo.ops.core.build import op
from octavo.ops.core.operands import ARITHMETIC, common_dtype
from octavo.ops.core.shorthand import transpose, widen_value
from octavo.ops.core.table import composite
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import reshaped

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Labelled(NamedTuple):
    """A tensor with a label for each axis. Those under an ellipsis are numbered from its end."""

    value: Value
    labels: list[str]

    def size(self, label: str) -> Size:
        return self.value.shape[self.labels.index(label)]

    def arranged(self, *groups: Sequence[str]) -> Value:
        """Return the tensor with one axis for each group of labels."""
        ordered = transpose(self.value, [self.labels.index(x) for group in groups for x in group])
        return reshaped(ordered, [product(map(self.size, group)) for group in groups])

    def summed_to(self, needed: Collection[str]) -> "_Labelled":
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        value = op.ReduceSum(self.value, axes, keepdims=0) if axes else self.value
        return _Labelled(value, [label for label in self.labels if label in needed])


@composite("Einsum", ARITHMETIC)
def einsum(*inputs: Value, equation: str) -> Value:
    dtype = common_dtype(*inputs)
    terms, wanted = _parse(equation, [value.ndim for value in inputs])
    operands = [_diagonals(widen_value(x), term) for x, term in zip(inputs, terms, strict=True)]
    sizes: dict[str, Size] = {}
    for value, labels in operands:
        for label, size in zip(labels, value.shape, strict=True):
            (sizes[label],) = broadcast((sizes.get(label, 1),), (size,))
    operands = [_without_stretched_axes(operand, sizes) for operand in operands]

    def needed_after(pair: tuple[int, int]) -> set[str]:
        return set(wanted).union(*(x.labels for i, x in enumerate(operands) if i not in pair))

    def result_size(pair: tuple[int, int]) -> int:
        kept = {label for i in pair for label in operands[i].labels} & needed_after(pair)
        return typical(product(sizes[label] for label in kept))

    while len(operands) > 1:
        i, j = pair = min(combinations(range(len(operands)), 2), key=result_size)
        operands[i] = _contract(operands[i], operands[j], needed_after(pair))
        del operands[j]
    return cast_to(operands[0].summed_to(wanted).arranged(*([label] for label in wanted)), dtype)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """Return the labels of each input and of the output."""
    problem = f"the equation {equation!r} does not fit inputs of ranks {list(ranks)}"

    def labels(term: str, *, rank: int | None = None, hidden: int = 0) -> list[str]:
        if not (parts := _TERM.fullmatch(term)):
            raise InvalidValueError(f"{term!r} in {equation!r} is not letters and one ellipsis")
        before, ellipsis, after = parts.groups()
        hidden = hidden if rank is None else rank - len(before + after)
        if hidden < 0 or (rank is not None and hidden and not ellipsis):
            raise InvalidValueError(problem)
        return [*before, *(map(str, range(-hidden, 0)) if ellipsis else ()), *after]

    left, arrow, right = equation.replace(" ", "").partition("->")
    require_equal(left.count(",") + 1, len(ranks), problem)
    terms = [labels(term, rank=rank) for term, rank in zip(left.split(","), ranks, strict=True)]
    used = {label for term in terms for label in term}
    if not arrow:
        right = "..." + "".join(sorted(x for x in used if x.isalpha() and left.count(x) == 1))
    wanted = labels(right, hidden=sum(not label.isalpha() for label in used))
    if len(set(wanted) & used) != len(wanted):
        raise InvalidValueError(f"the output of {equation!r} repeats a label or has a new one")
    return terms, wanted


def _diagonals(value: Value, labels: list[str]) -> _Labelled:
    """Replace the axes that share a label by their diagonal."""
    for i, j in combinations(range(len(labels)), 2):
        if labels[i] == labels[j]:
            problem = f"label {labels[i]} has two sizes in shape {list(value.shape)}"
            size = require_equal(value.shape[i], value.shape[j], problem)
            rest = [axis for axis in range(value.ndim) if axis not in (i, j)]
            flat = reshaped(
                transpose(value, [*rest, i, j]), [*(value.shape[a] for a in rest), size * size]
            )
            diagonal = op.Gather(flat, op.Mul(op.Range(0, size, 1), size + 1), axis=-1)
            return _diagonals(diagonal, [labels[axis] for axis in (*rest, i)])
    return _Labelled(value, labels)


def _without_stretched_axes(operand: _Labelled, sizes: dict[str, Size]) -> _Labelled:
    kept = [label for label in operand.labels if operand.size(label) != 1 or sizes[label] == 1]
    return _Labelled(reshaped(operand.value, [sizes[label] for label in kept]), kept)


def _contract(a: _Labelled, b: _Labelled, needed: set[str]) -> _Labelled:
    a, b = a.summed_to({*needed, *b.labels}), b.summed_to({*needed, *a.labels})
    batch = [[x] for x in a.labels if x in b.labels and x in needed]
    depth = [x for x in a.labels if x in b.labels and x not in needed]
    rows = [x for x in a.labels if x not in b.labels]
    columns = [x for x in b.labels if x not in a.labels]
    multiply = op.MatMul if depth else op.Mul
    result = multiply(a.arranged(*batch, rows, depth), b.arranged(*batch, depth, columns))
    leading = [*(label for (label,) in batch), *rows]
    shape = [*map(a.size, leading), *map(b.size, columns)]
    return _Labelled(reshaped(result, shape), leading + columns)
