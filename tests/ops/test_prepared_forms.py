"""Nodes that Python runs in a compiled model, in their prepared forms."""

import numpy as np
import onnx
import onnxruntime
import pytest

import octavo as oc
from octavo.errors import InvalidValueError

HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 4]>'
WORDS = [np.array(words, object) for words in ([["b", "?", "a"]], [["a"], ["a"]], [[]])]
NUMBERS = [np.int64([[7, 3, -1]]), np.int64([[3]])]
CATEGORIES = 'cats_strings = ["a", "b"], cats_int64s = [3, 7]'


def assert_as_in_onnxruntime(graph, *all_feeds):
    model = onnx.parser.parse_model(HEADER + graph).SerializeToString()
    ours, theirs = oc.InferenceSession(model), onnxruntime.InferenceSession(model)
    for feeds in all_feeds:
        (got,), (want,) = ours.run(None, feeds), theirs.run(None, feeds)
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(
    ("source", "result", "node"),
    [
        ("string", "int64", f"CategoryMapper<{CATEGORIES}, default_int64 = 9>"),
        ("int64", "string", f"CategoryMapper<{CATEGORIES}>"),
        ("string", "float", 'OneHotEncoder<cats_strings = ["a", "b"]>'),
        ("string", "float", 'LabelEncoder<keys_strings = ["a", "b"], values_floats = [0.5, 2.0]>'),
        ("string", "string", 'LabelEncoder<keys_strings = ["a"], values_strings = ["z"]>'),
        ("int64", "string", 'LabelEncoder<keys_int64s = [7, 3], values_strings = ["y", "z"]>'),
    ],
)
def test_encoders_of_strings(source, result, node):
    shape = "?, ?, 2" if "OneHot" in node else "?, ?"
    graph = f"g ({source}[?, ?] x) => ({result}[{shape}] y) {{ y = ai.onnx.ml.{node}(x) }}"
    assert_as_in_onnxruntime(graph, *({"x": x} for x in (WORDS if source == "string" else NUMBERS)))


def test_one_string_and_an_unknown_one():
    graph = """g (string x) => (float[1] y) {
        upper = ai.onnx.ml.LabelEncoder<keys_strings = ["a"], values_strings = ["A"]>(x)
        y = ai.onnx.ml.OneHotEncoder<cats_strings = ["A"], zeros = 0>(upper) }"""
    session = oc.InferenceSession(onnx.parser.parse_model(HEADER + graph))
    assert session.run(None, {"x": np.array("a", object)})[0].tolist() == [1]
    with pytest.raises(InvalidValueError, match="_Unused is not one of the categories"):
        session.run(None, {"x": np.array("b", object)})
