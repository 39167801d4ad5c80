"""Work is divided evenly for any number of threads, and the division changes no bit."""

import itertools
import operator

import numpy as np
import pytest
from support.families import FAMILIES
from support.fences import fenced
from support.kernels import assert_same_bits
from support.nets import Net, normal, whole_range

from octavo.graph.dims import FUNCTIONS
from octavo.jit import targets
from octavo.kernels.gemm.blocking import blocking_for
from octavo.kernels.gemm.microkernel import Tile
from octavo.kernels.gemm.microkernels.amx import AmxTile
from octavo.runtime import binding
from octavo.runtime.kernel import even_tasks
from octavo.runtime.sizes import SizeCompiler


def cut(m, n, k, tile, threads, cache=0):
    compiler = SizeCompiler(["thread count", "cache bytes"])
    wanted = list(map(compiler.index_of, vars(blocking_for(1, m, (n,), k, k, 10, tile)).values()))
    sizes = [threads, cache, *compiler.program.initial[2:]]
    for result, name, left, right in compiler.program.operations:
        sizes[result] = (FUNCTIONS.get(name) or getattr(operator, name))(sizes[left], sizes[right])
    return [sizes[index] for index in wanted]


@pytest.mark.parametrize("tile", [Tile(6, 4), Tile(3, 1), AmxTile(32, 4)])
def test_blocks_cover_the_rows_and_fit_their_memory(tile):
    for m, k, threads in itertools.product((0, 13, 102, 1001), (0, 7500), (1, 7, 5000)):
        max_rows, blocks, rows, _, _ = cut(m, 48, k, tile, threads, cache=2**19 + threads)
        assert (blocks - 1) * rows < m <= blocks * rows and rows <= max_rows
        assert rows % tile.row_unit == 0 == max_rows % tile.height


@pytest.mark.parametrize("threads", [2, 6, 16, 64])
@pytest.mark.parametrize(("m", "n", "k"), [(384, 768, 768), (3136, 64, 576), (392, 512, 4608)])
def test_the_busiest_thread_has_little_more_than_its_part(m, n, k, threads):
    _, blocks, rows, chunks, columns = cut(m, n, k, Tile(6, 4), threads)
    assert -(-blocks * chunks // threads) * rows * columns <= 1.1 * m * n / threads


def test_a_larger_cache_takes_larger_blocks():
    small, unknown, large = (cut(999, 768, 4096, Tile(6, 1), 1, x)[0] for x in (2**18, 0, 2**21))
    assert small < unknown < large


def test_even_tasks():
    cases = [(128, 5, 16), (128, 5, 1), (10, 1, 64), (100, 100, 64), (0, 5, 2)]
    assert [even_tasks(*case) for case in cases] == [32, 26, 10, 4, 0]


def layers():
    """Large enough that every step has work for dozens of threads."""
    rng, net = np.random.default_rng(0), Net()
    x = net.input(whole_range(rng, np.uint8, 333, 500), "m")
    y = net.Cast(net.MatMulInteger(x, whole_range(rng, np.int8, 500, 330)), to=1)
    y = net.LayerNormalization(y, normal(rng, 330))
    return net, [net.Softmax(net.MatMul(y, normal(rng, 330, 700)))]


@pytest.mark.parametrize("make", [layers, *FAMILIES.values()], ids=["layers", *FAMILIES])
def test_64_threads_and_a_small_cache_give_the_bits_of_one(make, monkeypatch):
    net, outputs = make()
    expected = net.program(*outputs, threads=1).run(net.feeds)
    monkeypatch.setattr(binding, "cache_bytes", lambda: 2**14)
    with fenced(targets.current(), after=True):
        program = net.program(*outputs, threads=64)
        for _ in range(3):
            for got, want in zip(program.run(net.feeds), expected, strict=True):
                assert_same_bits(got, want)
