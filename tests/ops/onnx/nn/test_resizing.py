"""Resize, against ONNX Runtime."""

import numpy as np
import pytest
from support.peer import Draw, Free, check, expansion

from octavo.errors import InvalidValueError
from octavo.ops.core.build import evaluate
from octavo.ops.onnx.nn.resizing import COORDINATES, ROUNDINGS

IMAGE = Draw().floats(2, 4, 6, 7)
X = Free(IMAGE, "n _ h w")


@pytest.mark.parametrize("factors", [(2, 3), (0.5, 1.25)])
@pytest.mark.parametrize("coordinates", sorted(COORDINATES.keys() - {"tf_crop_and_resize"}))
def test_resize_by_scales(coordinates, factors):
    inputs = X, None, np.array([1, 1, *factors], np.float32)
    options = {"coordinate_transformation_mode": coordinates}
    for rounding in ROUNDINGS:
        check("Resize", *inputs, nearest_mode=rounding, **options)
    if coordinates != "tf_half_pixel_for_nn":
        check("Resize", *inputs, mode="linear", **options)
        check("Resize", *inputs, mode="cubic", exclude_outside=1, **options)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_to_sizes(mode):
    check("Resize", X, None, None, np.array([2, 4, 9, 5]), mode=mode)
    roi = np.array([0, 0, 0.2, -0.1, 1, 1, 1.3, 0.9], np.float32)
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    check("Resize", X, roi, None, np.array([2, 4, 9, 5]), mode=mode, **crop)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing(mode):
    sizes = np.array([2, 4, 2, 3])
    check("Resize", Free(IMAGE), None, None, sizes, mode=mode, antialias=1, exclude_outside=1)


def test_a_length_is_rounded_before_it_is_truncated():
    check("Resize", Free(Draw().floats(10, 10)), None, np.array([0.7, 0.9], np.float32))


def test_whole_nearest_upsampling_only_moves_data():
    inputs = X, None, np.array([1, 1, 2, 2], np.float32)
    assert set(expansion("Resize", inputs, {})) == {"Reshape", "Expand", "octavo.Sizes"}


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64, np.uint64])
def test_resizing_integers(dtype):
    top, scales = np.iinfo(dtype).max, np.array([1.5], np.float32)
    (y,) = evaluate("Resize", [np.array([top - 1, 3], dtype), None, scales], {})
    assert (y.dtype, y.tolist()) == (dtype, [top - 1, top - 1, 3])
    (y,) = evaluate("Resize", [np.array([0, 7], dtype), None, scales * 2], {"mode": "linear"})
    assert (y.dtype, y.tolist()) == (dtype, [0, 0, 2, 5, 7, 7])


def test_resize_needs_scales_or_sizes():
    with pytest.raises(InvalidValueError, match="exactly one"):
        evaluate("Resize", [IMAGE], {})


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing_an_image_of_any_size(mode):
    check(
        "Resize", X, None, None, np.array([2, 4, 2, 9]), mode=mode, antialias=1, exclude_outside=1
    )
