"""Tree ensembles, the coupling of pairs, and the search for keys."""

import numpy as np
import pytest
from support.forests import random_ensemble, random_trees, tree_inputs
from support.kernels import HOST, check
from support.nets import Net

from octavo.errors import InvalidValueError


@pytest.mark.parametrize(
    ("targets", "votes", "aggregate"), [(1, 1, "SUM"), (5, 1, "MIN"), (19, 12, "AVERAGE")]
)
def test_forests(targets, votes, aggregate):
    net, trees = Net(), random_trees("target", targets, votes, trees=19)
    x = net.input(tree_inputs(150), "n")
    attributes = trees | {"n_targets": targets, "aggregate_function": aggregate}
    y = net.node("ai.onnx.ml.TreeEnsembleRegressor", x, **attributes)
    check(net, y, "trees", [tree_inputs(1)], [tree_inputs(0)])


def test_sets_in_double_precision():
    net = Net()
    x = net.Transpose(net.input(tree_inputs(70).T.astype(np.float64, "C"), "_ n"))
    y = net.node("ai.onnx.ml.TreeEnsemble", x, **random_ensemble(np.float64), aggregate_function=3)
    check(net, y, "trees", on=[HOST])


@pytest.mark.parametrize("classes", [2, 7])
def test_coupling(classes):
    net, chances = Net(), np.random.default_rng(0).random((40, classes, classes), np.float32)
    wins = np.triu(chances, 1) + np.tril(1 - chances.mT, -1)
    check(net, net.node("octavo.CouplePairs", net.input(wins, "n")), "rows", tolerance=1e-5)


@pytest.mark.parametrize("keys", [[3.0], [np.nan, 0.0], [5.0, -1.0, np.nan, np.inf, 2.0, 5.0, 0.5]])
def test_keys(keys):
    net, x = Net(), np.float32([-np.inf, -1, -0.0, 0.5, 1, 2, 3, 5, 6, np.inf, np.nan] * 30)
    attributes = {"keys_floats": keys, "values_int64s": list(range(10, 10 + len(keys)))}
    y = net.node("ai.onnx.ml.LabelEncoder", net.input(x, "n"), **attributes)
    check(net, y, "table", on=[HOST])


def test_an_unknown_category_can_be_an_error():
    net = Net()
    y = net.node("ai.onnx.ml.OneHotEncoder", net.input([3, 1]), cats_int64s=[1, 3], zeros=0)
    with pytest.raises(InvalidValueError, match="-2 is not one of the categories"):
        net.program(y).run([np.int64([1, -2])])
