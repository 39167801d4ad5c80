"""Random, text, image, classical and delegated operators."""

import numpy as np
import pytest
from support.onnx_text import assert_matches_peer, floats, parse

from octavo.errors import InvalidValueError
from octavo.graph.nodes import constant
from octavo.ops.core.build import evaluate, op

WORDS = np.array([["The", "cat", "sat"]], object)
WHOLE = np.int64([[1, -2, 3], [0, 3, 2**40]])
REAL = floats(2, 3)
TREE = """nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.5, 0.0, 0.0],
    nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0]"""
CLASSES = """class_treeids = [0, 0, 0], class_nodeids = [1, 2, 2], class_ids = [0, 1, 2],
    class_weights = [1.0, 0.25, 0.75], classlabels_int64s = [4, 5, 6]"""
TARGETS = """target_treeids = [0, 0], target_nodeids = [1, 2], target_ids = [0, 0],
    target_weights = [1.5, 2.5], n_targets = 1"""
LINEAR = "coefficients = [1.0, 2.0, 3.0, -1.0, 0.0, 1.0], intercepts = [0.5, 0.0]"


@pytest.mark.parametrize(
    ("x", "outputs", "node"),
    [
        (WHOLE, "y", "Scaler<offset = [1.0], scale = [0.5]>"),
        (REAL, "y", 'Normalizer<norm = "L2">'),
        (REAL, "y", 'Normalizer<norm = "MAX">'),
        (WHOLE, "y", 'Normalizer<norm = "L1">'),
        (REAL, "y", "Binarizer<threshold = 0.1>"),
        (WHOLE, "y", "Imputer<imputed_value_int64s = [7, 8, 9], replaced_value_int64 = 3>"),
        (WHOLE, "y", "FeatureVectorizer<inputdimensions = [4]>"),
        (WHOLE, "y", "LabelEncoder<keys_int64s = [3, 1], values_floats = [0.5, 2.0]>"),
        (WORDS, "y", 'CategoryMapper<cats_int64s = [5], cats_strings = ["cat"]>'),
        (WHOLE, "y", 'CategoryMapper<cats_int64s = [3], cats_strings = ["cat"]>'),
        (WHOLE, "y", "OneHotEncoder<cats_int64s = [3, 0]>"),
        (REAL, "y", 'ZipMap<classlabels_strings = ["a", "b", "c"]>'),
        (REAL, "y", f"LinearRegressor<{LINEAR}, targets = 2>"),
        (REAL, "y, z", f'LinearClassifier<{LINEAR}, classlabels_strings = ["no", "yes"]>'),
        (WHOLE, "y, z", f"TreeEnsembleClassifier<{TREE}, {CLASSES}>"),
        (REAL, "y", f"TreeEnsembleRegressor<{TREE}, {TARGETS}>"),
    ],
    ids=lambda value: value.partition("<")[0] if isinstance(value, str) else "",
)
def test_classical_operators(x, outputs, node):
    kind = {"O": "string", "i": "int64", "f": "float"}[x.dtype.kind]
    text = f"g ({kind}[?, 3] x) => ({outputs}) {{ {outputs} = ai.onnx.ml.{node}(x) }}"
    assert_matches_peer(parse(text), x=x)


@pytest.mark.parametrize(
    "node",
    [
        "DictVectorizer<int64_vocabulary = [2, 5, 0]>",
        "CastMap",
        'CastMap<cast_to = "TO_INT64", map_form = "SPARSE", max_map = 4>',
    ],
)
def test_maps(node):
    model = parse(f"g (map(int64, float) x) => (y) {{ y = ai.onnx.ml.{node}(x) }}")
    assert_matches_peer(model, x={2: 1.5, 0: -3.0})


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_weighted_n_grams(mode):
    text = f"""g (int64[?, ?] x) => (y) {{ y = TfIdfVectorizer<mode = "{mode}",
        min_gram_length = 1, max_gram_length = 2, max_skip_count = 2, ngram_counts = [0, 2],
        pool_int64s = [0, 2, 1, 2, 2, 2], ngram_indexes = [0, 1, 2, 3],
        weights = [0.5, 2.0, 3.0, 4.0]>(x) }}"""
    assert_matches_peer(parse(text), x=np.random.default_rng(0).integers(0, 3, (3, 9)))


def test_string_normalizer():
    attributes = {"stopwords": ("the",), "case_change_action": "UPPER"}
    assert evaluate("StringNormalizer", [WORDS], attributes)[0].tolist() == [["CAT", "SAT"]]


def test_failures_of_other_libraries_become_our_errors():
    with pytest.raises(InvalidValueError, match=r"onnx\.reference"):
        evaluate("RegexFullMatch", [WORDS], {"pattern": "("})
    with pytest.raises(InvalidValueError, match="cannot be decoded"):
        evaluate("ImageDecoder", [np.zeros(20, np.uint8)], {})


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "mean", "deviation"),
    [
        ("RandomNormal", [], {"shape": (9999,), "mean": 2.0, "scale": 0.5}, 2, 0.5),
        ("RandomNormalLike", [np.zeros(9999, np.int8)], {"dtype": 11}, 0, 1),
        ("RandomUniform", [], {"shape": (9999,), "low": -1.0, "high": 2.0}, 0.5, 0.866),
        ("RandomUniformLike", [np.zeros(9999, np.float16)], {}, 0.5, 0.289),
        ("Bernoulli", [np.full(9999, 0.2)], {}, 0.2, 0.4),
        ("Multinomial", [np.float32([[0, -np.inf, 0]])], {"sample_size": 9999}, 1, 1),
    ],
)
def test_distributions(name, inputs, attributes, mean, deviation):
    def draw(**seed):
        return evaluate(name, inputs, attributes | seed)[0]

    drawn = draw(seed=1.5)
    wide = drawn.astype(float)
    np.testing.assert_allclose([wide.mean(), wide.std()], [mean, deviation], atol=0.03)
    np.testing.assert_array_equal(drawn, draw(seed=1.5))
    assert (draw() != draw()).any()
    built = getattr(op, name)(*map(constant, inputs), **attributes)
    assert not built.is_constant
    assert built.type == (drawn.dtype, drawn.shape)


def test_uniform_values_do_not_round_up_to_the_limit():
    attributes = {"shape": (99999,), "dtype": 10, "seed": 0.0}
    assert evaluate("RandomUniform", [], attributes)[0].max() < 1
