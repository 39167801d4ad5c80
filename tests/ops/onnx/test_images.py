import numpy as np
import pytest
from support.peer import Draw, Free, check, expansion

from octavo.errors import InvalidIndexError, InvalidValueError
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


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode, padding_mode, align_corners):
    grid = Free(Draw(1).floats(2, 5, 8, 2) * 1.5, "n rows")
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    check("GridSample", X, grid, tolerance=1e-4, **options)


def test_deformable_convolution():
    draw = Draw()
    offsets, mask = Free(draw.floats(2, 24, 3, 6)), Free(draw.floats(2, 12, 3, 6))
    inputs = Free(IMAGE), draw.floats(6, 2, 3, 2), offsets, draw.floats(6), mask
    check("DeformConv", *inputs, group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 1, 0])


def test_columns_to_image():
    columns = Free(Draw().floats(2, 12, 15), "n")
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    check("Col2Im", columns, np.array([6, 6]), np.array([3, 2]), **window)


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


def test_max_roi_pool():
    rois = np.array([[0, 0, 0, 13, 11], [1, 3, 2, 4, 9], [1, -6, -5, 30, 6]], np.float32)
    check("MaxRoiPool", X, Free(rois, "r"), pooled_shape=[2, 3], spatial_scale=0.5)
