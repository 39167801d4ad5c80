"""What the step-by-step check must not count as a fault."""

import numpy as np
from support.nets import Net, normal

from octavo.engine.diagnostics.checking import check_steps


def test_random_draws_are_taken_as_they_come():
    net = Net()
    x = net.input(normal(np.random.default_rng(0), 9, 20))
    y = net.Add(x, net.RandomNormalLike(x))
    (agreement,) = check_steps(net.program(y), net.feeds)
    assert (agreement.value, agreement.faults) == (y.name, 0)


def test_a_widened_float16_has_the_precision_of_float16():
    net = Net()
    x = net.input(normal(np.random.default_rng(1), 500, 384).astype(np.float16))
    y = net.Cast(net.LayerNormalization(x, np.ones(384, np.float16)), to=1)
    (agreement,) = check_steps(net.program(y), net.feeds)
    assert agreement.differing and not agreement.faults


def test_a_dropout_in_training_has_no_one_result():
    net = Net()
    x = net.input(normal(np.random.default_rng(2), 9, 20))
    y = net.Dropout(x, np.float32(0.5), np.True_)
    assert not any(agreement.faults for agreement in check_steps(net.program(y), net.feeds))
