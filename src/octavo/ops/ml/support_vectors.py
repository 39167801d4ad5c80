"""Support vector machines, in libsvm's layout: one classifier for each pair of classes."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from octavo.dtypes.elements import NUMBERS, Array
from octavo.errors import InvalidModelError
from octavo.graph.assumptions import require_equal
from octavo.graph.expression import Expr, apply, clip, where
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.build import call, compute, op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.shorthand import flatten_from
from octavo.ops.core.table import composite, operator
from octavo.ops.ml.linear import linear_scores
from octavo.ops.ml.scores import (
    POST_TRANSFORMS,
    best_label,
    both_classes,
    class_labels,
    matrix,
    samples,
    transformed,
    vector,
)
from octavo.ops.onnx.tensor.movement import reshaped, sliced

# One block-diagonal product serves this many classes: more waste arithmetic, fewer add kernels.
_CLASSES_PER_PRODUCT = 8
# When libsvm stops refining probabilities. Its answers are only this exact, so ours stop there too.
COUPLING_ROUNDS, COUPLING_TOLERANCE = 100, 0.005


def _similarities(x: Value, vectors: Array, kernel_type: str, parameters: Sequence[float]) -> Value:
    """Return the kernel function of each sample and each support vector."""
    check_choice("kernel_type", kernel_type, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    gamma, offset, degree = vector(parameters or (0, 0, 0), 3, "kernel_params")
    x, (count, features) = samples(x), vectors.shape
    require_equal(x.shape[1], features, f"X has {x.shape[1]} features, but must have {features}")
    if kernel_type == "RBF":
        # A matrix product would lose the distance between near points that are far from 0.
        def radial(x: Expr, v: Expr, gamma: Expr) -> Expr:
            return apply("exp", -gamma * apply("row_sum", (x - v) * (x - v)))

        spaced = reshaped(x, (x.shape[0], 1, features))
        return reshaped(compute(radial, spaced, vectors, gamma), (x.shape[0], count))
    products = op.MatMul(x, vectors.T.copy())
    if kernel_type == "LINEAR":
        return products
    shifted = op.Add(op.Mul(products, gamma), offset)
    return op.Pow(shifted, degree) if kernel_type == "POLY" else op.Tanh(shifted)


@composite("ai.onnx.ml.SVMRegressor", NUMBERS)
def svm_regressor(
    X: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Sequence[float] = (),
) -> Value:
    """As in ONNX Runtime, no `post_transform` changes the one score."""
    check_choice("post_transform", post_transform, POST_TRANSFORMS)
    if n_supports:
        vectors = matrix(support_vectors, n_supports, "support_vectors")
        X = _similarities(X, vectors, kernel_type, kernel_params)
    score = linear_scores(X, coefficients, rho[:1], 1)
    return compute(lambda s: 2 * (s > 0).cast(s.dtype) - 1, score) if one_class else score


@composite("ai.onnx.ml.SVMClassifier", NUMBERS)
def svm_classifier(
    X: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Value, Value]:
    labels = class_labels(classlabels_ints, classlabels_strings)
    classes = len(labels)
    if not any(vectors_per_class):
        scores = linear_scores(X, coefficients, [*rho[:1]] * classes, classes)
        return best_label(labels, scores), transformed(scores, post_transform)
    if len(vectors_per_class) != classes or classes < 2 or min(vectors_per_class) < 0:
        raise InvalidModelError("vectors_per_class must have a count for each of 2 or more classes")
    vectors = matrix(support_vectors, sum(vectors_per_class), "support_vectors")
    weights = vector(coefficients, (classes - 1) * len(vectors), "coefficients")
    pairs = classes * (classes - 1) // 2
    offsets = vector(rho, pairs, "rho")
    halves = _sums_by_class(
        _similarities(X, vectors, kernel_type, kernel_params),
        weights.reshape(classes - 1, -1),
        vectors_per_class,
    )
    first, second = np.triu_indices(classes, 1)
    of_first = op.Gather(halves, first * (classes - 1) + second - 1, axis=1)
    of_second = op.Gather(halves, second * (classes - 1) + first, axis=1)
    decisions = op.Sum(of_first, of_second, offsets)

    # For each class and each rival: the pair that they make, and whether the class is its first.
    pair = np.zeros((classes, classes), np.int64)
    pair[first, second] = pair[second, first] = np.arange(pairs)
    leads, is_rival = ~np.tri(classes, dtype=bool), ~np.eye(classes, dtype=bool)

    def votes(decision: Expr, leads: Expr, is_rival: Expr) -> Expr:
        return apply("row_sum", (is_rival & ~((decision > 0) ^ leads)).cast(np.int32))

    tally = compute(votes, op.Gather(decisions, pair, axis=1), leads, is_rival)
    label = best_label(labels, flatten_from(tally, 1))
    if prob_a or prob_b:
        slopes, shifts = vector(prob_a, pairs, "prob_a"), vector(prob_b, pairs, "prob_b")
        chances = op.Gather(compute(_platt_scaled, decisions, slopes, shifts), pair, axis=1)
        wins = compute(
            lambda p, leads, is_rival: where(leads, p, where(is_rival, 1 - p, 0)),
            *(chances, leads, is_rival),
        )
        return label, transformed(call("octavo.CouplePairs", wins), post_transform)
    if classes == 2:
        is_probability = post_transform != "NONE"
        return label, both_classes(decisions, post_transform, is_probability=is_probability)
    return label, transformed(decisions, post_transform)


def _sums_by_class(similarities: Value, weights: Array, counts: Sequence[int]) -> Value:
    """Return, for each class and then each row of `weights`, the sum over that class's vectors."""
    rivals, starts = len(weights), [0, *accumulate(counts)]
    parts = []
    for first in range(0, len(counts), _CLASSES_PER_PRODUCT):
        group = counts[first : first + _CLASSES_PER_PRODUCT]
        start, stop = starts[first], starts[first + len(group)]
        blocks = np.zeros((stop - start, len(group), rivals), np.float32)
        owners = np.repeat(np.arange(len(group)), group)
        blocks[np.arange(stop - start), owners] = weights[:, start:stop].T
        columns = blocks.reshape(stop - start, len(group) * rivals)
        parts.append(op.MatMul(sliced(similarities, 1, start, stop), columns))
    return op.Concat(*parts, axis=1)


