"""Elementwise expressions: one description of arithmetic for NumPy and for generated kernels.

Expressions are interned, so equal ones are the same object and a common subexpression is computed
once. Operands of a primitive have one dtype; a Python number takes that of its neighbour.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from octavo.dtypes.elements import Array, Element
from octavo.errors import InvalidTypeError
from octavo.graph.memoizing import memoized
from octavo.graph.primitives import CONVERSIONS, PREDICATES, PRIMITIVES

Operand: TypeAlias = "Expr | float"


def _binary(op: str, *, reflected: bool = False) -> Callable[[Expr, Operand], Expr]:
    return lambda a, b: apply(op, b, a) if reflected else apply(op, a, b)


class Expr:
    """A primitive applied to arguments, or a leaf: `operand` number `payload`, or a `literal`."""

    __slots__ = ("__weakref__", "arguments", "dtype", "op", "payload")
    __array_ufunc__ = None

    op: str
    dtype: Element
    arguments: tuple[Expr, ...]
    payload: Any

    def __new__(
        cls, op: str, dtype: Element, arguments: tuple[Expr, ...] = (), payload: Any = None
    ) -> Expr:
        key = (op, dtype, arguments, repr(payload))  # The text tells -0.0 from 0.0.
        if (expr := _interned.get(key)) is None:
            expr = super().__new__(cls)
            expr.op, expr.dtype, expr.arguments, expr.payload = op, dtype, arguments, payload
            _interned[key] = expr
        return expr

    def __repr__(self) -> str:
        """List each step once, so that the text is linear in the size of the expression."""
        names = {expr: f"%{i}" for i, expr in enumerate(walk([self]))}
        return "; ".join(
            f"{e.op}.{e.dtype}({','.join(names[a] for a in e.arguments)}|{e.payload})"
            for e in names
        )

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lt__, __gt__ = _binary("less"), _binary("less", reflected=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", reflected=True)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value; use where()")

    def cast(self, dtype: Any) -> Expr:
        return self if self.dtype == dtype else Expr("cast", np.dtype(dtype), (self,))


_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


@memoized
def operand(position: int, dtype: Element) -> Expr:
    return Expr("operand", dtype, (), position)


def literal(value: Any, dtype: Any) -> Expr:
    return Expr("literal", np.dtype(dtype), (), np.asarray(value).astype(dtype).item())


def apply(op: str, *arguments: Operand) -> Expr:
    """Apply a primitive to arguments of one dtype."""
    typed = _of_one_dtype(op, arguments)
    return Expr(op, np.dtype(bool) if op in PREDICATES else typed[0].dtype, typed)


def where(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    typed = _of_one_dtype("where", (chosen, otherwise))
    return Expr("where", typed[0].dtype, (condition, *typed))


def clip(x: Expr, low: Operand, high: Operand) -> Expr:
    return apply("min", apply("max", x, low), high)


def quantize(scaled: Expr, zero_point: Expr, *, fits_int32: bool = False) -> Expr:
    """Round half to even, add the zero point, and saturate to the zero point's integer type.

    A promise that `scaled` is within the range of int32 saves kernels an instruction.
    """
    return Expr("quantize", zero_point.dtype, (scaled, zero_point), fits_int32 or None)


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Return every distinct subexpression, arguments first."""
    roots = list(roots)
    if len(roots) == 1:
        return list(_parts(roots[0]))
    return list(dict.fromkeys(part for root in roots for part in _parts(root)))


@memoized
def _parts(root: Expr) -> tuple[Expr, ...]:
    order: dict[Expr, None] = {}
    stack = [root]
    while stack:
        if waiting := [a for a in reversed(stack[-1].arguments) if a not in order]:
            stack += waiting
        else:
            order[stack.pop()] = None
    return tuple(order)


def transform(roots: Sequence[Expr], change: Callable[[Expr], Expr]) -> list[Expr]:
    """Rebuild expressions from the leaves up, passing each rebuilt part through `change`."""
    new: dict[Expr, Expr] = {}
    for e in walk(roots):
        arguments = tuple([new[a] for a in e.arguments])
        new[e] = change(
            e if arguments == e.arguments else Expr(e.op, e.dtype, arguments, e.payload)
        )
    return [new[root] for root in roots]


def with_operands(roots: Sequence[Expr], operands: Sequence[Expr]) -> list[Expr]:
    """Replace each operand by the expression at its position."""
    return list(_with_operands(tuple(roots), tuple(operands)))


@memoized
def _with_operands(roots: tuple[Expr, ...], operands: tuple[Expr, ...]) -> list[Expr]:
    return transform(roots, lambda e: operands[e.payload] if e.op == "operand" else e)


@memoized
def operands_used(*roots: Expr) -> tuple[int, ...]:
    """Return the positions of the operands that expressions read, in order."""
    return tuple(sorted(part.payload for part in walk(roots) if part.op == "operand"))


def evaluate(roots: Sequence[Expr], operands: Sequence[Array]) -> list[Array]:
    """Compute expressions with NumPy."""
    order = walk(roots)
    last_user = {argument: expr for expr in order for argument in expr.arguments}
    results: dict[Expr, Array] = {}
    with np.errstate(all="ignore"):
        for expr in order:
            arguments = [results[argument] for argument in expr.arguments]
            if expr.op == "operand":
                result = operands[expr.payload]
            elif expr.op == "literal":
                result = expr.payload
            elif expr.op in CONVERSIONS:
                result = CONVERSIONS[expr.op](*arguments, expr.dtype)
            else:
                result = PRIMITIVES[expr.op](*arguments)
            results[expr] = np.asarray(result, expr.dtype)
            for argument in set(expr.arguments).difference(roots):
                if last_user[argument] is expr:
                    del results[argument]
    return [results[root] for root in roots]


def _of_one_dtype(op: str, arguments: Sequence[Operand]) -> tuple[Expr, ...]:
    dtypes = list(dict.fromkeys(a.dtype for a in arguments if isinstance(a, Expr)))
    if len(dtypes) != 1:
        listed = " and ".join(map(str, dtypes))
        raise InvalidTypeError(f"{op} needs operands of one dtype, but they are {listed}")
    return tuple(a if isinstance(a, Expr) else literal(a, dtypes[0]) for a in arguments)
