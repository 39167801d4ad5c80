"""A cache that is fed back grows in place, yet no token that was ever returned changes."""

import weakref
from itertools import pairwise

import numpy as np
import pytest
from support.nets import Net, normal

from octavo.errors import ClosedError
from octavo.runtime.executor import Executor
from octavo.runtime.kv_cache import reserving_rows


def decoder(rng, appends):
    net = Net()
    past, new = (
        net.input(normal(rng, 2, 3, 4, 5), "_ _ past"),
        net.input(normal(rng, 2, 3, 1, 5), "_ _ new"),
    )
    start, mask = net.input(np.int32([4, 4])), net.input(np.zeros(5, bool), "length")
    rows = net.Add(new, net.Slice(past, [0], [1], [2]))
    if appends:
        present = net.node("octavo.Append", past, rows, start, net.Shape(mask))
    else:
        present = net.Concat(past, rows, axis=2)
    return net, [present, net.ReduceMin(present, [2]), net.Neg(new)]


@pytest.mark.parametrize("appends", [False, True])
def test_generation_that_branches_pads_and_rewinds(appends):
    rng = np.random.default_rng(0)
    net, outputs = decoder(rng, appends)
    program, history = (
        net.program(*outputs, threads=2),
        [(net.feeds[0], net.feeds[0].copy(), [4, 4])],
    )
    for _ in range(400):
        past, _, counts = history[-1 if rng.random() < 0.95 else rng.integers(len(history))]
        added, held = int(rng.choice([0, 1, 1, 1, 3, 20])), past.shape[2]
        start = np.int32(counts if rng.random() < 0.9 else rng.integers(1, held + 1, size=2))
        length = max(1, start.max() + added + rng.choice([0, 0, 0, 2]))
        feeds = [past, normal(rng, 2, 3, added, 5), start, np.zeros(length, bool)]
        expected, results = net.unfused(outputs, feeds), program.run(feeds)
        for got, want in zip(results, expected, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
        counts = start + added if appends else [held + added] * 2
        history.append((results[0], results[0].copy(), counts))
    for returned, original, counts in history:
        for row, count in enumerate(counts):
            np.testing.assert_array_equal(returned[row, :, :count], original[row, :, :count])
    assert sum(np.shares_memory(a[0], b[0]) for a, b in pairwise(history)) > 250


def test_unequal_lengths_append_in_place_from_the_first_run_if_rows_are_reserved():
    rng = np.random.default_rng(2)
    net, outputs = decoder(rng, appends=True)
    program, pasts = net.program(*outputs), [net.feeds[0]]
    with reserving_rows(104):
        for step in range(100):
            start, mask = np.int32([4, 1]) + step, np.zeros(5 + step, bool)
            feeds = [pasts[-1], normal(rng, 2, 3, 1, 5), start, mask]
            expected, (present, *_) = net.unfused(outputs, feeds)[0], program.run(feeds)
            np.testing.assert_array_equal(present, expected, strict=True)
            pasts.append(present)
    assert np.shares_memory(pasts[1], pasts[-1])


def several_caches(rng, batch):
    """Caches of two types in mixed order. The new rows of one are written by NumPy."""
    net = Net()
    new = net.input(normal(rng, batch, 2, 1, 4), "b")
    pasts = [net.input(normal(rng, batch, 2, 3, width), "b _ past") for width in (4, 8, 4)]
    rows = [net.Neg(new), net.Concat(new, new, axis=3), net.Hardmax(new)]
    presents = [net.Concat(*pair, axis=2) for pair in zip(pasts, rows, strict=True)]
    return net, [presents[0], net.Abs(new), *presents[1:]]


@pytest.mark.parametrize("batch", [0, 2])
def test_several_caches_of_which_some_are_replaced(batch):
    rng = np.random.default_rng(1)
    net, outputs = several_caches(rng, batch)
    program, pasts = net.program(*outputs), net.feeds[1:]
    assert len(program.variants[0].executor.plan.caches) == 3
    for step in range(80):
        if step in (5, 9, 13):
            pasts[step % 3] = pasts[step % 3] + 1
        feeds = [normal(rng, batch, 2, 2, 4)[:, :, ::2], *pasts]
        results = program.run(feeds)
        for got, want in zip(results, net.unfused(outputs, feeds), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
        pasts = [results[0], *results[2:]]
    assert all(map(np.shares_memory, pasts, feeds[1:])) == bool(batch)
    with pytest.raises(ValueError, match="WRITEABLE"):
        pasts[0].flags.writeable = True


def test_a_kept_step_takes_only_what_an_ordinary_run_would(monkeypatch):
    rng, launches, launch = np.random.default_rng(3), [], Executor.launch
    monkeypatch.setattr(Executor, "launch", lambda *x: launches.append(launch(*x)))
    net, outputs = several_caches(rng, 2)
    program, pasts = net.program(*outputs), net.feeds[1:]
    for step in range(60):
        new = normal(rng, 2, 2, 1, 8)[..., ::2]
        if step % 10 == 9:
            wrong = [None, new.tolist(), new.astype(float), new[0], new[:1], new[..., :3]]
            assert program.run_if_planned([wrong[step // 10], *pasts]) is None
        results = program.run([new, *pasts])
        for got, want in zip(results, net.unfused(outputs, [new, *pasts]), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
        pasts = [results[0], *results[2:]]
    assert len(launches) == 2 + 6


def test_a_kept_step_can_be_cancelled_and_does_not_keep_its_program():
    net, outputs = several_caches(np.random.default_rng(4), 2)
    program, feeds = net.program(*outputs), net.feeds
    for step in range(9):
        if step == 4:
            with pytest.raises(ClosedError, match="cancelled"):
                program.run(feeds, cancel=np.int64([1]))
        first, _, *others = program.run(feeds)
        feeds = [feeds[0], first, *others]
    executor = weakref.ref(program.decoding)
    del program
    assert executor() is None
