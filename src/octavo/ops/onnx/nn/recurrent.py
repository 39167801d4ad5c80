"""RNN, GRU and LSTM: one product for all the inputs, and then a cell in a loop over time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from operator import index
from typing import Any, NamedTuple

import numpy as np

from octavo.errors import InvalidValueError
from octavo.graph.assumptions import require_equal
from octavo.graph.expression import Expr, apply, clip, operand, where
from octavo.graph.nodes import Value
from octavo.ops.core.build import as_value, call, compute, op
from octavo.ops.core.operands import check_choice, common_dtype
from octavo.ops.core.shorthand import (
    WIDE_FLOATS,
    expand,
    move_axis,
    require_rank,
    require_shape,
    transpose,
    widen_value,
    zero_of,
)
from octavo.ops.core.table import composite
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.nn import activations as functions
from octavo.ops.onnx.tensor.gathering import check_index_dtype
from octavo.ops.onnx.tensor.movement import reshaped, sliced

Function = Callable[[Expr], Expr]
Activations = Mapping[str, tuple[Callable[..., Expr], tuple[float, ...]]]

# Each activation, and the defaults of the alpha and beta that it takes.
ACTIVATIONS: Activations = {
    "relu": (functions.relu, ()),
    "tanh": (partial(apply, "tanh"), ()),
    "sigmoid": (functions.sigmoid, ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (functions.leaky_relu, (0.01,)),
    "thresholdedrelu": (functions.thresholded_relu, (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * apply("tanh", beta * x), (1.0, 1.0)),
    "hardsigmoid": (functions.hard_sigmoid, (0.2, 0.5)),
    "elu": (functions.elu, (1.0,)),
    "softsign": (functions.softsign, ()),
    "softplus": (functions.softplus, ()),
}
BACKWARD = {"forward": (0,), "reverse": (1,), "bidirectional": (0, 1)}


class Terms(NamedTuple):
    """What a cell computes from. `inputs` and `recurrent` are by gate, and include their biases."""

    states: Sequence[Expr]
    inputs: Sequence[Expr]
    recurrent: Sequence[Expr]
    peepholes: Sequence[Expr]
    activations: Sequence[Function]
    attributes: Mapping[str, Any]

    def bound(self, x: Expr) -> Expr:
        limit = self.attributes["clip"]
        return x if limit is None else clip(x, -limit, limit)

    def gate(self, number: int, activation: int, peeped: Expr | None = None) -> Expr:
        total = self.inputs[number] + self.recurrent[number]
        if peeped is not None and self.peepholes:
            total += self.peepholes[number] * peeped
        return self.activations[activation](self.bound(total))


class Cell(NamedTuple):
    """`step` gives the new states after each phase of `octavo.Recur`, the output first."""

    ends: tuple[int, ...]
    states: int
    activations: tuple[str, ...]
    step: Callable[[Terms], tuple[Expr, ...]]


def _gru_step(t: Terms) -> tuple[Expr, ...]:
    update, reset, h = t.gate(0, 0), t.gate(1, 0), t.states[0]
    candidate = t.activations[1](t.bound(t.inputs[2] + reset * t.recurrent[2]))
    return ((1 - update) * candidate + update * h,)


def _early_reset_step(t: Terms) -> tuple[Expr, ...]:
    """The reset state is multiplied in a second phase, for which the update gate is kept."""
    h, reset_h, update = t.states
    first = h, t.gate(1, 0) * h, t.gate(0, 0)
    return *first, (1 - update) * t.gate(2, 1) + update * h, reset_h, update


def _lstm_step(t: Terms) -> tuple[Expr, ...]:
    c = t.states[1]
    admit = t.gate(0, 0, c)
    keep = 1 - admit if t.attributes["input_forget"] else t.gate(2, 0, c)
    c = keep * c + admit * t.gate(3, 1)
    return t.gate(1, 0, c) * t.activations[2](c), c


SIMPLE = Cell((1,), 1, ("tanh",), lambda t: (t.gate(0, 0),))
GRU = Cell((3,), 1, ("sigmoid", "tanh"), _gru_step)
EARLY_RESET_GRU = Cell((2, 3), 3, GRU.activations, _early_reset_step)
LSTM = Cell((4,), 2, ("sigmoid", "tanh", "tanh"), _lstm_step)


class Arithmetic:
    """How a layer multiplies, which here is in floats. `vectors` are operands of `recurrent`."""

    activations = ACTIVATIONS
    quantizer: tuple[Expr, ...] = ()

    def projected(self, x: Value, w: Value) -> Value:
        return op.MatMul(x, widen_value(w))

    def stored(self, r: Value) -> Value:
        return widen_value(r)

    def vectors(self) -> list[Value]:
        return []

    def recurrent(self, products: list[Expr], vectors: list[Expr], after: int) -> list[Expr]:
        """Return the real products. The scale and the sum are the operands from `after` on."""
        return products


def _check_shapes(cell: Cell, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> None:
    x, w, r, b, sequence_lens, initial_h, initial_c, p = inputs
    layout, gates = attributes.get("layout", 0), cell.ends[-1]
    check_choice("layout", layout, (0, 1))
    check_choice("direction", attributes["direction"], BACKWARD)
    count, shape = len(BACKWARD[attributes["direction"]]), require_rank(x, 3, "X")
    batch, size = shape[1 - layout], require_rank(r, 3, "R")[2]
    require_equal(attributes["hidden_size"] or size, size, f"hidden_size is not R's {size}")
    state = (batch, count, size) if layout else (count, batch, size)
    for name, value, wanted in (
        ("W", w, (count, gates * size, shape[2])),
        ("R", r, (count, gates * size, size)),
        ("B", b, (count, 2 * gates * size)),
        ("sequence_lens", sequence_lens, (batch,)),
        ("initial_h", initial_h, state),
        ("initial_c", initial_c, state),
        ("P", p, (count, 3 * size)),
    ):
        if value:
            require_shape(value, wanted, name)
    if sequence_lens:
        check_index_dtype(sequence_lens)


def _activations(
    cell: Cell, count: int, attributes: Mapping[str, Any], known: Activations
) -> Iterator[Function]:
    """An activation takes the next alpha and the next beta only if it uses them."""
    names = attributes["activations"] or cell.activations * count
    if len(names) not in (len(cell.activations) * count, len(cell.activations) * 2):
        raise InvalidValueError(f"each direction needs {len(cell.activations)} activations")
    given = {name: iter(attributes[f"activation_{name}"] or ()) for name in ("alpha", "beta")}
    for name in names:
        check_choice("activation", name.lower(), known)
        function, defaults = known[name.lower()]
        pairs = zip(given, defaults, strict=False)
        yield partial(function, **{key: next(given[key], value) for key, value in pairs})


def _expressions(
    cell: Cell, vectors: Sequence[Value], attributes: Mapping[str, Any], arithmetic: Arithmetic
) -> tuple[Expr, ...]:
    """The vectors are the direction's number, the biases, the peepholes and the arithmetic's."""
    count, gates = len(BACKWARD[attributes["direction"]]), cell.ends[-1]
    counts = [cell.states, gates, gates, *(vector.shape[1] for vector in vectors)]
    ends = list(accumulate(map(index, counts), initial=0))
    states, inputs, products, (direction,), biases, peepholes, *own = (
        [operand(i, vectors[0].dtype) for i in range(*span)] for span in pairwise(ends)
    )
    products = arithmetic.recurrent(products, [x for group in own for x in group], ends[-1])
    recurrent = [product + bias for product, bias in zip(products, biases, strict=True)]
    activations = _activations(cell, count, attributes, arithmetic.activations)
    chosen = ([next(activations) for _ in cell.activations] for _ in range(count))
    steps = [cell.step(Terms(states, inputs, recurrent, peepholes, f, attributes)) for f in chosen]
    return tuple(
        a if a is b else where(direction < 1, a, b)
        for a, b in zip(steps[0], steps[-1], strict=True)
    )


def build_layer(
    cell: Cell, arguments: Mapping[str, Any], arithmetic: Arithmetic | None = None
) -> tuple[Value, ...]:
    """Build a layer from its declaration's arguments."""
    names = ("x", "w", "r", "b", "sequence_lens", "initial_h", "initial_c", "p")
    inputs: list[Any] = [arguments.get(name) for name in names]
    _check_shapes(cell, inputs, arguments)
    given, w, r, b, lengths, *initial, p = inputs
    common_dtype(*filter(None, (given, b, *initial, p, *([] if arithmetic else [w, r]))))
    arithmetic = arithmetic or Arithmetic()
    layout, gates = arguments.get("layout", 0), cell.ends[-1]
    x, backward = move_axis(widen_value(given), layout, 0), BACKWARD[arguments["direction"]]
    (steps, batch, width), (count, rows, size) = x.shape, r.shape

    def filled(value: Value | None, *shape: Any) -> Value:
        return reshaped(widen_value(value), shape) if value else expand(zero_of(x.dtype), shape)

    biases = filled(b, count, 2 * gates, size)
    projected = op.Add(
        arithmetic.projected(x, transpose(reshaped(w, (count * rows, width)), (1, 0))),
        reshaped(sliced(biases, 1, 0, gates), (count * rows,)),
    )
    vectors = [
        expand(as_value(np.arange(len(backward), dtype=x.dtype)[:, None, None]), (count, 1, size)),
        sliced(biases, 1, gates, 2 * gates),
        filled(p, count, 3 if p else 0, size),
        *arithmetic.vectors(),
    ]
    states = (
        filled(state and move_axis(state, layout, 0), 1, count, batch, size)
        for state in [*initial, None][: cell.states]
    )
    lengths = lengths or expand(as_value(steps), (batch,))
    y, final = call(
        "octavo.Recur",
        reshaped(projected, (steps, batch, count, gates, size)),
        reshaped(transpose(arithmetic.stored(r), (0, 2, 1)), (count, size, gates, size)),
        op.Concat(*vectors, axis=1),
        op.Concat(*states, axis=0),
        lengths,
        outputs=2,
        backward=backward,
        ends=cell.ends,
        expressions=_expressions(cell, vectors, arguments, arithmetic),
        quantizer=arithmetic.quantizer,
    )
    final = compute(lambda state, n: where(n > 0, state, 0), final, reshaped(lengths, (batch, 1)))
    lasts = (reshaped(sliced(final, 0, i, i + 1), final.shape[1:]) for i in range(cell.states))
    results = (move_axis(v, -2, 0) if layout else v for v in (y, *lasts))
    return tuple(cast_to(result, given.dtype) for result in results)


@composite("RNN", WIDE_FLOATS)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Value, ...]:
    return build_layer(SIMPLE, locals())


@composite("GRU", WIDE_FLOATS)
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Value, ...]:
    return build_layer(GRU if linear_before_reset else EARLY_RESET_GRU, locals())


@composite("LSTM", WIDE_FLOATS)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    *,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> tuple[Value, ...]:
    return build_layer(LSTM, locals())
