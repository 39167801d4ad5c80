"""GridSample, DeformConv and Col2Im, against ONNX Runtime."""

import numpy as np
import pytest
from support.peer import Draw, Free, check

IMAGE = Draw().floats(2, 4, 6, 7)
X = Free(IMAGE, "n _ h w")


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


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_grid_sample_of_a_volume(mode):
    draw = Draw()
    check("GridSample", Free(draw.floats(2, 3, 4, 5, 6)), draw.floats(2, 3, 2, 4, 3), mode=mode)


@pytest.mark.parametrize("size", [[2, 3, 4, 5], [2, 3, 2, 4, 5]])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_affine_grid(size, align_corners):
    theta = Free(Draw().floats(2, len(size) - 2, len(size) - 1))
    check("AffineGrid", theta, np.array(size), align_corners=align_corners)
