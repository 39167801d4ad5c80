"""Fused against unfused on random graphs. OCTAVO_TEST_SEEDS=FIRST:STOP runs more of them."""

import os

import pytest
from support.fences import fenced
from support.kernels import HOST, assert_agrees, assert_same_bits
from support.random_graphs import RandomGraph
from support.targets import EVERY_TARGET

from octavo.engine.diagnostics.checking import check_steps
from octavo.engine.diagnostics.origins import Origins
from octavo.errors import OctavoError
from octavo.graph.nodes import TensorType
from octavo.ops.core.interpreter import compute_values

SEEDS = range(*map(int, os.environ.get("OCTAVO_TEST_SEEDS", "0:30").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_fused_keeps_the_contract(seed):
    graph = RandomGraph(seed)
    with fenced(EVERY_TARGET[HOST], after=seed % 4 > 0):
        programs = [graph.net.program(*graph.outputs, threads=threads) for threads in (1, 3)]
        for turn, feeds in enumerate([graph.net.feeds, *(graph.resized_feeds() for _ in range(3))]):
            try:
                graph.net.unfused(graph.outputs, feeds)
            except OctavoError:
                with pytest.raises(OctavoError):
                    programs[0].run(feeds)
            else:
                if turn == 3 and not all(x.size for x in feeds):  # Emptiness that is compiled in.
                    graph.net.types = [TensorType(x.dtype, x.shape) for x in feeds]
                    programs = [graph.net.program(*graph.outputs)] * 2
                compare(graph, *programs, feeds)


def compare(graph, program, threaded, feeds):
    assert [step for step in check_steps(program, feeds) if step.faults] == []
    stored = dict(zip(graph.net.inputs, feeds, strict=True))

    def run(variant, binding, arrays):
        stops = variant.executor.walk(binding, arrays)
        for results, stop in zip([[], *Origins(variant).stored], stops, strict=True):
            stored.update({result.value: stop.read(result.tensor).copy() for result in results})
        return variant.run(binding, arrays)

    outputs = program.stages(feeds, run)
    # Each stored value is right given those before it, so the outputs must follow from them.
    expected = compute_values(graph.outputs, stored)
    for got, again, want in zip(outputs, threaded.run(feeds), expected, strict=True):
        assert_agrees(got, want, 1e-5)
        assert_same_bits(got, again)
