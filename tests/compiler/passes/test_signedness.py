import numpy as np
import pytest
from support.fences import fenced
from support.kernels import check
from support.nets import Net, scales, step_kinds, whole_range
from support.targets import EVERY_TARGET

from octavo.engine.diagnostics.checking import check_steps

I8, F32 = np.int8, np.float32


@pytest.mark.parametrize(("dtype", "target"), [(np.int8, "avx512vnni"), (np.uint8, "neondot")])
def test_layers_store_what_the_dot_product_takes_and_are_still_checked_one_by_one(dtype, target):
    rng, net = np.random.default_rng(0), Net()
    y = net.input(whole_range(rng, dtype, 1, 12, 9, 11))
    for _ in range(3):
        weights = whole_range(rng, I8, 12, 12, 3, 3), scales(rng, 12), np.zeros(12, I8)
        y = net.QLinearConv(y, F32(0.02), dtype(5), *weights, F32(0.3), dtype(5), pads=[1] * 4)
    check(net, y, "conv", on=[target])
    with fenced(EVERY_TARGET[target], after=True):
        program = net.program(y)
        assert "elementwise" not in step_kinds(program, net.feeds)[2:]
        agreements = check_steps(program, net.feeds)
    assert [x.faults for x in agreements if x.kind == "conv"] == [0, 0, 0]
