"""Trigonometry, powers, remainders and shifts."""

import itertools

import numpy as np
import pytest
from support.kernels import HOST, check
from support.nets import Net, whole_range

TARGETS = (HOST, "generic")
SPECIAL = np.array(
    [0, 1e-45, 1e-20, 0.5, 1, 2, 3, 2.5, 2**24 - 1, 3e38, np.inf, np.nan], np.float32
)
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])


def assert_rounded_from(got, exact):
    with np.errstate(over="ignore"):
        wanted = exact.astype(np.float32)
    np.testing.assert_allclose(got, wanted, 1.2e-7, 1.5e-45)
    numbers = ~np.isnan(wanted)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(wanted[numbers]))
    assert np.mean(got[numbers] != wanted[numbers]) < 0.01


@pytest.mark.parametrize("name", ["Sin", "Cos", "Tan"])
@np.errstate(invalid="ignore")
def test_trigonometry_of_every_size(name):
    rng, net = np.random.default_rng(0), Net()
    anything = rng.integers(0, 2**32, 20_000, np.uint32).view(np.float32)
    near_zeros = (np.arange(1, 50_000) * (np.pi / 2)).astype(np.float32)
    x = np.concatenate([SPECIAL, anything, near_zeros, rng.uniform(-9, 9, 9999).astype(np.float32)])
    y = net.node(name, net.input(x, "n"))
    (got,) = check(net, y, "elementwise", on=TARGETS, tolerance=1e-6)
    assert_rounded_from(got, getattr(np, name.lower())(x.astype(np.float64)))


@np.errstate(all="ignore")
def test_power():
    rng, net = np.random.default_rng(1), Net()
    whole = itertools.product(range(-12, 13), repeat=2)
    spread = np.stack([np.exp(rng.uniform(-80, 80, 9999)), rng.normal(0, 1, 9999)], 1)
    near_one = np.stack([rng.normal(1, 1e-4, 9999), rng.normal(0, 1e5, 9999)], 1)
    pairs = [*itertools.product(SPECIAL, repeat=2), *whole, *spread, *near_one]
    x, y = np.array(pairs, np.float32).T.copy()
    result = net.Pow(net.input(x, "n"), net.input(y, "n"))
    (got,) = check(net, result, "elementwise", on=TARGETS, tolerance=1e-6)
    assert_rounded_from(got, x.astype(np.float64) ** y.astype(np.float64))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
@pytest.mark.parametrize("fmod", [0, 1])
def test_remainder_by_a_constant(dtype, fmod):
    net = Net()
    x = net.input(whole_range(np.random.default_rng(2), dtype, 300), "n")
    check(net, net.Mod(x, np.array(7, dtype), fmod=fmod), "elementwise", on=[HOST])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, np.uint64])
@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
def test_shifts_by_any_count(dtype, direction):
    rng, net = np.random.default_rng(3), Net()
    x, counts = whole_range(rng, dtype, 999), rng.integers(-2, 70, 999).astype(dtype)
    y = net.BitShift(net.input(x, "n"), net.input(counts, "n"), direction=direction)
    check(net, y, "elementwise", on=[HOST])


@pytest.mark.parametrize("name", ["Asin", "Acos", "Atan"])
@np.errstate(invalid="ignore")
def test_inverse_trigonometry(name):
    rng, net = np.random.default_rng(4), Net()
    anything = rng.integers(0, 2**32, 20_000, np.uint32).view(np.float32)
    spread = rng.uniform(-2, 2, 99_999).astype(np.float32)
    near_one = 1 - np.arange(999, dtype=np.float32) * 2**-24
    x = np.concatenate([SPECIAL, anything, near_one, -near_one, spread])
    (got,) = check(
        net, net.node(name, net.input(x, "n")), "elementwise", on=TARGETS, tolerance=1e-6
    )
    exact = getattr(np, name.lower())(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_array_max_ulp(*(y[~np.isnan(exact)] for y in (got, exact)), 4)


@np.errstate(invalid="ignore")
def test_float_remainders_are_exact():
    rng, net = np.random.default_rng(5), Net()
    anything = rng.integers(0, 2**32, (2, 30_000), np.uint32).view(np.float32)
    special = np.array([*itertools.product(SPECIAL, repeat=2)]).T
    x, y = np.concatenate([anything, special, rng.normal(0, [[99], [1]], (2, 999))], 1, dtype="f4")
    check(net, net.Mod(net.input(x, "n"), net.input(y, "n"), fmod=1), "elementwise", on=TARGETS)
