"""Expressions: arithmetic, casts, quantization and the math functions."""

import math

import numpy as np
import pytest
from support.kernels import HOST, TWO_TARGETS, check
from support.nets import Net, normal, whole_range
from support.targets import EVERY_TARGET

from octavo.dtypes.elements import to_onnx

F32 = np.float32
INTEGERS = [np.dtype(code) for code in "bBhHiIlL"]
_EDGES = [0, 1e-45, 1e-38, 0.49999997, 0.5, 1, 1.5, 2.5, 127.5, 128.5, 255.5, 256, 65519.9, 65520]
_EDGES += [2**23 - 0.5, 2**23 + 1, 2**31 - 128, 2**31, 2**32, 2**63, 2**64, 3.4e38, np.inf]
SPECIAL = F32([*_EDGES, *(-float(x) for x in _EDGES), np.nan])


def samples(dtype):
    rng = np.random.default_rng(0)
    if dtype.kind in "iu":
        return whole_range(rng, dtype, 101) >> rng.integers(0, 8 * dtype.itemsize, 101, dtype)
    with np.errstate(over="ignore"):
        return np.concatenate([SPECIAL, 100 * normal(rng, 54)]).astype(dtype)


@pytest.mark.parametrize("source", "?bBHiIlLefd")
def test_casts(source):
    net = Net()
    x = net.input(samples(np.dtype(source)))
    others = (code for code in "?bBhiIlLefd" if {code, source} != {"e", "d"} and code != source)
    on = [HOST] if source != "f" else TWO_TARGETS
    check(net, [net.Cast(x, to=to_onnx(np.dtype(code))) for code in others], "elementwise", on=on)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_arithmetic_wraps(dtype):
    net, values = Net(), samples(dtype)
    values[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    x, y = net.input(values[:, None], "m"), net.input(values, "n")
    mixed = net.BitwiseXor(net.Mul(net.Add(x, y), net.Abs(net.Sub(x, y))), net.BitwiseNot(y))
    chosen = net.Where(net.Less(x, y), net.Max(mixed, x), net.Min(mixed, y))
    quotient = net.Div(chosen, dtype.type(7)) if dtype.itemsize > 2 else chosen
    check(net, quotient, "elementwise", on=[HOST])


def test_float_arithmetic_is_ieee():
    net = Net()
    x, y = net.input(SPECIAL[:, None]), net.input(SPECIAL)
    names = ("Div", "Max", "Min", "LessOrEqual", "Equal")
    outputs = [net.node(name, x, y) for name in names]
    outputs += [net.node(name, y) for name in ("Round", "Floor", "Ceil", "Sqrt", "Relu", "IsNaN")]
    outputs.append(net.Add(net.Mul(x, y), x))  # A fused multiply-add would round once.
    check(net, outputs, "elementwise", on=[HOST, "generic"])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16, np.int32])
def test_quantization_at_ties_and_extremes(dtype):
    net, limits = Net(), np.iinfo(dtype)
    ties = np.arange(-600, 601, dtype=F32) * F32(0.05)
    x = np.concatenate([ties, np.nextafter(ties, F32(99)), SPECIAL])
    fed = net.input(x, "n"), net.input(F32(0.1)), net.input(dtype(3))
    q = net.QuantizeLinear(*fed)
    again = net.DequantizeLinear(net.QuantizeLinear(net.Neg(fed[0]), *fed[1:]), *fed[1:])
    more = [[x, np.asarray(F32(1)), np.asarray(z, dtype)] for z in (limits.min, limits.max)]
    more += [[x[:n], *net.feeds[1:]] for n in (0, 1, 15, 16, 17, 33, 65)]
    check(net, [q, again], "elementwise", *more, on=EVERY_TARGET if limits.bits == 8 else [HOST])


