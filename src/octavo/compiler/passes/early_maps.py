"""Compute before a movement what follows it, where that can join an earlier step.

A transposed convolution or a pixel shuffle interleaves its pixels before its normalization and its
activation, which would then take a pass over memory of their own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from octavo.compiler.passes.merging import expression_of, is_product, reduces
from octavo.compiler.rewriting import Uses, made_by, permutation_of
from octavo.graph.dims import Dim, Shape, Size, product, typical
from octavo.graph.expression import operands_used
from octavo.graph.nodes import Node, Value
from octavo.ops.core.build import KEPT_ELEMENTS, call
from octavo.ops.core.shorthand import expand, transpose
from octavo.ops.onnx.tensor.movement import reshaped, slice_windows

_MOVES = ("Reshape", "Transpose", "Slice", "Concat")
_MAX_DEPTH = 12


class _Stays(Exception):
    """The Map cannot go back as far as a product or another Map."""


def map_before_moves(node: Node, uses: Uses) -> Value | None:
    """Move a merged Map of one tensor and of constants."""
    if node.op != "octavo.Map" or len(node.outputs) > 1:
        return None
    varying, (result,) = [x for x in node.operands if not x.is_constant], node.outputs
    if len(varying) != 1 or not (move := varying[0].producer) or move.op not in _MOVES:
        return None
    x, expr = varying[0], expression_of(node)
    if reduces(expr) or x.shape != result.shape:
        return None
    position, constants = node.operands.index(x), [c for c in node.operands if c is not x]
    if len(operands_used(expr)) < len(node.operands) or 0 in x.shape:
        return None

    if result.dtype.itemsize > x.dtype.itemsize:
        is_last = uses.readers[result] == [None] and uses.is_private(x)
        return _in_place_of_copy(node, x) if is_last else None

    def mapped(x: Value, constants: Sequence[Value], depth: int) -> Value:
        if x.is_constant or not (move := x.producer) or not uses.is_private(x) or not depth:
            raise _Stays
        if is_product(x) or (move.op == "octavo.Map" and not reduces(expression_of(move))):
            operands = [*constants[:position], x, *constants[position:]]
            return call(node.op, *operands, **node.attributes)
        if move.op not in _MOVES:
            raise _Stays
        constants = [_before(move, c) for c in constants]
        count = len(move.operands) if move.op == "Concat" else 1
        parts = [mapped(part, constants, depth - 1) for part in move.operands[:count]]
        moved = call(move.op, *parts, *move.inputs[count:], **move.attributes)
        if moved.shape != x.shape:
            raise _Stays
        return moved

    try:
        return mapped(x, constants, _MAX_DEPTH)
    except _Stays:
        return None


def _in_place_of_copy(node: Node, x: Value) -> Value | None:
    """Reshaping a transposed value copies it. A Map that writes an output can do that too."""
    if not (move := made_by(x, "Reshape")) or not made_by(source := move.operands[0], "Transpose"):
        return None
    if any(product(c.shape) != 1 for c in node.operands if c is not x):
        return None
    operands = (source if c is x else reshaped(c, ()) for c in node.operands)
    return reshaped(call(node.op, *operands, **node.attributes), x.shape)


def _before(move: Node, constant: Value) -> Value:
    """Return what broadcasts against a movement's input as a constant does against its output."""
    before, after = move.operands[0].shape, move.outputs[0].shape
    if move.op == "Slice" and 4 * typical(product(after)) < 3 * typical(product(before)):
        raise _Stays
    if product(constant.shape) == 1:
        return reshaped(constant, ())
    constant = reshaped(constant, (*[1] * (len(after) - constant.ndim), *constant.shape))
    if move.op == "Transpose":
        order = permutation_of(move)
        return transpose(constant, [order.index(axis) for axis in range(len(order))])
    if move.op == "Reshape":
        return _unreshaped(constant, before, after)
    if move.op == "Concat":
        changed = [move.attributes["axis"]]
    else:
        windows = enumerate(slice_windows(*move.inputs))  # type: ignore[arg-type]
        changed = [i for i, window in windows if window != (0, 1) or before[i] != after[i]]
    if any(constant.shape[axis] != 1 for axis in changed):
        raise _Stays
    return constant


def _unreshaped(constant: Value, before: Shape, after: Shape) -> Value:
    """Where the constant varies along some of the axes that are merged or split, it is repeated
    along the others."""
    repeated: list[Size] = [1] * len(after)
    shape: list[Size] = [1] * len(before)
    for old, new in _matching_axes(before, after):
        if product(constant.shape[new]) != 1:
            if any(isinstance(size, Dim) for size in (*before[old], *after[new])):
                raise _Stays
            repeated[new], shape[old] = after[new], before[old]
    if typical(product(repeated)) > KEPT_ELEMENTS or product(repeated) != product(shape):
        raise _Stays
    return reshaped(expand(constant, repeated), shape)


def _matching_axes(before: Shape, after: Shape) -> Iterator[tuple[slice, slice]]:
    """Divide two shapes into the shortest stretches of axes that have equal sizes."""
    i = j = 0
    for stop in range(1, len(before) + 1):
        ends = (n for n in range(j, len(after) + 1) if product(after[:n]) == product(before[:stop]))
        if (end := next(ends, None)) is not None:
            yield slice(i, stop), slice(j, end)
            i, j = stop, end
    yield slice(i, None), slice(j, None)
