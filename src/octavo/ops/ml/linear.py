"""Linear models, as a matrix product."""

from collections.abc import Sequence

from octavo.dtypes.elements import NUMBERS
from octavo.errors import InvalidModelError
from octavo.graph.nodes import Value
from octavo.ops.core.build import op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.table import composite
from octavo.ops.ml.scores import (
    best_label,
    binary_label,
    both_classes,
    class_labels,
    matrix,
    samples,
    transformed,
    vector,
)


def linear_scores(
    x: Value, coefficients: Sequence[float], intercepts: Sequence[float], count: int
) -> Value:
    """Return `count` scores for each sample."""
    scores = op.MatMul(samples(x), matrix(coefficients, count, "coefficients").T.copy())
    return op.Add(scores, vector(intercepts, count, "intercepts")) if intercepts else scores


@composite("ai.onnx.ml.LinearRegressor", NUMBERS)
def linear_regressor(
    X: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    return transformed(linear_scores(X, coefficients, intercepts, targets), post_transform)


@composite("ai.onnx.ml.LinearClassifier", NUMBERS)
def linear_classifier(
    X: Value,
    *,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    """`multi_class` says how the model was trained, which `post_transform` already reflects."""
    check_choice("multi_class", multi_class, (0, 1))
    labels = class_labels(classlabels_ints, classlabels_strings)
    count = len(intercepts) or len(labels)
    scores = linear_scores(X, coefficients, intercepts, count)
    if (count, len(labels)) == (1, 2):
        pair = both_classes(scores, post_transform, is_probability=True)
        return binary_label(labels, scores, 0), pair
    if count != len(labels):
        raise InvalidModelError(f"there are {count} intercepts for {len(labels)} classes")
    return best_label(labels, scores), transformed(scores, post_transform)