@pytest.mark.parametrize("axis", [0, 1])
def test_quantization_along_an_axis(axis):
    rng, net = np.random.default_rng(1), Net()
    x = net.input(100 * normal(rng, 71, 71))
    parameters = rng.uniform(0.5, 2, 71).astype(F32), whole_range(rng, np.int8, 71)
    check(net, net.QuantizeLinear(x, *parameters, axis=axis), "elementwise")


def test_dynamic_quantization():
    rng, net = np.random.default_rng(2), Net()
    x = net.input(normal(rng, 37), "n")
    outputs = net.DynamicQuantizeLinear(x, outputs=3)
    outputs += net.DynamicQuantizeLinear(net.Add(x, F32(50)), outputs=3)
    more = [normal(rng, 20_001), -50 - np.abs(normal(rng, 5)), np.zeros(3, F32), np.zeros(0, F32)]
    check(net, outputs, "range", *([x] for x in more))


@pytest.mark.parametrize(
    ("name", "exact", "units"),
    [
        ("Exp", np.exp, 3),
        ("Log", np.log, 2),
        ("Tanh", np.tanh, 7),
        ("Erf", np.vectorize(math.erf), 14),
        ("Sigmoid", lambda x: np.exp(-np.logaddexp(0, -x)), 4),
    ],
)
def test_math_functions_are_within_a_few_units_in_the_last_place(name, exact, units):
    net = Net()
    every_size = np.arange(0, 2**32, 40_009, dtype=np.uint32).view(F32)
    x = np.concatenate([every_size, np.linspace(-110, 110, 100_001, dtype=F32), SPECIAL])
    y = net.node(name, net.input(x, "n"))
    for on in (TWO_TARGETS, ["generic"]):
        (got,) = check(net, y, "elementwise", on=on, tolerance=1e-5)
        with np.errstate(all="ignore"):
            want = exact(x.astype(np.float64))
            finite = np.isfinite(want.astype(F32))
        np.testing.assert_array_equal(got[~finite], net[y][~finite])
        unit = np.maximum(np.spacing(np.abs(want[finite]).astype(F32)), 2.0**-126 * (name != "Exp"))
        assert (np.abs(got[finite] - want[finite]) / unit).max() <= units


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64, np.bool_])
def test_movement_of_each_width(dtype):
    rng, net = np.random.default_rng(3), Net()

    def draw(*shape):
        return rng.integers(0, 2 if dtype == np.bool_ else 200, shape).astype(dtype)

    x = net.input(draw(2, 36, 6, 18), "n _ h w")
    outputs = [
        net.DepthToSpace(x, blocksize=3, mode="CRD"),
        net.SpaceToDepth(x, blocksize=2),
        net.Transpose(x, perm=[0, 3, 2, 1]),
        net.Slice(x, [-1, 0], [-(2**40), 2**40], [1, 3], [-5, 3]),
    ]
    more = ([draw(n, 36, h, w)] for n, h, w in ((1, 2, 2), (1, 2, 100), (0, 4, 4), (1, 34, 32)))
    check(net, outputs, "copy", *more, on=TWO_TARGETS if dtype == np.uint8 else [HOST])


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.int64, np.bool_])
def test_transposed_tiles(dtype):
    rng, net = np.random.default_rng(4), Net()

    def draw(*shape):
        return rng.integers(0, 2 if dtype == np.bool_ else 200, shape).astype(dtype)

    x, fixed = net.input(draw(2, 67, 261), "n c w"), net.input(draw(35, 17))
    sizes = ((1, 16, 16), (1, 15, 40), (2, 40, 3), (1, 257, 65), (1, 0, 20))
    more = ([draw(*shape), draw(35, 17)] for shape in sizes)
    outputs = [net.Transpose(x, perm=[0, 2, 1]), net.Transpose(fixed)]
    check(net, outputs, "copy", *more, on=TWO_TARGETS if dtype == np.uint8 else [HOST])


