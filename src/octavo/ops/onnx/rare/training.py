"""Losses and optimizers."""

from collections.abc import Callable, Sequence

import numpy as np

from octavo.dtypes.elements import FLOATS, Array
from octavo.errors import InvalidValueError
from octavo.graph.expression import Expr, apply, where
from octavo.graph.nodes import Value
from octavo.ops.core.build import compute, op
from octavo.ops.core.operands import check_choice, widened
from octavo.ops.core.shorthand import require_shape, widen_value
from octavo.ops.core.table import composite, operator
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.gathering import check_index_dtype


@composite("NegativeLogLikelihoodLoss", FLOATS)
def negative_log_likelihood_loss(
    input: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    check_choice("reduction", reduction, ("none", "sum", "mean"))
    if input.ndim < 2:
        raise InvalidValueError(f"the input has shape {list(input.shape)}, with no axis of classes")
    check_index_dtype(target)
    require_shape(target, (input.shape[0], *input.shape[2:]), "the target")
    target = cast_to(target, np.int64)

    def is_ignored(label: Expr) -> Expr:
        return label < label if ignore_index is None else apply("equal", label, ignore_index)

    def unless_ignored(x: Value) -> Value:
        return compute(lambda label, x: where(is_ignored(label), 0, x), target, x)

    classes = unless_ignored(target)
    chosen = op.GatherElements(input, op.Unsqueeze(classes, [1]), axis=1)
    chosen = widen_value(op.Squeeze(chosen, [1]))
    if weight:
        require_shape(weight, input.shape[1:2], "the weight")
    gains = widen_value(op.Gather(weight, classes)) if weight else chosen.dtype.type(1)
    loss = unless_ignored(op.Neg(op.Mul(chosen, gains)))
    if reduction != "none":
        loss = op.ReduceSum(loss, keepdims=0)
    if reduction == "mean":
        loss = op.Div(loss, op.ReduceSum(unless_ignored(gains), keepdims=0))
    return cast_to(loss, input.dtype)


@composite("SoftmaxCrossEntropyLoss", FLOATS)
def softmax_cross_entropy_loss(
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Value, Value]:
    logarithms = op.LogSoftmax(widen_value(scores), axis=1)
    loss = op.NegativeLogLikelihoodLoss(
        logarithms, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return cast_to(loss, scores.dtype), cast_to(logarithms, scores.dtype)


def _update_each(
    inputs: Sequence[Array], kinds: int, update: Callable[..., tuple[Array, ...]]
) -> tuple[Array, ...]:
    """The inputs are all the weights, then all their gradients, then each kind of state."""
    count, rest = divmod(len(inputs), kinds)
    if rest or not count:
        raise InvalidValueError(f"{len(inputs)} tensors do not make groups of {kinds}")
    updated = [
        [y.astype(inputs[i].dtype) for y in update(*map(widened, inputs[i::count]))]
        for i in range(count)
    ]
    return tuple(y for kind in zip(*updated, strict=True) for y in kind)


@operator("ai.onnx.preview.training.Adagrad", FLOATS)
def adagrad(
    R: Array,
    T: Array,
    *inputs: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Array, ...]:
    rate = R.item() / (1 + T.item() * decay_factor)

    def update(x: Array, gradient: Array, squares: Array) -> tuple[Array, ...]:
        gradient = gradient + norm_coefficient * x
        squares = squares + gradient * gradient
        return x - rate * gradient / (np.sqrt(squares) + epsilon), squares

    return _update_each(inputs, 3, update)


@operator("ai.onnx.preview.training.Adam", FLOATS)
def adam(
    R: Array,
    T: Array,
    *inputs: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Array, ...]:
    step = T.item()
    rate = R.item() * (np.sqrt(1 - beta**step) / (1 - alpha**step) if step > 0 else 1)

    def update(x: Array, gradient: Array, mean: Array, squares: Array) -> tuple[Array, ...]:
        gradient = gradient + norm_coefficient * x
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        moved = x - rate * mean / (np.sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * moved, mean, squares

    return _update_each(inputs, 4, update)


@operator("ai.onnx.preview.training.Momentum", FLOATS)
def momentum(
    R: Array,
    T: Array,
    *inputs: Array,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> tuple[Array, ...]:
    check_choice("mode", mode, ("standard", "nesterov"))

    def update(x: Array, gradient: Array, velocity: Array) -> tuple[Array, ...]:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + (beta if T.item() > 0 else 1) * gradient
        direction = velocity if mode == "standard" else gradient + alpha * velocity
        return x - R.item() * direction, velocity

    return _update_each(inputs, 3, update)
