"""MaxPool's indices in kernels, among ties, NaN and windows of only padding."""

import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        (np.float32, {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
        (np.float32, {"kernel_shape": [3, 2], "pads": [1, 2, 1, 0], "storage_order": 1}),
        (np.int8, {"kernel_shape": [2, 3], "dilations": [2, 1], "pads": [1] * 4}),
    ],
)
def test_the_first_maximum_of_each_window(dtype, attributes):
    numbers = [-np.inf, np.nan, 0, 1, 1, 2] if dtype is np.float32 else [-128, -128, 0, 5]
    net, x = Net(), np.random.default_rng(0).choice(numbers, (2, 5, 7, 9)).astype(dtype)
    check(net, net.MaxPool(net.input(x, "n _ h"), outputs=2, **attributes), "rows", on=[HOST])