@pytest.mark.parametrize("length", [16, 17, 4096, 4099, 40_000])
def test_a_long_row_is_stored_at_any_offset_and_nowhere_else(length):
    net, values = Net(), np.arange(length, dtype=np.int32)
    program = net.program(net.Cast(net.input(values, "n"), to=1), threads=2)
    variant, binding = program.select([values])
    for offset in range(17):
        room = np.full(length + 32, -1, F32)
        variant.executor.run(binding, [values], [room[offset : offset + length]])
        expected = np.pad(values, (offset, 32 - offset), constant_values=-1)
        np.testing.assert_array_equal(room, expected)


def test_arithmetic_on_transposed_inputs():
    rng, net = np.random.default_rng(5), Net()

    def feeds(rows, columns):
        turned = whole_range(rng, np.int8, columns, rows), normal(rng, columns, rows)
        return [*turned, normal(rng, rows, columns), normal(rng, rows, 1)]

    bytes_, floats, straight, per_row = map(net.input, feeds(70, 130), ("c r", "c r", "r c", "r _"))
    real = net.Mul(net.Cast(net.Transpose(bytes_), to=1), net.Transpose(floats))
    total = net.Add(net.Add(real, straight), per_row)
    outputs = [total, *net.DynamicQuantizeLinear(total, outputs=3)]
    outputs.append(net.Max(net.Transpose(bytes_), np.int8(3)))
    check(net, outputs, "elementwise", feeds(16, 31), feeds(5, 40), feeds(33, 7), feeds(65, 65))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantizing_by_a_reciprocal_is_exact_for_any_scale(dtype):
    rng, net = np.random.default_rng(6), Net()

    def feeds(scale):
        with np.errstate(all="ignore"):
            ties = (np.arange(-260, 260, dtype=F32) + F32(0.5)) * F32(scale)
        beside = (ties.view(np.int32) + np.int32([[-2], [-1], [0], [1], [2]])).view(F32)
        x = np.resize(np.concatenate([beside.ravel(), SPECIAL]), (70, 77))
        return [x, np.asarray(F32(scale)), np.asarray(dtype(rng.integers(128)))]

    x, *parameters = map(net.input, feeds(0.1), ("r c", "", ""))
    outputs = [net.QuantizeLinear(y, *parameters) for y in (x, net.Abs(net.Transpose(x)))]
    ordinary = [*np.exp(rng.uniform(-40, 40, 40)), -0.3, np.nextafter(F32(2), F32(0))]
    extreme = [1e-45, 1e-38, 2.0**-60, 2.0**-59, 2.0**59, 1e30, 3e38, 0, np.inf, np.nan]
    extreme += [0.5, np.int32(0x3F91FFFF).view(F32), np.int32(0x3FF5FFFD).view(F32)]
    check(net, outputs, "elementwise", *map(feeds, ordinary + extreme))


@pytest.mark.parametrize("channels", [5, 6, 7])
def test_quantizing_a_block_of_any_width(channels):
    rng, net = np.random.default_rng(0), Net()
    x = net.Mul(net.input(normal(rng, 40, channels), "n"), normal(rng, channels))
    check(net, net.QuantizeLinear(x, np.float32(0.02), np.uint8(128)), "elementwise")


@pytest.mark.parametrize(("channels", "scale"), [(16, 0.02), (120, 0.03), (144, 2.0**-70)])
def test_gated_channels(channels, scale):
    rng, net = np.random.default_rng(1), Net()

    def draw(images, pixels):
        return [whole_range(rng, np.uint8, images, n, channels) for n in (pixels, 1)]

    x, gate = map(net.input, draw(2, 601), ("n p", "n"))
    x, gate = (net.DequantizeLinear(v, np.float32(0.01), np.uint8(90)) for v in (x, gate))
    y = net.QuantizeLinear(net.Mul(x, gate), np.float32(scale), np.uint8(100))
    check(net, y, "elementwise", draw(1, 1), draw(3, 7), draw(1, 0))
    assert type(net.steps(y)[-1].action).__name__ == "Strips"
