"""Support vector machines, against ONNX Runtime."""

import numpy as np
import pytest
from support.peer import Draw, Free, check

from octavo.errors import InvalidModelError, InvalidValueError
from octavo.ops.core.build import evaluate
from octavo.ops.ml.scores import POST_TRANSFORMS

CLASSIFIER, REGRESSOR = "ai.onnx.ml.SVMClassifier", "ai.onnx.ml.SVMRegressor"
KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")
X = Free(Draw(1).floats(30, 4), "n")


def machine(classes, kernel_type="RBF", *, probabilities=False):
    draw, counts = Draw(classes), [1 + i % 3 for i in range(classes)]
    pairs = classes * (classes - 1) // 2
    platt = {"prob_a": (draw.floats(pairs) - 2).tolist(), "prob_b": draw.floats(pairs).tolist()}
    return {
        "classlabels_ints": list(range(3, 3 + classes)),
        "coefficients": draw.floats((classes - 1) * sum(counts)).tolist(),
        "kernel_params": [0.25, 0.5, 3.0],
        "kernel_type": kernel_type,
        "rho": (draw.floats(pairs) / 4).tolist(),
        "support_vectors": draw.floats(sum(counts) * 4).tolist(),
        "vectors_per_class": counts,
    } | (platt if probabilities else {})


@pytest.mark.parametrize("kernel_type", KERNELS)
@pytest.mark.parametrize("classes", [2, 3, 11])
@pytest.mark.parametrize("probabilities", [False, True])
def test_kernels_votes_and_probabilities(kernel_type, classes, probabilities):
    check(CLASSIFIER, X, **machine(classes, kernel_type, probabilities=probabilities), outputs=2)


@pytest.mark.parametrize("post_transform", POST_TRANSFORMS[1:4])
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("probabilities", [False, True])
def test_transforms(post_transform, classes, probabilities):
    attributes = machine(classes, probabilities=probabilities)
    check(CLASSIFIER, X, **attributes, post_transform=post_transform, outputs=2)


def test_a_classifier_without_support_vectors_is_linear():
    attributes = {"coefficients": Draw().floats(12).tolist(), "rho": [0.5]}
    attributes |= {"classlabels_strings": ["c", "a", "b"], "kernel_params": [0.0] * 3}
    check(CLASSIFIER, X, **attributes, post_transform="SOFTMAX", outputs=2)


def test_near_points_far_from_the_origin_keep_their_distance():
    attributes = machine(3)
    attributes["support_vectors"] = [v + 4000 for v in attributes["support_vectors"]]
    check(CLASSIFIER, Free(X.array + 4000, "n"), **attributes, outputs=2)


@pytest.mark.parametrize("kernel_type", KERNELS)
@pytest.mark.parametrize("one_class", [0, 1])
@pytest.mark.parametrize("supports", [0, 5])
def test_regressor(kernel_type, one_class, supports):
    draw = Draw()
    check(
        *(REGRESSOR, X),
        coefficients=draw.floats(supports or 4).tolist(),
        kernel_params=[0.25, 0.5, 2.0],
        kernel_type=kernel_type,
        n_supports=supports,
        one_class=one_class,
        post_transform="LOGISTIC",
        rho=[0.1],
        support_vectors=draw.floats(20).tolist(),
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rho": [0.0]}, "rho has 1 numbers, but must have 3"),
        ({"prob_a": [1.0] * 3}, "prob_b has 0 numbers"),
        ({"vectors_per_class": [7, -1, 0]}, "vectors_per_class"),
        ({"support_vectors": [0.0] * 18}, "X has 4 features, but must have 3"),
        ({"kernel_type": "CUBIC"}, "kernel_type"),
    ],
)
def test_attributes_that_do_not_fit_are_refused(change, message):
    with pytest.raises((InvalidModelError, InvalidValueError), match=message):
        evaluate(CLASSIFIER, [np.zeros((1, 4), np.float32)], machine(3) | change, 2)
