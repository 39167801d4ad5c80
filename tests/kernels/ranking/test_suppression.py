"""The search of NonMaxSuppression."""

import numpy as np
import pytest
from support.kernels import check
from support.nets import Net

from octavo.ops.core.staged import carrying_sizes


def detections(dtype, images, classes, count, most):
    """Whole corners and few scores, so that overlaps and ranks tie. Some boxes have no area."""
    rng = np.random.default_rng(count)
    corners = rng.integers(0, 40, (images, count, 2))
    boxes = np.concatenate([corners, corners + rng.integers(-9, 9, corners.shape)], 2).astype(dtype)
    scores = rng.choice([np.nan, -np.inf, *np.linspace(0, 1, 20)], (images, classes, count))
    boxes[0, ::31, 1] = np.nan
    return [boxes, scores.astype(dtype), carrying_sizes([most])]


@pytest.mark.parametrize(("dtype", "centered", "floor"), [("f4", 0, None), ("f8", 1, 0.3)])
def test_suppression(dtype, centered, floor):
    net, names = Net(), ("i n", "i c n", "_ k")
    inputs = map(net.input, detections(dtype, 2, 3, 203, 203), names)
    thresholds = np.array(0.25, dtype), floor and np.array(floor, dtype)
    outputs = net.node("octavo.SuppressBoxes", *inputs, *thresholds, centered=centered, outputs=2)
    check(net, outputs, "rank", detections(dtype, 1, 2, 90, 17), detections(dtype, 1, 1, 1, 1))
