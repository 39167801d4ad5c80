"""The step-by-step check must pass right steps and find wrong ones."""

import numpy as np
import pytest
from support.nets import Net, normal, whole_range

from octavo.engine.diagnostics.checking import check_steps

F32, U8 = np.float32, np.uint8


def layers():
    rng, net = np.random.default_rng(0), Net()
    x = net.input(whole_range(rng, U8, 30, 20), "m")
    for depth, columns in ((20, 24), (24, 40)):
        w = net.DequantizeLinear(whole_range(rng, np.int8, depth, columns), F32(0.002))
        y = net.MatMul(net.DequantizeLinear(x, F32(0.03), U8(128)), w)
        x = net.QuantizeLinear(y, F32(0.03), U8(128))
    return net, [net.MatMul(net.DequantizeLinear(x, F32(0.03), U8(128)), normal(rng, 40, 5)), x]


def faulty_steps(net, outputs, step, damage):
    """Damage what one step has written, and return the positions of the steps found faulty."""
    program = net.program(*outputs)
    executor = program.variants[0].executor
    products = [i for i, s in enumerate(executor.plan.steps) if s.summary.kind == "matmul"]

    def walk(*arguments, original=executor.walk):
        for stop in original(*arguments):
            if stop.step == products[step]:
                damage(stop.read(executor.plan.steps[stop.step].summary.results[-1][1]))
            yield stop

    executor.walk = walk
    checked = [step for step in check_steps(program, net.feeds) if step.kind == "matmul"]
    assert len(checked) == 3
    return [number for number, step in enumerate(checked) if step.faults]


def test_right_steps_pass():
    assert faulty_steps(*layers(), 0, lambda _: None) == []


@pytest.mark.parametrize("step", [0, 1])
def test_one_integer_off_by_one_is_blamed_on_its_step_alone(step):
    def damage(result):
        result[3, 5] ^= 1

    assert faulty_steps(*layers(), step, damage) == [step]


@pytest.mark.parametrize("factor", [1.001, np.nan, np.inf])
def test_one_wrong_float_is_found(factor):
    def damage(result):
        result[0, np.abs(result[0]).argmax()] *= factor

    assert faulty_steps(*layers(), 2, damage) == [2]
