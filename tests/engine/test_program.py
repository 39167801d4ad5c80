"""The choice among plans: guards, fallbacks, stages, control flow and the code cache."""

import gc
import os
import subprocess
import sys
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from support.families import FAMILIES
from support.kernels import assert_agrees
from support.nets import Net, normal, step_kinds

from octavo.compiler import inference
from octavo.engine.diagnostics.checking import check_steps
from octavo.engine.program import Program
from octavo.errors import (
    InvalidIndexError,
    InvalidTypeError,
    InvalidValueError,
    TooLargeError,
    UnsupportedError,
)
from octavo.graph.dims import Dim
from octavo.graph.nodes import Graph, Node, Value
from octavo.jit import cache

F32 = np.float32


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def agreeing(net, outputs, *feed_sets, tolerance=1e-5):
    program = net.program(*outputs)
    for feeds in (net.feeds, *feed_sets):
        for got, want in zip(program.run(feeds), net.unfused(outputs, feeds), strict=True):
            assert_agrees(got, want, tolerance)
    return program


def test_a_symbolic_size_that_turns_out_to_broadcast(rng):
    net = Net()
    y = net.Add(net.input(normal(rng, 3, 4), "a b"), net.input(normal(rng, 3, 4), "c d"))
    shapes = [((3, 4), (1, 4)), ((9, 2), (1, 2)), ((5, 1), (1, 6)), ((0, 4), (1, 4))]
    program = agreeing(net, [y], *([normal(rng, *s) for s in pair] for pair in shapes))
    assert len(program.variants) == 3


def test_declared_names_and_ranks_are_only_hints(rng):
    net = Net()
    y = net.Concat(*(net.input(normal(rng, 3, 4), "n") for _ in range(2)), axis=0)
    shapes = [((2, 4), (5, 4)), ((2,), (3,))]
    agreeing(net, [y], *([normal(rng, *s) for s in pair] for pair in shapes))


def test_inconsistent_feeds_are_refused_and_do_no_harm(rng):
    net = Net()
    y = net.MatMul(net.input(normal(rng, 3, 4), "m k"), net.input(normal(rng, 4, 2), "j n"))
    program = net.program(y)
    with pytest.raises(InvalidValueError, match="MatMul"):
        program.run([normal(rng, 3, 4), normal(rng, 5, 2)])
    assert_agrees(program.run(net.feeds)[0], net[y], 1e-5)


def test_slices_that_end_beyond_their_axis(rng):
    net = Net()
    x = net.input(normal(rng, 9), "n")
    outputs = [
        net.Slice(x, [2], [6]),
        net.Slice(x, [-4], [-1]),
        net.Slice(x, [5], [-99], [0], [-2]),
    ]
    agreeing(net, outputs, *([normal(rng, n)] for n in range(8)))


def test_a_constant_index_is_checked_against_a_symbolic_axis(rng):
    net = Net()
    x = net.input(normal(rng, 9, 2), "n")
    for index in (4, -5):
        program = agreeing(net, [net.Gather(x, index)], [normal(rng, 5, 2)])
        with pytest.raises(InvalidIndexError):
            program.run([normal(rng, 4, 2)])


def test_fusions_step_aside_for_empty_axes(rng):
    net = Net()
    x = net.DequantizeLinear(net.input(np.ones((1, 2, 3), np.uint8), "_ _ n"), F32(0.5))
    agreeing(net, [net.MaxPool(x, kernel_shape=[2], pads=[1, 1])], [np.ones((1, 2, 0), np.uint8)])
    net = Net()
    q = net.input(normal(rng, 0, 3, 4))
    agreeing(net, [net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(q, perm=[0, 2, 1]))), q)])


def test_a_result_too_large_for_memory_is_refused(rng):
    net = Net()
    y = net.Add(net.input(normal(rng, 2, 1), "m"), net.input(normal(rng, 2), "n"))
    with pytest.raises(TooLargeError):
        net.program(y).run([np.zeros((2**22, 1), F32), np.zeros(2**22, F32)])


