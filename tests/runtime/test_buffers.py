"""Views against NumPy's, and the arena's sharing of slots."""

import numpy as np
from support.sizes import evaluate

from octavo.graph.dims import symbol
from octavo.runtime.arena import lay_out
from octavo.runtime.buffers import Buffer, View
from octavo.runtime.sizes import SizeCompiler


def positions(view):
    steps = np.array(view.strides, int).reshape(-1, *[1] * len(view.shape))
    return view.address.offset + (np.indices(view.shape) * steps).sum(0)


def test_views_address_what_numpy_does():
    rng, reshapes = np.random.default_rng(0), 0
    for _ in range(500):
        shape = tuple(rng.choice([1, 2, 3, 4, 6], rng.integers(1, 5)).tolist())
        view, array = View.dense(np.dtype("f4"), shape), np.arange(np.prod(shape)).reshape(shape)
        order = rng.permutation(len(shape)).tolist() if rng.random() < 0.5 else range(len(shape))
        view, array = view.transpose(order), array.transpose(order)
        step = int(rng.choice([1, 1, 2, -1]))
        first, array = (len(array) - 1) * (step < 0), array[::step]
        view = view.window(0, first, len(array), step)
        np.testing.assert_array_equal(positions(view), array)
        assert view.is_contiguous() == array.flags.c_contiguous
        wanted = array.reshape(np.gcd(array.size, rng.choice([1, 2, 3, 4])), 1, -1)
        reshaped = view.reshape(wanted.shape)
        assert (reshaped is not None) == np.shares_memory(wanted, array)
        if reshaped:
            reshapes += 1
            np.testing.assert_array_equal(positions(reshaped), wanted)
    assert 100 < reshapes < 450


def test_buffers_that_are_alive_together_never_overlap():
    rng, n = np.random.default_rng(1), symbol("n")
    buffers = [Buffer(int(a) * n + int(b)) for a, b in rng.integers(0, 300, (60, 2))]
    uses = [[buffers[max(0, i - back)] for back in (0, 1, rng.integers(6))] for i in range(60)]
    sizes = SizeCompiler(["n"])
    starts, _, total = lay_out(uses, sizes)
    lengths = {buffer: sizes.index_of(buffer.size) for buffer in buffers}
    for value in (0, 1, 77):
        table = evaluate(sizes.program, value)
        assert table[total] < sum(table[place] for place in lengths.values()) / 2
        for step in range(60):
            before, after = (
                {b for used in part for b in used} for part in (uses[: step + 1], uses[step:])
            )
            end = 0
            for start, length in sorted(
                (table[starts[b]], table[lengths[b]]) for b in before & after
            ):
                assert start >= end and start % 64 == 0
                end = start + length
            assert end <= table[total]
