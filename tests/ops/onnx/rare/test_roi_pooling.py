"""MaxRoiPool, against ONNX Runtime."""

import numpy as np
from support.peer import Draw, Free, check

IMAGE = Draw().floats(2, 4, 6, 7)
X = Free(IMAGE, "n _ h w")


def test_max_roi_pool():
    rois = np.array([[0, 0, 0, 13, 11], [1, 3, 2, 4, 9], [1, -6, -5, 30, 6]], np.float32)
    check("MaxRoiPool", X, Free(rois, "r"), pooled_shape=[2, 3], spatial_scale=0.5)
