import numpy as np
import pytest
from support.kernels import assert_agrees
from support.nets import Net, normal, scales, step_kinds

IN_ORDER = np.arange(56, dtype=np.int32) // 16


@pytest.mark.parametrize(
    ("groups", "bits", "has_kernel"),
    [
        (IN_ORDER, 4, True),
        (np.random.default_rng(0).permutation(IN_ORDER), 4, True),
        (IN_ORDER[::-1].copy(), 8, True),
        (np.minimum(IN_ORDER, 2), 4, False),
    ],
)
def test_groups_as_large_as_blocks_are_sorted(groups, bits, has_kernel):
    rng, net = np.random.default_rng(0), Net()
    weights, points = (rng.integers(0, 256, (20, n * bits // 2), np.uint8) for n in (16, 1))
    inputs = net.input(normal(rng, 2, 3, 56), "b"), weights, scales(rng, 20, 4), points, groups
    options = {"K": 56, "N": 20, "bits": bits, "block_size": 16, "accuracy_level": 4}
    y = net.node("com.microsoft.MatMulNBits", *inputs, normal(rng, 20), **options)
    program = net.program(y)
    assert ("numpy" not in step_kinds(program, net.feeds)) == has_kernel
    assert_agrees(program.run(net.feeds)[0], net[y], 1e-5)
