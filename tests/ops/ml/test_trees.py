"""Tree ensembles, against ONNX Runtime."""

import numpy as np
import pytest
from support.forests import RULES, random_ensemble, random_trees, tree_inputs
from support.peer import Free, check, run_peer

from octavo.errors import InvalidModelError, InvalidValueError
from octavo.ops.core.build import evaluate
from octavo.ops.ml.scores import POST_TRANSFORMS

REGRESSOR, CLASSIFIER = (f"ai.onnx.ml.TreeEnsemble{kind}" for kind in ("Regressor", "Classifier"))
X = Free(tree_inputs(60), "n")
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}
SIDES = np.float32([[-1], [1]])


def votes(kind, nodes, ids, weights):
    parts = {"treeids": [0] * len(nodes), "nodeids": nodes, "ids": ids, "weights": weights}
    return {f"{kind}_{name}": part for name, part in parts.items()}


@pytest.mark.parametrize("rules", [*([rule] for rule in RULES), RULES], ids="+".join)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_comparisons_with_ties_infinities_and_missing_values(rules, dtype):
    trees = random_trees("target", 1, rules=rules)
    check(REGRESSOR, Free(X.array.astype(dtype), "n"), **trees, n_targets=1)


@pytest.mark.parametrize("post_transform", POST_TRANSFORMS)
@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize(("targets", "votes"), [(1, 1), (4, 1), (4, 4)])
def test_aggregates_and_transforms(post_transform, aggregate, targets, votes):
    check(
        *(REGRESSOR, X),
        **random_trees("target", targets, votes, low=0.01),
        aggregate_function=aggregate,
        # ONNX Runtime drops the base value of a target without votes.
        base_values=[0.01, 0.0, 0.02, 0.03][:targets] if votes == targets else [0.0] * targets,
        n_targets=targets,
        post_transform=post_transform,
    )


@pytest.mark.parametrize("post_transform", POST_TRANSFORMS[:4])
@pytest.mark.parametrize("bases", [{}, {"base_values": [0.1, -0.2, 0.0]}])
@pytest.mark.parametrize("trees", [1, 9])
def test_several_classes(post_transform, bases, trees):
    attributes = random_trees("class", 3, trees=trees) | bases | {"post_transform": post_transform}
    check(CLASSIFIER, X, **attributes, classlabels_strings=["c", "a", "b"], outputs=2)


@pytest.mark.parametrize("post_transform", POST_TRANSFORMS[:4])
@pytest.mark.parametrize("weights", [[0.2, 0.8], [-0.2, 0.3]])
@pytest.mark.parametrize(
    ("voted", "bases"), [(0, None), (0, [0.25]), (0, [0.25, 0.5]), (1, None), (1, [0.25])]
)
def test_two_classes_with_one_score(post_transform, weights, voted, bases):
    attributes = STUMP | votes("class", [1, 2], [voted] * 2, weights)
    attributes |= {"post_transform": post_transform} | ({"base_values": bases} if bases else {})
    check(CLASSIFIER, Free(SIDES, "n"), **attributes, classlabels_int64s=[5, 7], outputs=2)


def test_two_classes_with_two_scores_choose_the_higher():
    """ONNX Runtime gives label 1, which is neither class, wherever the second score is above 0."""
    attributes = STUMP | votes("class", [1, 1, 2, 2], [0, 1, 0, 1], [0.8, 0.2, 0.3, 0.7])
    expected = [np.int64([5, 7]), np.float32([[0.8, 0.2], [0.3, 0.7]])]
    check(CLASSIFIER, SIDES, **attributes, classlabels_int64s=[5, 7], outputs=2, expected=expected)


def test_thresholds_keep_double_precision():
    attributes = STUMP | votes("target", [1, 2], [0, 0], [1.0, 2.0])
    del attributes["nodes_values"]
    x = np.float64([[1], [1 + 2e-12]])
    attributes["nodes_values_as_tensor"] = np.float64([1 + 1e-12, 0, 0])
    check(REGRESSOR, Free(x, "n"), **attributes, n_targets=1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("aggregate", "post_transform"), [(0, 4), (1, 1), (2, 2), (3, 3), (1, 0)])
def test_the_newer_form_with_sets(dtype, aggregate, post_transform):
    whole = np.floor(X.array).astype(dtype)  # ONNX Runtime truncates what it looks for in a set.
    name, inputs = "ai.onnx.ml.TreeEnsemble", [Free(whole, "n")]
    attributes = random_ensemble(dtype) | {"aggregate_function": aggregate}
    # It also swaps the specification's numbers for SOFTMAX and LOGISTIC.
    swapped = {"post_transform": {1: 2, 2: 1}.get(post_transform, post_transform)}
    expected = run_peer(name, inputs, attributes | swapped)
    check(name, *inputs, **attributes, post_transform=post_transform, expected=expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_modes": ["BRANCH_LT", "BRANCH_GT", "LEAF"]}, "cycle"),
        ({"nodes_falsenodeids": [3, 0, 0]}, "node 3 of tree 0"),
        ({"nodes_nodeids": [0, 1, 1]}, "twice"),
        ({"nodes_featureids": [-1, 0, 0]}, "nodes_featureids has -1"),
        ({"nodes_featureids": [1, 0, 0]}, "X has 1 features, but the trees use 2"),
        ({"nodes_values": [0.0]}, "nodes_values has 1 entries"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "mode is 'BRANCH'"),
        ({"target_ids": [0, 1]}, "targets has 1"),
        ({"target_nodeids": [1, 9]}, "node 9"),
        ({"n_targets": 0}, "cannot be 0 targets"),
    ],
)
def test_unsound_trees_are_refused(change, message):
    attributes = STUMP | votes("target", [1, 2], [0, 0], [1.0, 2.0]) | change
    with pytest.raises((InvalidModelError, InvalidValueError), match=message):
        evaluate(REGRESSOR, [SIDES], attributes)


@pytest.mark.parametrize("name", ["tree_roots", "nodes_truenodeids", "leaf_targetids"])
@pytest.mark.parametrize("number", [-1, 10**6])
def test_positions_out_of_range_are_refused(name, number):
    attributes = random_ensemble(np.float32)
    attributes[name][0] = number
    with pytest.raises(InvalidModelError, match=f"has {number}, but must be from 0"):
        evaluate("ai.onnx.ml.TreeEnsemble", [X.array], attributes)