@pytest.mark.parametrize("error", [InvalidValueError, InvalidTypeError, UnsupportedError])
def test_any_error_from_symbols_gives_way_to_exact_sizes(rng, monkeypatch, error):
    def build(name, inputs, *rest, original=inference.build):
        if isinstance(inputs[0].shape[0], Dim):
            raise error("a rule misjudged a symbol")
        return original(name, inputs, *rest)

    monkeypatch.setattr(inference, "build", build)
    net = Net()
    agreeing(net, [net.Neg(net.input(normal(rng, 3), "n"))], [normal(rng, 4)])


def test_an_error_that_owes_nothing_to_symbols_comes_at_once():
    net, y = Net(), Value("y")
    Node("Sqrt", [net.input(np.zeros(3, np.int32), "n")], [y])
    with pytest.raises(InvalidTypeError, match="does not take int32"):
        net.program(y)


def test_resize_with_a_region_of_symbolic_length(rng):
    net = Net()
    x, roi = net.input(normal(rng, 4, 5), "h w"), net.input(F32([0, 0.2, 1, 0.9]), "n")
    y = net.Resize(x, roi, None, [3, 3], coordinate_transformation_mode="tf_crop_and_resize")
    agreeing(net, [y], [normal(rng, 6, 2), F32([0.1, 0, 0.5, 1.2])])


def test_linear_attention_with_a_symbolic_width(rng):
    def feeds(width):
        return [normal(rng, 1, 3, width) for _ in range(4)]

    net = Net()
    q, k, v, decay = map(net.input, feeds(8), ("_ _ q", "_ _ k", "_ _ v", "_ _ d"))
    heads = {"q_num_heads": 2, "kv_num_heads": 2}
    y = net.LinearAttention(q, k, v, None, decay, update_rule="gated", **heads)
    agreeing(net, [y], feeds(12))


@pytest.mark.parametrize(("names", "lengths"), [("_ m", (1, 3, 7)), ("", (3,)), ("", (1,))])
def test_attention_with_a_mask_shorter_than_the_keys(rng, names, lengths):
    def feeds(keys, covered):
        return [*(normal(rng, 1, 2, n, 8) for n in (2, keys, keys)), normal(rng, 2, covered)]

    net = Net()
    y = net.Attention(*map(net.input, feeds(5, lengths[0]), ("", "_ _ k", "_ _ k", names)))
    agreeing(net, [y], *(feeds(keys, n) for n in lengths for keys in (n, 7)))


def test_stages_after_a_shape_that_depends_on_data(rng):
    net = Net()
    x = net.Neg(net.input(normal(rng, 6, 8), "n"))
    rows = net.Reshape(net.NonZero(net.Greater(net.ReduceSum(x, [1], keepdims=0), F32(0))), [-1])
    y = net.MatMul(net.Gather(x, rows), normal(rng, 8, 3))
    more = [normal(rng, 40, 8)], [np.ones((3, 8), F32)], [-np.ones((1, 8), F32)]
    program = agreeing(net, [y, x, net.Shape(x)], *more)
    checked = check_steps(program, net.feeds)
    assert "matmul" in {step.kind for step in checked}
    assert not any(step.faults for step in checked)


def test_bodies_of_control_flow_are_compiled_and_follow_changing_shapes(rng):
    def branch(name):
        inner = Net()
        return inner.graph(inner.node(name, inner.input(normal(rng, 2))))

    body, net = Net(), Net()
    turn, going, carried = map(body.input, (np.int64(0), True, normal(rng, 2)))
    even = body.Equal(body.Mod(turn, 2), 0)
    part = body.If(even, carried, then_branch=branch("Neg"), else_branch=branch("Abs"), captured=1)
    graph = body.graph(going, body.Concat(carried, part, axis=0), body.ReduceMax(part))
    fed = net.input(np.int64(3)), None, net.input(normal(rng, 2), "n")
    outputs = net.Loop(
        *fed, body=graph, captured=0, empty_stacks=[np.zeros((0, 1), F32)] * 3, outputs=2
    )
    more = ([np.array(turns), normal(rng, 3)] for turns in (0, 6))
    program = agreeing(net, [net.Relu(outputs[0]), outputs[1]], *more)
    before = cache.compilations
    program.run([np.array(8), normal(rng, 5)])
    assert cache.compilations == before


