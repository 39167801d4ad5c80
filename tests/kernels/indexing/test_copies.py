"""Gathering, appending, and tensors of sizes."""

import numpy as np
import pytest
from support.fences import fenced
from support.kernels import HOST, check
from support.nets import Net, normal, whole_range
from support.targets import EVERY_TARGET

from octavo.errors import InvalidIndexError


@pytest.mark.parametrize(
    ("dtype", "index_dtype", "axis"),
    [(np.uint8, np.int64, 0), (np.int16, np.int32, 1), (np.int64, np.int64, 2)],
)
def test_gather(dtype, index_dtype, axis):
    rng, net = np.random.default_rng(0), Net()

    def feeds(shape, count):
        indices = rng.integers(-shape[axis], shape[axis], (count, 2), index_dtype)
        return [whole_range(rng, dtype, *shape), indices]

    y = net.Gather(*map(net.input, feeds((3, 4, 5), 3), ("a b c", "n")), axis=axis)
    sizes = (((1, 1, 1), 1), ((2, 67, 3), 900), ((3, 2, 130), 5), ((2, 2, 2), 0))
    check(net, y, "gather", *(feeds(*size) for size in sizes))


@pytest.mark.parametrize("width", [1, 3, 64, 65, 383])
def test_gather_of_fixed_rows(width):
    rng, net = np.random.default_rng(1), Net()
    y = net.Gather(whole_range(rng, np.uint8, 9, width), net.input([8, 0, -1, -9, 4], "n"))
    check(net, y, "gather", on=[HOST])


@pytest.mark.parametrize("threads", [1, 2])
def test_an_index_out_of_range_is_an_error_that_leaves_the_program_usable(threads):
    net, table = Net(), normal(np.random.default_rng(2), 9, 4)
    y = net.Neg(net.Gather(table, net.input([0], "n")))
    with fenced(EVERY_TARGET[HOST], after=True):
        program = net.program(y, threads=threads)
        for bad in (9, -10, 2**32, 2**63 - 1, -(2**63)):
            with pytest.raises(InvalidIndexError, match=f"Gather.*index {bad} .* length 9"):
                program.run([np.array([*[0] * 2000, bad])])
        np.testing.assert_array_equal(program.run([np.array([8])])[0], -table[8:])


def appending(rng, past, added, starts, length):
    rows = (normal(rng, 2, 3, count, 5) for count in (past, added))
    return [*rows, np.int32(starts), np.zeros(length, bool)]


def append(net, feeds):
    *operands, mask = map(net.input, feeds, ("_ _ past", "_ _ added", "", "length"))
    return net.node("octavo.Append", *operands, net.Shape(mask))


def test_append():
    rng, net = np.random.default_rng(3), Net()
    y = append(net, appending(rng, 4, 2, [4, 1], 6))
    cases = ((0, 3, [0, 0], 3), (9, 1, [0, 8], 9), (2, 0, [2, 2], 7))
    check(net, y, "append", *(appending(rng, *case) for case in cases))


@pytest.mark.parametrize(("start", "length"), [(-1, 6), (5, 9), (4, 5), (2**31 - 1, 6)])
def test_append_beyond_the_past_or_the_result(start, length):
    rng, net = np.random.default_rng(4), Net()
    y = append(net, appending(rng, 4, 2, [4, 1], 6))
    with fenced(EVERY_TARGET[HOST], after=True), pytest.raises(InvalidIndexError):
        net.program(y).run(appending(rng, 4, 2, [0, start], length))


def test_sizes_and_ranges():
    net = Net()
    x = net.input(np.zeros((3, 4), np.uint8), "m n")
    count = net.Range(net.Size(x), 0, -3)
    more = ([np.zeros(shape, np.uint8)] for shape in ((0, 7), (50, 2)))
    check(net, [net.Shape(x), count], "sizes", *more, on=[HOST])


def test_a_part_is_written_in_place_whatever_the_others_call_its_size():
    rng, net = np.random.default_rng(0), Net()
    x, parts = net.input(normal(rng, 1, 4, 12, 24), "_ _ h w"), []
    for step in (2, 3):
        level = net.MaxPool(x, kernel_shape=[step, step], strides=[step, step])
        parts.append(net.Resize(level, None, np.float32([1, 1, step, step])))
    y = net.Conv(net.Concat(*parts, axis=1), normal(rng, 16, 8, 1, 1))
    check(net, y, "copy", on=[HOST], tolerance=1e-5)
    assert [step.shape[1] for step in net.steps(y) if step.kind == "copy"].count(4) == 2