def _platt_scaled(decision: Expr, slope: Expr, shift: Expr) -> Expr:
    return clip(1 / (1 + apply("exp", decision * slope + shift)), 1e-7, 1 - 1e-7)


@operator("octavo.CouplePairs", rule=lambda wins: TensorType(wins.dtype, wins.shape[:2]))
def couple_pairs(wins: Array) -> Array:
    """Return class probabilities from `wins[sample, i, j]`, the chance that class i beats class j.

    This is the second method of Wu, Lin and Weng: minimize p·Qp, one coordinate at a time.
    """
    classes = wins.shape[1]
    q = -wins * wins.mT
    q[:, range(classes), range(classes)] = np.square(wins).sum(axis=1)
    p = np.full(wins.shape[:2], 1 / classes, wins.dtype)
    for _ in range(COUPLING_ROUNDS):
        gradient = (q * p[:, None]).sum(axis=2)
        loss = (p * gradient).sum(axis=1, keepdims=True)
        unsettled = np.abs(gradient - loss).max(axis=1) >= COUPLING_TOLERANCE / classes
        if not unsettled.any():
            break
        for i in range(classes):
            slope = (q[:, i] * p).sum(axis=1)
            loss = (p * (q * p[:, None]).sum(axis=2)).sum(axis=1)
            step = np.where(unsettled, (loss - slope) / q[:, i, i], 0)
            p[:, i] += step
            p /= 1 + step[:, None]
    return p
