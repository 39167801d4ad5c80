"""Losses against ONNX Runtime, whose CPU build has no optimizers. The node suite covers those."""

import numpy as np
import pytest
from support.peer import Draw, Free, check

from octavo.errors import InvalidIndexError, InvalidValueError
from octavo.ops.core.build import evaluate

DRAW = Draw()


@pytest.mark.parametrize("name", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("weights", [(), (DRAW.scales(4),)], ids=["plain", "weighted"])
@pytest.mark.parametrize("ignored", [{}, {"ignore_index": 2}], ids=["all", "ignoring"])
def test_losses(name, reduction, weights, ignored):
    scores, labels = DRAW.floats(5, 4, 3), DRAW.integers(0, 4, 5, 3, dtype=np.int64)
    check(name, Free(scores, "n"), Free(labels, "n"), *weights, reduction=reduction, **ignored)


def test_a_label_must_name_a_class():
    with pytest.raises(InvalidIndexError, match="index 4"):
        evaluate("NegativeLogLikelihoodLoss", [DRAW.floats(1, 4), np.int64([4])], {})


def test_an_optimizer_needs_every_kind_of_tensor():
    inputs = [np.float32(0.1), np.int64(0), *[DRAW.floats(2)] * 5]
    with pytest.raises(InvalidValueError, match="groups of 4"):
        evaluate("ai.onnx.preview.training.Adam", inputs, {}, 3)
