"""The operators of `ai.onnx.ml`, on a table of 30 features."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.operator_cases.case import Case, Fed, Inputs, case

_FEATURES = 30


def _ml(name: str, *inputs: Any, **attributes: Any) -> Case:
    return case(f"ai.onnx.ml.{name}", *inputs, **attributes)


def features(make: Inputs) -> Iterator[Case]:
    rows = make.pick(1, 10_000)
    x, each = make.fed(rows, _FEATURES), make.floats(_FEATURES).tolist()
    codes, keys = Fed(make.integers(0, 120, rows, 1)), list(range(100))
    words, names = Fed(codes.array.astype(str).astype(object)), list(map(str, keys))
    yield _ml("ArrayFeatureExtractor", x, [1, 4, 9, 16, 25])
    yield _ml("Binarizer", x)
    yield _ml("Scaler", x, offset=each, scale=each)
    yield _ml("Normalizer", x, norm="L2")
    yield _ml("Imputer", x, imputed_value_floats=each, replaced_value_float=np.nan)
    yield _ml("FeatureVectorizer", x, x, inputdimensions=[_FEATURES] * 2)
    yield _ml("LabelEncoder", codes, keys_int64s=keys, values_int64s=keys[::-1])
    yield _ml("LabelEncoder/strings", words, keys_strings=names, values_int64s=keys)
    yield _ml("CategoryMapper", words, cats_strings=names, cats_int64s=keys)
    yield _ml("OneHotEncoder", codes, cats_int64s=keys)
    yield _ml("ZipMap", make.fed(rows, 3), classlabels_int64s=[0, 1, 2])


def models(make: Inputs) -> Iterator[Case]:
    def numbers(count: int) -> list[float]:
        return make.floats(count).tolist()

    x, vectors = make.fed(make.pick(1, 1000), _FEATURES), make.pick(30, 600)
    classes = {"classlabels_ints": [0, 1, 2], "outputs": 2}
    linear = {"coefficients": numbers(3 * _FEATURES), "intercepts": numbers(3)}
    yield _ml("LinearRegressor", x, **linear, targets=3)
    yield _ml("LinearClassifier", x, **linear, **classes, post_transform="SOFTMAX")
    svm = {"support_vectors": numbers(vectors * _FEATURES), "kernel_params": [0.03, 0.5, 3.0]}
    single = {"coefficients": numbers(vectors), "n_supports": vectors, "rho": [0.1]}
    yield _ml("SVMRegressor", x, **svm, **single, kernel_type="RBF")
    svm |= {"coefficients": numbers(2 * vectors), "rho": numbers(3), **classes}
    svm |= {"vectors_per_class": [vectors // 3] * 3}
    yield _ml("SVMClassifier", x, **svm, kernel_type="RBF", prob_a=[-1.0] * 3, prob_b=numbers(3))
    yield _ml("SVMClassifier/poly", x, **svm, kernel_type="POLY")

    trees, depth = make.pick((10, 4), (100, 6))
    boosted = _full_trees(make, trees, depth, "target", 1)
    yield _ml("TreeEnsembleRegressor", x, **boosted, n_targets=1)
    yield _ml("TreeEnsembleRegressor/one-row", make.fed(1, _FEATURES), **boosted, n_targets=1)
    forest = _full_trees(make, trees // 2, depth + 3, "class", 3)
    yield _ml("TreeEnsembleClassifier", x, **forest, classlabels_int64s=[0, 1, 2], outputs=2)
    yield _ml("TreeEnsemble", x, **_newer_trees(make, trees, depth))


def _full_trees(make: Inputs, trees: int, depth: int, kind: str, targets: int) -> dict[str, Any]:
    size = 2 ** (depth + 1) - 1
    tree, node = np.divmod(np.arange(trees * size), size)
    is_branch = node < size // 2
    voters = np.flatnonzero(~is_branch).repeat(targets)
    columns = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_featureids": make.integers(0, _FEATURES, len(node)),
        "nodes_modes": np.where(is_branch, "BRANCH_LEQ", "LEAF"),
        "nodes_values": make.floats(len(node), scale=0.7),
        "nodes_truenodeids": (2 * node + 1) * is_branch,
        "nodes_falsenodeids": (2 * node + 2) * is_branch,
        f"{kind}_treeids": tree[voters],
        f"{kind}_nodeids": node[voters],
        f"{kind}_ids": np.arange(len(voters)) % targets,
        f"{kind}_weights": make.uniform(0, 0.1, len(voters)),
    }
    return {name: column.tolist() for name, column in columns.items()}


def _newer_trees(make: Inputs, trees: int, depth: int) -> dict[str, Any]:
    size = 2**depth - 1
    tree, node = np.divmod(np.arange(trees * size), size)
    attributes = {
        "leaf_targetids": [0] * (trees * (size + 1)),
        "leaf_weights": make.floats(trees * (size + 1)),
        "n_targets": 1,
        "nodes_featureids": make.integers(0, _FEATURES, len(node)).tolist(),
        "nodes_modes": np.zeros(len(node), np.uint8),
        "nodes_splits": make.floats(len(node), scale=0.7),
        "tree_roots": list(range(0, len(node), size)),
    }
    for side, child in (("true", 2 * node + 1), ("false", 2 * node + 2)):
        ids = tree * size + child + (child >= size) * (tree - size)
        attributes[f"nodes_{side}leafs"] = (child >= size).astype(int).tolist()
        attributes[f"nodes_{side}nodeids"] = ids.tolist()
    return attributes


def text(make: Inputs) -> Iterator[Case]:
    count = make.pick(8, 2000)
    words = Fed(np.char.add("w", make.integers(0, 500, count).astype(str)).astype(object))
    pool = [f"w{i}" for i in range(400)]
    yield case("StringConcat", words, words)
    yield case("StringSplit", words, delimiter="1", outputs=2)
    yield case("RegexFullMatch", words, pattern=r"w\d*7")
    yield case("StringNormalizer", words, stopwords=pool[:50], is_case_sensitive=1, locale="C")
    grams = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "ngram_counts": [0]}
    yield case(
        "TfIdfVectorizer", words, **grams, mode="TF", ngram_indexes=range(400), pool_strings=pool
    )
