"""What the classical models share: their input, their labels and the transforms of their scores.

The specification says little about models with one score. These follow ONNX Runtime, against
which the converters are tested.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidModelError, InvalidValueError
from octavo.graph.expression import Expr, apply, where
from octavo.graph.nodes import Value
from octavo.ops.core.build import compute, op
from octavo.ops.core.operands import check_choice
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import reshaped

# In the order in which TreeEnsemble numbers them.
POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def samples(x: Value, dtype: Any = np.float32) -> Value:
    """Return the input as [samples, features]. A vector is one sample."""
    if x.ndim not in (1, 2):
        raise InvalidValueError(f"X has shape {list(x.shape)}, but must have 1 or 2 axes")
    return cast_to(x if x.ndim == 2 else reshaped(x, (1, *x.shape)), dtype)


def matrix(numbers: Sequence[float], rows: int, name: str) -> Array:
    """Return an attribute as a float32 matrix of this many rows."""
    if rows < 1 or len(numbers) % rows or not numbers:
        raise InvalidModelError(f"{name} has {len(numbers)} numbers, which do not make {rows} rows")
    return np.array(numbers, np.float32).reshape(rows, -1)


def vector(numbers: Sequence[float], length: int, name: str) -> Array:
    if len(numbers) != length:
        raise InvalidModelError(f"{name} has {len(numbers)} numbers, but must have {length}")
    return np.array(numbers, np.float32)


def class_labels(integers: Sequence[int], strings: Sequence[str]) -> Array:
    if bool(integers) == bool(strings):
        raise InvalidModelError("exactly one attribute must give the class labels")
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def best_label(labels: Array, scores: Value) -> Value:
    return op.Gather(labels, op.ArgMax(scores, axis=1, keepdims=0))


def binary_label(labels: Array, score: Value, threshold: float) -> Value:
    """Choose the second label where a column of scores is above the threshold."""
    chosen = compute(lambda score: (score > threshold).cast(np.int64), score)
    return op.Gather(labels, reshaped(chosen, score.shape[:1]))


def _softmax_of_nonzero(x: Expr) -> Expr:
    powers = where(apply("abs", x) <= 1e-7, 0, apply("exp", x - apply("row_max", x)))
    return powers / apply("row_sum", powers)


def _probit(p: Expr) -> Expr:
    """Winitzki's inverse of erf, within 0.2%, as in ONNX Runtime and ONNX's reference."""
    x, a = 2 * p - 1, 0.147
    logarithm = apply("log", (1 - x) * (1 + x))
    middle = 2 / (math.pi * a) + logarithm / 2
    size = math.sqrt(2) * apply("sqrt", apply("sqrt", middle * middle - logarithm / a) - middle)
    return where(x < 0, -size, size)


_TRANSFORMS: dict[str, Callable[[Value], Value]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": op.Softmax,
    "LOGISTIC": op.Sigmoid,
    "SOFTMAX_ZERO": lambda scores: compute(_softmax_of_nonzero, scores),
    "PROBIT": lambda scores: compute(_probit, scores),
}


def transformed(scores: Value, post_transform: str) -> Value:
    """Apply a transform to each row. Only PROBIT changes a row of one score."""
    check_choice("post_transform", post_transform, POST_TRANSFORMS)
    if scores.shape[1] == 1 and post_transform != "PROBIT":
        return scores
    return _TRANSFORMS[post_transform](scores)


def both_classes(score: Value, post_transform: str, *, is_probability: bool) -> Value:
    """Give the first class the opposite of the second's score. The softmaxes change neither."""
    check_choice("post_transform", post_transform, POST_TRANSFORMS)
    is_probability = post_transform == "PROBIT" or (is_probability and post_transform != "LOGISTIC")
    opposite = compute(lambda score: 1 - score if is_probability else -score, score)
    scores = op.Concat(opposite, score, axis=1)
    return scores if "SOFTMAX" in post_transform else transformed(scores, post_transform)
