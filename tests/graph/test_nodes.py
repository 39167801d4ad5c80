import numpy as np
import pytest

from octavo.errors import InvalidModelError
from octavo.graph.dims import Undecided
from octavo.graph.nodes import Node, Value, constant, topological_order


def after(*inputs):
    return Node("Add", list(inputs), [Value()]).outputs[0]


def test_producers_come_first_and_once():
    random = np.random.default_rng(0)
    values = [Value()]
    for _ in range(3000):
        values.append(after(values[-1], None, values[random.integers(len(values))]))
    assert topological_order([values[-1], values[5]]) == [value.producer for value in values[1:]]


def test_the_search_stops_at_known_values_and_constants():
    first = after(Value())
    last = after(first)
    assert topological_order([last], {first}) == [last.producer]
    first.load = lambda: np.zeros(1)
    assert topological_order([last]) == [last.producer]
    assert topological_order([last], through_constants=True) == [first.producer, last.producer]


def test_a_cycle_is_refused():
    first = after(Value())
    first.producer.inputs.append(after(first))
    with pytest.raises(InvalidModelError, match="cycle"):
        topological_order([first])


def test_what_is_not_known_is_undecided():
    for name in ("dtype", "shape", "constant"):
        with pytest.raises(Undecided):
            getattr(Value(), name)
    assert constant(np.int32(3)).integers() == [3]
    assert constant([np.zeros(1)]).type is None