@pytest.mark.parametrize("family", ["dynamic product", "convolution", "4-bit product", "rows"])
def test_a_new_length_compiles_nothing(rng, family):
    net, outputs = FAMILIES[family]()
    program, (x,) = net.program(*outputs), net.feeds
    before = cache.compilations
    for length in (1, 2, 3, 50, 0):
        program.run([rng.choice(x, length)])
    assert (cache.compilations, len(program.variants)) == (before, 1)


def test_the_code_of_a_dropped_plan_is_freed(rng, monkeypatch):
    monkeypatch.setattr(cache, "_recent", deque(maxlen=0))
    net = Net()
    y = net.Softsign(net.MatMul(net.input(normal(rng, 3, 23)), normal(rng, 23, 29)))
    kept, dropped = net.program(y), net.program(y)
    (key,) = kept.variants[0].executor.plan.kernels()
    del dropped
    gc.collect()
    assert_agrees(kept.run(net.feeds)[0], net[y], 1e-5)
    del kept
    gc.collect()
    assert key not in cache._loaded
    agreeing(net, [y])


def test_a_second_process_compiles_nothing(tmp_path):
    script = (
        "from octavo.jit import cache; from support.families import FAMILIES\n"
        "net, outputs = FAMILIES['float product']()\n"
        "net.program(*outputs, threads=2).run(net.feeds); print(cache.compilations)"
    )
    path = os.pathsep.join([str(Path(__file__).parent.parent), *sys.path])
    environment = {**os.environ, "OCTAVO_CACHE_DIR": str(tmp_path), "PYTHONPATH": path}
    first, second = (
        int(subprocess.check_output([sys.executable, "-c", script], env=environment))
        for _ in range(2)
    )
    assert first > 0 == second


def test_outputs_share_memory_with_nothing(rng):
    net = Net()
    x = net.input(normal(rng, 4, 3), "n")
    y, fixed = net.Neg(x), net.Identity(normal(rng, 5))
    simple = [y, y, x, net.Reshape(y, [-1]), net.Transpose(x), fixed]
    for outputs in (simple, [*simple, net.NonZero(y)]):
        program, fed = net.program(*outputs), net.feeds[0].copy()
        first = program.run([fed])
        for number, result in enumerate(first):
            assert result.flags.c_contiguous and result.flags.writeable
            assert not any(np.shares_memory(result, a) for a in (fed, *first[:number]))
        fed[...] = 7
        for result in program.run([fed]):
            result[...] = 0
        for results in (first, program.run(net.feeds)):
            for got, value in zip(results, outputs, strict=True):
                assert_agrees(got, net[value])


def test_numpy_steps_between_kernels_read_and_write_views(rng):
    net = Net()
    x = net.Slice(net.Transpose(net.Neg(net.input(normal(rng, 5, 4), "n"))), [-1], [-9], [0], [-2])
    y = net.Concat(net.Asinh(x), net.Abs(x), axis=1)
    program = agreeing(net, [y], [normal(rng, 0, 4)], [normal(rng, 30, 4)])
    assert step_kinds(program, net.feeds).count("numpy") == 1


def test_an_optional_that_is_sometimes_empty():
    net = Net()
    x = net.input(np.zeros(2, np.float64))
    program = Program(net.graph(net.OptionalHasElement(x)))
    assert [program.run([x])[0] for x in (np.zeros(2), None, np.zeros(3))] == [True, False, True]


def test_a_graph_with_no_inputs_or_no_nodes():
    x, net = Value("x"), Net()
    assert Program(Graph([x], [x])).run([np.array(3)]) == [3]
    assert net.program(net.Neg(F32([2]))).run([]) == [-2]
