"""Operators on boxes, against ONNX Runtime."""

import numpy as np
import pytest
from support.peer import Draw, Free, check

from octavo.errors import InvalidIndexError
from octavo.ops.core.build import evaluate

IMAGE = Draw().floats(2, 4, 6, 7)
X = Free(IMAGE, "n _ h w")


@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align(mode, coordinates, sampling_ratio):
    rois = np.array([[0, 0, 13, 11], [3, 2, 4, 9], [-6, -5, 20, 6], [5, 5, 5, 5]], np.float32)
    check(
        *("RoiAlign", X, Free(rois, "r"), Free(np.array([1, 0, 1, 0]), "r")),
        **{"mode": mode, "coordinate_transformation_mode": coordinates, "spatial_scale": 0.5},
        **{"output_height": 2, "output_width": 3, "sampling_ratio": sampling_ratio},
    )


def test_a_region_must_name_an_image():
    with pytest.raises(InvalidIndexError, match="batch index"):
        evaluate("RoiAlign", [IMAGE, np.ones((1, 4), np.float32), np.array([-1])], {})


@pytest.mark.parametrize("center_point_box", [0, 1])
def test_non_max_suppression(center_point_box):
    draw = Draw()
    boxes, scores = Free(np.abs(draw.floats(2, 200, 4))), Free(draw.floats(2, 3, 200))
    limits = np.array([20]), np.array([0.3], np.float32), np.array([0.5], np.float32)
    check(
        "NonMaxSuppression", boxes, scores, *limits, center_point_box=center_point_box, typed=False
    )
