"""The loop over time that every recurrent operator comes down to."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidIndexError
from octavo.graph.expression import Expr, evaluate
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.table import operator
from octavo.ops.onnx.math.matmul import exact_product
from octavo.ops.onnx.quantization.linear import observe_range


def _rule(x: Value, r: Value, vectors: Value, initial: Value, *_: Value, **__: Any) -> Any:
    y = TensorType(x.dtype, (x.shape[0], *initial.shape[1:]))
    return y, TensorType(x.dtype, initial.shape)


@operator("octavo.Recur", frozenset({"float32", "float64"}), rule=_rule)
def recur(
    x: Array,
    r: Array,
    vectors: Array,
    initial: Array,
    lengths: Array,
    *,
    backward: Sequence[int],
    ends: Sequence[int],
    expressions: Sequence[Expr],
    quantizer: Sequence[Expr] = (),
) -> tuple[Array, Array]:
    """Return the first state at each step, and all the states at the end.

    `x` is `[step, batch, direction, gate, size]`, `r` is `[direction, size, gate, size]`, `vectors`
    is `[direction, vector, size]` and `initial` is `[state, direction, batch, size]`.

    A step has a phase for each of `ends`. Phase `n` multiplies state `n` by the gates of `r` up to
    its end, and then has an expression for every state. The operands of those are the states, the
    gates of `x`, the gates of the product, the vectors, and a scale and a sum.

    If `r` is bytes, `quantizer` gives integers and their scale from a state and its range. The
    product is then int32, and the sum is that of a row's integers. They are a byte less
    its zero point, so none is more than 255 above what minus infinity gives.
    """
    steps, batch, _, gates, size = x.shape
    if (outside := (lengths < 0) | (lengths > steps)).any():
        raise InvalidIndexError(f"sequence_lens has {lengths[outside][0]}, not 0 to {steps}")
    y, final, count = np.zeros((steps, *initial.shape[1:]), x.dtype), initial.copy(), len(initial)
    for direction, (is_backward, states) in enumerate(
        zip(backward, final.swapaxes(0, 1), strict=True)
    ):
        matrix = r[direction].astype(x.dtype).reshape(size, gates * size)
        for t in range(lengths.max(initial=0))[:: -1 if is_backward else 1]:
            running = (t < lengths)[:, None]
            for phase, (first, end) in enumerate(pairwise([0, *ends])):
                source, part = states[phase], matrix[:, first * size : end * size]
                if quantizer:
                    source, scale = evaluate(quantizer, [source, *observe_range(source)])
                    sums, more = exact_product(source, part), [scale, source.sum(1, keepdims=True)]
                else:
                    sums, more = source @ part, []
                products: list[Any] = [None] * gates
                products[first:end] = sums.reshape(batch, end - first, size).swapaxes(0, 1)
                inputs = x[t, :, direction].swapaxes(0, 1)
                operands = [*states.copy(), *inputs, *products, *vectors[direction], *more]
                new = evaluate(expressions[phase * count :][:count], operands)
                for state, value in zip(states, new, strict=True):
                    np.copyto(state, value, where=running)
            np.copyto(y[t, direction], states[0], where=running)
    return y, final
