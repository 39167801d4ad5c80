import numpy as np
import pytest
from support.symbolic import placeholder

from octavo.errors import (
    DivisionByZeroError,
    InvalidTypeError,
    InvalidValueError,
    UnsupportedError,
)
from octavo.graph.nodes import Graph, Node, Value, constant
from octavo.ops.core import build
from octavo.ops.core.build import KEPT_ELEMENTS, compute, evaluate, expand, op
from octavo.ops.core.interpreter import compute_values, interpret


@pytest.fixture
def evaluated(monkeypatch):
    """The names of the operators that folding computes."""
    names = []

    def counting(name, *arguments):
        names.append(name)
        return evaluate(name, *arguments)

    monkeypatch.setattr(build, "evaluate", counting)
    return names


def test_small_constants_fold_at_once(evaluated):
    total = op.Add(np.int8([100]), np.int8([100]))
    assert total.constant.tolist() == total.constant.tolist() == [-56]
    assert evaluated == ["Add"]


def test_large_constants_fold_on_use_and_share_their_steps(evaluated):
    value = constant(np.ones(KEPT_ELEMENTS + 1, np.int8))
    for _ in range(1200):
        value = op.Max(value, value)
    assert value.is_constant and not evaluated
    assert value.constant.all()
    assert len(evaluated) == 1200


def test_a_composite_on_large_arrays_runs_each_step_once(evaluated):
    (result,) = evaluate("ReduceLogSumExp", [np.zeros((2, KEPT_ELEMENTS), np.float32)], {})
    np.testing.assert_allclose(result, [[np.log(2 * KEPT_ELEMENTS)]], rtol=1e-6)
    assert len(evaluated) == len(set(evaluated))


def test_random_operators_are_not_folded():
    output = op.Dropout(np.ones(200, np.float32), np.float32(0.5), np.True_)
    assert not output.is_constant
    first, second = (compute_values([output], {})[0] for _ in range(2))
    assert set(first) == {0, 2} and (first != second).any()


def test_a_shape_that_depends_on_data_is_found_at_run_time():
    x, shape = placeholder([6]), placeholder([2], np.int64)
    output = op.Flatten(op.Relu(op.Reshape(x, shape)), axis=0)
    assert output.type is None
    (result,) = interpret(Graph([x, shape], [output]), [np.arange(-3, 3, 1, "f"), np.int64([2, 3])])
    assert result.tolist() == [[0, 0, 0, 0, 1, 2]]


def test_narrow_floats_round_once():
    terms = [np.float16([2048]), np.float16([1]), np.float16([1])]
    np.testing.assert_array_equal(evaluate("Sum", terms, {})[0], np.float16([2050]), strict=True)


def test_an_elementwise_node_expands_to_the_same_arithmetic():
    x = placeholder([3])
    gelu = op.Gelu(x)
    (mapped,) = expand(gelu.producer)
    assert (mapped.producer.op, mapped.type) == ("octavo.Map", gelu.type)
    first, second = compute_values([gelu, mapped], {x: np.float32([-1, 0.5, 2])})
    np.testing.assert_array_equal(first, second)


def test_compute_broadcasts_and_types_its_result():
    assert compute(lambda a, b: a < b, placeholder([2, 1]), placeholder([3])).type == (bool, (2, 3))


def test_identity_passes_sequences_and_empty_optionals():
    assert evaluate("Identity", [None], {}) == [None]
    assert evaluate("Identity", [[np.int8([1])]], {}) == [[1]]


def test_bad_uses_are_refused():
    with pytest.raises(UnsupportedError, match="Frobnicate"):
        op.Frobnicate(placeholder([1]))
    with pytest.raises(InvalidTypeError, match="Sqrt does not take int8"):
        op.Sqrt(placeholder([1], np.int8))
    with pytest.raises(InvalidValueError, match=r"\[2\] and \[3\]"):
        op.Add(placeholder([2]), placeholder([3]))


def test_an_error_names_its_node():
    x = Value()
    node = Node("Div", [x, x], [Value()], name="ratio")
    with pytest.raises(DivisionByZeroError, match='Div "ratio"'):
        interpret(Graph([x], node.outputs), [np.int32([0])])


def test_outputs_may_be_inputs_constants_or_used_again():
    x, one = placeholder([1]), constant(np.float32([1]))
    y = op.Add(x, one)
    results = interpret(Graph([x], [x, one, y, op.Mul(y, y), y]), [np.float32([2])])
    assert [result.item() for result in results] == [2, 1, 3, 9, 3]
