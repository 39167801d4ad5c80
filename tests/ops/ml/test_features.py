"""Features, categories and maps, against ONNX Runtime."""

import numpy as np
import pytest
from support.onnx_text import assert_matches_peer, floats, parse

from octavo.errors import InvalidIndexError, InvalidValueError
from octavo.ops.core.build import evaluate

WORDS = np.array([["The", "cat", "sat"]], object)
WHOLE = np.int64([[1, -2, 3], [0, 3, 2**40]])
REAL = floats(2, 3)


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
        (WORDS, "y", 'OneHotEncoder<cats_strings = ["sat", "The"]>'),
        (REAL, "y", 'ZipMap<classlabels_strings = ["a", "b", "c"]>'),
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


def test_an_unknown_category_can_be_an_error():
    with pytest.raises(InvalidValueError, match="-2 is not one of the categories"):
        evaluate("ai.onnx.ml.OneHotEncoder", [WHOLE], {"cats_int64s": (1, 3), "zeros": 0})


def test_a_feature_cannot_be_counted_from_the_end():
    with pytest.raises(InvalidIndexError):
        evaluate("ai.onnx.ml.ArrayFeatureExtractor", [REAL, np.int64([-1])], {})


def test_a_nan_key_matches_nan_and_the_last_of_equal_keys_counts():
    attributes = {"keys_floats": (np.nan, 0.0, 2.0, 2.0), "values_int64s": (4, 5, 6, 7)}
    x = np.float32([-0.0, np.nan, 1, 2, 3])
    assert evaluate("ai.onnx.ml.LabelEncoder", [x], attributes)[0].tolist() == [5, 4, -1, 7, -1]
