"""The three tree ensembles, each read into the one form of `forest`."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from octavo.dtypes.elements import FLOATS, NUMBERS, Array
from octavo.errors import InvalidModelError
from octavo.graph.expression import Expr, apply, where
from octavo.graph.nodes import Value
from octavo.ops.core.build import compute, op
from octavo.ops.core.operands import check_choice
from octavo.ops.core.table import composite
from octavo.ops.ml.forest import MEMBER, MODES, NO_VOTE, Branches, Votes, check_range, walk_forest
from octavo.ops.ml.scores import (
    POST_TRANSFORMS,
    best_label,
    binary_label,
    both_classes,
    class_labels,
    samples,
    transformed,
)
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import sliced

# In the order in which TreeEnsemble numbers them.
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_LEAF = len(MODES)
_MODE_NUMBERS = {f"BRANCH_{mode}": i for i, mode in enumerate(MODES[:MEMBER])} | {"LEAF": _LEAF}


@composite("ai.onnx.ml.TreeEnsemble", FLOATS)
def tree_ensemble(
    X: Value,
    *,
    leaf_targetids: Sequence[int],
    leaf_weights: Array,
    nodes_falseleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: Sequence[int],
    nodes_truenodeids: Sequence[int],
    tree_roots: Sequence[int],
    aggregate_function: int = 1,
    membership_values: Array | None = None,
    n_targets: int = 1,
    nodes_hitrates: Array | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    post_transform: int = 0,
) -> Value:
    """`nodes_hitrates` is only a hint about speed, in all three ensembles."""
    attributes, count, leaf_count = locals(), len(nodes_featureids), len(leaf_targetids)
    check_choice("aggregate_function", aggregate_function, range(len(_AGGREGATES)))
    check_choice("post_transform", post_transform, range(len(POST_TRANSFORMS)))

    def children(side: str) -> Array:
        name = f"nodes_{side}nodeids"
        ids = _column(attributes, name, count)
        is_leaf = _column(attributes, f"nodes_{side}leafs", count) != 0
        check_range(ids[is_leaf], leaf_count, name)
        check_range(ids[~is_leaf], count, name)
        return np.where(is_leaf, ~ids, ids)

    branches = Branches(
        check_range(np.array(tree_roots, np.int64), count, "tree_roots"),
        _column(attributes, "nodes_featureids", count),
        _column(attributes, "nodes_modes", count),
        _column(attributes, "nodes_splits", count, np.float64),
        children("true"),
        children("false"),
        _missing_is_true(attributes, count),
        np.array(() if membership_values is None else membership_values, np.float64).ravel(),
    )
    targets = _column(attributes, "leaf_targetids", leaf_count)
    weights = _column(attributes, "leaf_weights", leaf_count, np.float64)
    votes = Votes(leaf_count, n_targets, np.arange(leaf_count), targets, weights)
    x = _samples(X, nodes_splits)
    scores = _aggregated(x, branches, votes, _AGGREGATES[aggregate_function])
    return cast_to(transformed(scores, POST_TRANSFORMS[post_transform]), X.dtype)


@composite("ai.onnx.ml.TreeEnsembleRegressor", NUMBERS)
def tree_ensemble_regressor(
    X: Value,
    *,
    aggregate_function: str = "SUM",
    base_values: Sequence[float] = (),
    base_values_as_tensor: Array | None = None,
    n_targets: int = 1,
    nodes_falsenodeids: Sequence[int] = (),
    nodes_featureids: Sequence[int] = (),
    nodes_hitrates: Sequence[float] = (),
    nodes_hitrates_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_modes: Sequence[str] = (),
    nodes_nodeids: Sequence[int] = (),
    nodes_treeids: Sequence[int] = (),
    nodes_truenodeids: Sequence[int] = (),
    nodes_values: Sequence[float] = (),
    nodes_values_as_tensor: Array | None = None,
    post_transform: str = "NONE",
    target_ids: Sequence[int] = (),
    target_nodeids: Sequence[int] = (),
    target_treeids: Sequence[int] = (),
    target_weights: Sequence[float] = (),
    target_weights_as_tensor: Array | None = None,
) -> Value:
    attributes = locals()
    check_choice("aggregate_function", aggregate_function, _AGGREGATES)
    x, trees = _samples(X, nodes_values_as_tensor), _read_trees(attributes, "target", n_targets)
    scores = _aggregated(x, *trees, aggregate_function)
    if len(_given(attributes, "base_values")):
        scores = op.Add(scores, _column(attributes, "base_values", n_targets, x.dtype))
    return transformed(cast_to(scores, np.float32), post_transform)


@composite("ai.onnx.ml.TreeEnsembleClassifier", NUMBERS)
def tree_ensemble_classifier(
    X: Value,
    *,
    base_values: Sequence[float] = (),
    base_values_as_tensor: Array | None = None,
    class_ids: Sequence[int] = (),
    class_nodeids: Sequence[int] = (),
    class_treeids: Sequence[int] = (),
    class_weights: Sequence[float] = (),
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    nodes_falsenodeids: Sequence[int] = (),
    nodes_featureids: Sequence[int] = (),
    nodes_hitrates: Sequence[float] = (),
    nodes_hitrates_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_modes: Sequence[str] = (),
    nodes_nodeids: Sequence[int] = (),
    nodes_treeids: Sequence[int] = (),
    nodes_truenodeids: Sequence[int] = (),
    nodes_values: Sequence[float] = (),
    nodes_values_as_tensor: Array | None = None,
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    attributes, labels = locals(), class_labels(classlabels_int64s, classlabels_strings)
    x = _samples(X, nodes_values_as_tensor)
    branches, votes = _read_trees(attributes, "class", len(labels))
    given = np.array(_given(attributes, "base_values"), x.dtype)
    if len(given) not in (0, len(labels)) and (len(given), len(labels)) != (1, 2):
        raise InvalidModelError(f"there are {len(given)} base_values for {len(labels)} classes")
    bases = np.full(len(labels), NO_VOTE["SUM"], x.dtype)
    bases[: len(given)] = given + 0.0
    sums = walk_forest(x, branches, votes, "SUM")
    if len(labels) != 2 or len(voted := np.unique(votes.targets)) != 1:
        sums = op.Add(sums, bases)
        label = best_label(labels, compute(_lowest_without_votes, sums))
        scores = cast_to(_without_negative_zeros(sums), np.float32)
        return label, transformed(scores, post_transform)

    # Converters give a binary model one score, the second class's, and mostly call it class 0.
    column, is_probability = int(voted[0]), bool((votes.weights >= 0).all())
    sums = op.Add(sums, np.where(np.arange(2) == column, bases, 0))
    score = sliced(sums, 1, column, column + 1)
    label = binary_label(labels, score, 0.5 if is_probability else 0)
    if column == 1 or len(given) == 2:
        return label, transformed(cast_to(sums, np.float32), post_transform)
    score = cast_to(score, np.float32)
    return label, both_classes(score, post_transform, is_probability=is_probability)


def _lowest_without_votes(total: Expr) -> Expr:
    return where(apply("equal", total, 0) & (1 / total < 0), -np.inf, total)


def _without_negative_zeros(sums: Value) -> Value:
    return compute(lambda total: total + 0.0, sums)


def _samples(x: Value, thresholds: Array | None) -> Value:
    is_wide = x.dtype == np.float64 or (thresholds is not None and thresholds.dtype == np.float64)
    return samples(x, np.float64 if is_wide else np.float32)


def _aggregated(x: Value, branches: Branches, votes: Votes, aggregate: str) -> Value:
    """A target that gets no vote scores 0."""
    if aggregate in ("MIN", "MAX"):
        extremes = walk_forest(x, branches, votes, aggregate)
        return compute(lambda y: where(apply("equal", y, NO_VOTE[aggregate]), 0, y), extremes)
    sums = _without_negative_zeros(walk_forest(x, branches, votes, "SUM"))
    return op.Div(sums, x.dtype.type(len(branches.roots))) if aggregate == "AVERAGE" else sums


def _given(attributes: Mapping[str, Any], name: str) -> Any:
    """Return a list of numbers, which the model may give as a tensor instead."""
    listed, tensor = attributes[name], attributes.get(f"{name}_as_tensor")
    if tensor is not None and len(listed):
        raise InvalidModelError(f"only one of {name} and {name}_as_tensor may be given")
    numbers = listed if tensor is None else tensor
    return numbers.ravel() if isinstance(numbers, np.ndarray) else numbers


def _column(attributes: Mapping[str, Any], name: str, count: int, dtype: Any = np.int64) -> Array:
    numbers = _given(attributes, name)
    if len(numbers) != count:
        raise InvalidModelError(f"{name} has {len(numbers)} entries, but must have {count}")
    return np.array(numbers, dtype)


def _missing_is_true(attributes: Mapping[str, Any], count: int) -> Array:
    name = "nodes_missing_value_tracks_true"
    return _column(attributes, name, count) != 0 if attributes[name] else np.zeros(count, bool)


def _read_trees(attributes: Mapping[str, Any], kind: str, targets: int) -> tuple[Branches, Votes]:
    """Read the older form, in which a node is named by its tree and a number within it."""
    names = attributes["nodes_modes"]
    if not (count := len(names)):
        raise InvalidModelError("the ensemble has no nodes")
    modes = np.fromiter(map(_MODE_NUMBERS.get, names, repeat(-1)), np.int64, count)
    check_choice("a node's mode", names[modes.argmin()], _MODE_NUMBERS)
    trees, ids = (_column(attributes, f"nodes_{part}ids", count) for part in ("tree", "node"))
    is_branch = modes != _LEAF
    numbers = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))
    # NumPy orders complex numbers as pairs, and far faster than it does records.
    order = np.argsort(keys := trees + 1j * ids)
    if (repeated := order[1:][np.diff(keys[order]) == 0]).size:
        raise InvalidModelError(f"tree {trees[repeated[0]]} has node {ids[repeated[0]]} twice")

    def find(trees: Array, ids: Array, name: str) -> Array:
        wanted = trees + 1j * ids
        found = order[np.minimum(np.searchsorted(keys[order], wanted), count - 1)]
        if (absent := np.flatnonzero(keys[found] != wanted)).size:
            tree, node = trees[absent[0]], ids[absent[0]]
            raise InvalidModelError(f"{name} names node {node} of tree {tree}, which has none")
        return numbers[found]

    def of_branches(name: str, dtype: Any = np.int64) -> Array:
        return _column(attributes, name, count, dtype)[is_branch]

    branches = Branches(
        numbers[np.sort(np.unique(trees, return_index=True)[1])],
        of_branches("nodes_featureids"),
        modes[is_branch],
        of_branches("nodes_values", np.float64),
        find(trees[is_branch], of_branches("nodes_truenodeids"), "nodes_truenodeids"),
        find(trees[is_branch], of_branches("nodes_falsenodeids"), "nodes_falsenodeids"),
        _missing_is_true(attributes, count)[is_branch],
        np.empty(0),
    )
    listed = len(attributes[f"{kind}_ids"])
    vote_trees, vote_nodes, vote_targets = (
        _column(attributes, f"{kind}_{part}", listed) for part in ("treeids", "nodeids", "ids")
    )
    voters = find(vote_trees, vote_nodes, f"{kind}_nodeids")
    weights = _column(attributes, f"{kind}_weights", listed, np.float64)
    at_leaf = voters < 0  # Some converters give branches weights too, which no walk ends on.
    leaf_count = count - len(branches.modes)
    votes = Votes(leaf_count, targets, ~voters[at_leaf], vote_targets[at_leaf], weights[at_leaf])
    return branches, votes
