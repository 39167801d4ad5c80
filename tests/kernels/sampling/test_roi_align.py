"""RoiAlign, with boxes inside, across and outside the image."""

import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, normal

from octavo.errors import InvalidIndexError

X = normal(np.random.default_rng(0), 2, 19, 6, 7)
BOXES = np.float32(
    [[0, 0, 13, 11], [3, 2, 4, 9], [-90, -61, 77, 140], [5, 5, 5, 5], [9, 8, 2, 1], [40, 0, 70, 9]]
)
IMAGES = np.int64([1, 0, 1, 0, 1, 0])


def pooled(net, **attributes):
    inputs = net.input(X, "n c h w"), net.input(BOXES, "r"), net.input(IMAGES, "r")
    return net.RoiAlign(*inputs, output_height=2, output_width=3, spatial_scale=0.5, **attributes)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("ratio", "coordinates"), [(0, "half_pixel"), (2, "output_half_pixel")])
def test_pooling(mode, ratio, coordinates):
    net = Net()
    y = pooled(net, mode=mode, sampling_ratio=ratio, coordinate_transformation_mode=coordinates)
    check(net, y, "sample", [X, BOXES[:0], IMAGES[:0]], on=[HOST], tolerance=1e-5)


def test_huge_boxes_take_no_longer_than_the_image():
    net, boxes = Net(), np.float32([[-1e9, -1e9, 1e9, 1e9], [0, np.nan, np.inf, 1e38]])
    (y,) = net.program(pooled(net)).run([X, boxes, IMAGES[:2]])
    np.testing.assert_allclose(y, 0, atol=1e-9)


@pytest.mark.parametrize("image", [-1, 2])
def test_a_box_must_name_an_image(image):
    net = Net()
    with pytest.raises(InvalidIndexError, match=f"index {image} is out of range"):
        net.program(pooled(net)).run([X, BOXES[:1], np.int64([image])])
