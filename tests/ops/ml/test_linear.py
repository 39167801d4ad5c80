"""Linear models, against ONNX Runtime."""

import numpy as np
import pytest
from support.peer import Draw, Free, check

from octavo.errors import InvalidModelError
from octavo.ops.core.build import evaluate
from octavo.ops.ml.scores import POST_TRANSFORMS

DRAW = Draw()
X = Free(DRAW.floats(20, 4), "n")


def model(count):
    return {"coefficients": (DRAW.floats(count * 4) / 30).tolist(), "intercepts": [0.5] * count}


@pytest.mark.parametrize("post_transform", POST_TRANSFORMS)
@pytest.mark.parametrize("targets", [1, 3])
def test_regressor(post_transform, targets):
    attributes = model(targets) | {"post_transform": post_transform, "targets": targets}
    check("ai.onnx.ml.LinearRegressor", X, **attributes, tolerance=2e-4)


@pytest.mark.parametrize("post_transform", POST_TRANSFORMS)
@pytest.mark.parametrize(("scores", "labels"), [(1, [5, 7]), (2, [5, 7]), (3, ["c", "a", "b"])])
def test_classifier(post_transform, scores, labels):
    attributes = model(scores) | {"post_transform": post_transform, "multi_class": scores % 2}
    attributes["classlabels_strings" if scores == 3 else "classlabels_ints"] = labels
    expected = None
    if (scores, post_transform) == (1, "PROBIT"):  # ONNX Runtime leaves half of these unwritten.
        label, _ = evaluate("ai.onnx.ml.LinearClassifier", [X.array], attributes, 2)
        del attributes["classlabels_ints"], attributes["multi_class"]
        (score,) = evaluate("ai.onnx.ml.LinearRegressor", [X.array], attributes)
        attributes["classlabels_ints"], expected = labels, [label, np.hstack([-score, score])]
    options = {"outputs": 2, "tolerance": 2e-4, "expected": expected}
    check("ai.onnx.ml.LinearClassifier", X, **attributes, **options)


@pytest.mark.parametrize("x", [np.int64([[1, -2, 3, 0]]), np.float64([1, -2, 3, 0])])
def test_other_dtypes_and_one_sample(x):
    check("ai.onnx.ml.LinearClassifier", Free(x), **model(2), classlabels_ints=[0, 1], outputs=2)


def test_intercepts_must_match_the_classes():
    attributes = model(2) | {"classlabels_ints": [0, 1, 2]}
    with pytest.raises(InvalidModelError, match="2 intercepts for 3 classes"):
        evaluate("ai.onnx.ml.LinearClassifier", [X.array], attributes, 2)
