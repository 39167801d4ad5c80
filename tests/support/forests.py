"""Random tree ensembles whose thresholds and inputs often tie, and are often not finite."""

from collections import defaultdict

import numpy as np

RULES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")
FEATURES = 5
_NUMBERS = [-np.inf, -1.0, 0.0, 0.5, 1.0, 2.0, np.inf]


def tree_inputs(count):
    numbers = np.float32([*_NUMBERS, np.nan, -0.0, 0.25, 1e-45])
    return np.random.default_rng(count).choice(numbers, (count, FEATURES))


def random_trees(kind, targets, votes=1, *, rules=RULES, trees=9, low=-0.1):
    """Return the attributes of a regressor (`kind` is "target") or a classifier ("class")."""
    rng, columns = np.random.default_rng(0), defaultdict(list)
    for tree in range(trees):
        size = 2 * int(rng.integers(tree == 0, 8)) + 1
        for node in range(size):
            is_leaf = 2 * node + 1 >= size
            row = {
                "treeids": 3 * tree,
                "nodeids": node,
                "featureids": int(rng.integers(FEATURES)),
                "modes": "LEAF" if is_leaf else f"BRANCH_{rng.choice(rules)}",
                "values": float(rng.choice(_NUMBERS)),
                "truenodeids": 0 if is_leaf else 2 * node + 1,
                "falsenodeids": 0 if is_leaf else 2 * node + 2,
                "missing_value_tracks_true": int(rng.integers(2)),
            }
            for name, entry in row.items():
                columns[f"nodes_{name}"].append(entry)
            for target in rng.permutation(targets)[: votes * is_leaf].tolist():
                vote = (3 * tree, node, target, rng.uniform(low, 0.1))
                for name, entry in zip(("treeids", "nodeids", "ids", "weights"), vote, strict=True):
                    columns[f"{kind}_{name}"].append(entry)
    return dict(columns)


def random_ensemble(dtype, trees=5, targets=3):
    """Return the attributes of a TreeEnsemble of full trees, with seven branches each."""
    rng, branches = np.random.default_rng(0), 7 * trees
    tree, node = np.divmod(np.arange(branches), 7)
    modes = rng.integers(0, len(RULES) + 1, branches).astype(np.uint8)
    sets = [[*rng.permutation([-1, 0, 1, 2, 40])[:3], np.nan] for _ in range((modes == 6).sum())]
    attributes = {
        "leaf_targetids": rng.integers(0, targets, 8 * trees).tolist(),
        "leaf_weights": rng.uniform(0.01, 0.1, 8 * trees).astype(dtype),
        "membership_values": np.array(sets, dtype).ravel(),
        "n_targets": targets,
        "nodes_featureids": rng.integers(0, FEATURES, branches).tolist(),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, branches).tolist(),
        "nodes_modes": modes,
        "nodes_splits": rng.choice(_NUMBERS, branches).astype(dtype),
        "tree_roots": list(range(0, branches, 7)),
    }
    for side, child in (("true", 2 * node + 1), ("false", 2 * node + 2)):
        attributes[f"nodes_{side}leafs"] = (child >= 7).astype(int).tolist()
        ids = np.where(child >= 7, 8 * tree + child - 7, 7 * tree + child)
        attributes[f"nodes_{side}nodeids"] = ids.tolist()
    return attributes
