"""Rules and symbolic arithmetic agree with the definitions wherever their requirements hold."""

import itertools

import numpy as np
import pytest
from support.symbolic import check_against_arrays, placeholder

from octavo.graph.assumptions import Assumptions
from octavo.graph.dims import symbol
from octavo.graph.nodes import constant
from octavo.ops.core.build import call, evaluate, op
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.tensor.movement import slice_windows

n, m = symbol("n"), symbol("m")
END, FRONT = 2**63 - 1, -(2**63)
ORDINARY = {"n": 6, "m": 4}
ASSIGNMENTS = [ORDINARY, *({"n": i, "m": j} for i in (0, 1, 2, 5, 40) for j in (0, 1, 3, 8))]
f32 = np.float32


def size(x, axis=0):
    return op.Gather(op.Shape(x), axis)


def vector(*parts):
    return op.Concat(*(op.Unsqueeze(part, [0]) for part in parts), axis=0)


def real(x, axis=0):
    return cast_to(size(x, axis), f32)


def whole(x):
    return cast_to(x, np.int64)


def zeros_like(x):
    return op.ConstantOfShape(op.Shape(x), value=np.int64([0]))


# Each takes a tensor of shape [n, m, 4].
TENSORS = {
    "reshape copies and infers": lambda x: op.Reshape(x, [0, -1, 2]),
    "reshape to sizes": lambda x: op.Reshape(x, vector(size(x, 1), size(x), 4)),
    "reshape must divide": lambda x: op.Reshape(x, [-1, 12]),
    "reshape to a difference": lambda x: op.Reshape(x, vector(op.Sub(size(x), 2), -1)),
    "reshape with zeros": lambda x: op.Reshape(x, vector(4, size(x), size(x, 1)), allowzero=1),
    "transpose": lambda x: [op.Transpose(x), op.Transpose(x, perm=(1, 2, 0))],
    "expand": lambda x: op.Expand(x, vector(op.Sub(size(x), 3), 1, size(x, 1), 1)),
    "expand to another symbol": lambda x: op.Expand(x, vector(4, 1)),
    "concat": lambda x: op.Concat(x, x, axis=1),
    "concat needs equal sizes": lambda x: op.Concat(x, op.Transpose(x, perm=(0, 2, 1)), axis=0),
    "slice to a size": lambda x: op.Slice(x, [0], vector(size(x, 1)), [0]),
    "slice from the end": lambda x: op.Slice(x, vector(op.Neg(size(x, 1))), [END], [0]),
    "slice a table": lambda x: op.Slice(np.arange(7), [1], vector(size(x))),
    "slice past the end": lambda x: op.Slice(x, [0], vector(op.Add(size(x), 1))),
    "flatten": lambda x: [op.Flatten(x, axis=axis) for axis in range(-3, 4)],
    "squeeze": lambda x: op.Squeeze(op.Unsqueeze(x, [-1, 1]), [1]),
    "split evenly": lambda x: op.Split(x, num_outputs=3, outputs=3),
    "split at sizes": lambda x: op.Split(x, vector(size(x, 1), 2), outputs=2),
    "tile": lambda x: op.Tile(x, vector(2, 1, size(x, 1))),
    "space to depth": lambda x: op.SpaceToDepth(op.Unsqueeze(x, [0]), blocksize=2),
    "depth to space": lambda x: op.DepthToSpace(op.Transpose(op.Unsqueeze(x, [2])), blocksize=1),
    "depth must divide": lambda x: op.DepthToSpace(op.Unsqueeze(x, [3]), blocksize=2, mode="CRD"),
    "range": lambda x: [op.Range(size(x, 1), size(x), 1), op.Range(size(x), -1, -2)],
    "range of floats": lambda x: op.Range(f32(0.5), real(x), f32(2)),
    "gather": lambda x: [op.Gather(x, [[2, -4]], axis=1), op.Gather(x, op.Range(0, size(x), 1))],
    "gather elements": lambda x: op.GatherElements(x, np.zeros((3, 2, 4), np.int32), axis=2),
    "gather nd": lambda x: op.GatherND(op.Transpose(x), np.int64([[[3]], [[-1]]])),
    "scatter": lambda x: op.ScatterElements(x, zeros_like(x), x, axis=2, reduction="mean"),
    "scatter nd": lambda x: op.ScatterND(x, np.zeros((1, 0), np.int64), op.Unsqueeze(x, [0])),
    "tensor scatter": lambda x: op.TensorScatter(x, op.Slice(x, [-2], [END], [1])),
    "pad to a multiple": lambda x: op.Pad(x, vector(0, op.Mod(op.Neg(size(x)), 4)), None, [0]),
    "center crop": lambda x: op.CenterCropPad(x, [3, 7], axes=(0, 1)),
    "triangle": lambda x: op.Trilu(x, op.Sub(2, size(x, 1))),
    "eye": lambda x: op.EyeLike(op.Flatten(x), k=1),
    "one hot": lambda x: op.OneHot(x, size(x), f32([2, 5]), axis=1),
    "dropout": lambda x: op.Dropout(x, outputs=2),
    "top k": lambda x: op.TopK(x, vector(size(x, 1)), axis=0, outputs=2),
    "arg": lambda x: [op.ArgMax(x, axis=1), op.ArgMin(x, keepdims=0)],
    "running": lambda x: [op.CumSum(x, 1, exclusive=1), op.CumProd(x, 2), op.LogCumSumExp(x)],
    "einsum": lambda x: op.Einsum(x, x, equation="a...c,b...c->...ab"),
    "einsum diagonal": lambda x: op.Einsum(x, equation="ijj"),
    "determinant": lambda x: op.Det(x),
    "dft": lambda x: op.DFT(op.Unsqueeze(x, [3]), None, 1, onesided=1),
    "stft": lambda x: op.STFT(op.Reshape(x, [0, -1, 1]), 2, np.ones(6, f32)),
    "stft of rows": lambda x: op.STFT(op.Reshape(x, [0, -1]), 2, np.ones(6, f32)),
    "window": lambda x: op.HannWindow(size(x)),
    "pack": lambda x: op.Unpack(op.Pack(cast_to(x, "u1"), bits=5, axis=0), size(x), bits=5, axis=0),
    **{
        f"pad {mode}": lambda x, mode=mode: op.Pad(x, [2, -1, 9, 1, 2, 0], mode=mode)
        for mode in ("constant", "edge", "reflect", "wrap")
    },
    **{
        f"reduce {name}": lambda x, name=f"Reduce{name}": [
            call(name, x),
            call(name, x, [-1, 0], keepdims=0),
            call(name, x, noop_with_empty_axes=1),
        ]
        for name in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp")
    },
}

# Each takes the same tensor, and must give sizes that are known before the model runs.
SIZES = {
    "size": op.Size,
    "window of a shape": lambda x: op.Slice(op.Shape(x, end=-1), [-1], [FRONT], [0], [-1]),
    "polynomial": lambda x: op.Mul(op.Sub(op.Shape(x), size(x, 1)), op.Add(size(x), 1)),
    "quotient": lambda x: op.Div(op.Sub(op.Shape(x), 3), vector(2, -3, size(x))),
    "negative quotient": lambda x: op.Div(op.Neg(size(x)), 4),
    "remainder": lambda x: op.Mod(op.Sub(op.Shape(x), 5), vector(3, -3, size(x))),
    "truncated remainder": lambda x: op.Mod(op.Neg(op.Shape(x)), 3, fmod=1),
    "scalar remainder": lambda x: op.Mod(size(x), size(x, 1), fmod=1),
    "scalar where": lambda x: op.Where(op.Less(size(x), 3), size(x, 1), size(x)),
    "extremes": lambda x: op.Min(op.Max(op.Shape(x), 2), op.Abs(op.Sub(size(x), 7))),
    "clip": lambda x: op.Clip(op.Shape(x), 1, 5),
    "where": lambda x: op.Where(op.Equal(op.Shape(x), 1), 7, op.Shape(x)),
    "truth": lambda x: whole(op.Not(cast_to(op.Shape(x), bool))),
    "narrowing": lambda x: op.Add(cast_to(op.Shape(x), np.int32), np.int32(1)),
    "short range": lambda x: op.Range(size(x), op.Add(size(x), 5), 2),
    "matrix": lambda x: op.Transpose(op.Expand(op.Shape(x), [2, 1])),
    "padded": lambda x: op.Pad(op.Shape(x), [1, 1]),
    "scaled as floats": lambda x: whole(op.Floor(op.Mul(real(x), f32(1.5)))),
    "divided as floats": lambda x: whole(op.Ceil(op.Div(op.Sub(real(x), f32(2.5)), f32(3)))),
    "truncated as floats": lambda x: whole(op.Div(op.Neg(real(x)), real(x, 1))),
    "moved as floats": lambda x: whole(op.Gather(vector(real(x), f32(2), real(x, 1)), [2, 0])),
    **{
        name: lambda x, name=name: call(name, op.Shape(x), size(x, 1))
        for name in ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
    },
    **{
        name: lambda x, name=name: call(name, op.Less(size(x), 2), op.Equal(size(x, 1), 3))
        for name in ("And", "Or", "Xor")
    },
    **{
        name: lambda x, name=name: call(name, op.Shape(x))
        for name in ("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin")
    },
}


@pytest.mark.parametrize("name", TENSORS)
def test_rules_agree_with_definitions(name):
    assert ORDINARY in check_against_arrays(TENSORS[name], [(n, m, 4)], ASSIGNMENTS)


@pytest.mark.parametrize("name", SIZES)
def test_arithmetic_on_shapes_stays_symbolic(name):
    assert ORDINARY in check_against_arrays(SIZES[name], [(n, m, 4)], ASSIGNMENTS)
    with Assumptions().recording():
        assert SIZES[name](placeholder((n, m, 4))).symbolic is not None


@pytest.mark.parametrize("name", ["concat", "flatten", "reshape copies and infers", "tile"])
def test_a_cache_may_be_empty(name):
    assert check_against_arrays(TENSORS[name], [(n, m, 4)], ASSIGNMENTS) == ASSIGNMENTS


@pytest.mark.parametrize(
    "function",
    [
        lambda x: op.Mul(real(x), f32(0.7)),
        lambda x: op.Mul(op.Div(real(x), f32(41)), f32(41)),
        lambda x: op.Sqrt(real(x)),
        lambda x: cast_to(cast_to(size(x), np.float16), f32),
        lambda x: op.Add(real(x), op.ReduceSum(x, keepdims=0)),
        lambda x: cast_to(size(x), np.int8),
    ],
)
def test_sizes_that_may_round_or_wrap_are_left_to_run_time(function):
    with Assumptions().recording() as assumptions:
        assert whole(function(placeholder([n]))).symbolic is None
    assert not assumptions.non_negative


POSITIONS = (FRONT, -(10**9), -35, -3, -1, 0, 1, 3, 35, 2**31 - 1, END)


@pytest.mark.parametrize("step", [1, 2, -1, -3, END])
def test_every_slice_follows_the_specification(step):
    lengths = [{"n": length} for length in (0, 1, 3, 4, 40)]
    for start, end in itertools.product(POSITIONS, repeat=2):
        inputs = [constant(np.int64([number])) for number in (start, end, 0, step)]
        check_against_arrays(lambda x, rest=inputs: op.Slice(x, *rest), [(n,)], lengths)
        for length in (0, 1, 4):
            data = np.arange(length)
            # Unlike Python, ONNX keeps a backward start within the axis.
            expected = data[max(start, -length) : end : step]
            (result,) = evaluate("Slice", [data, *(value.constant for value in inputs)], {})
            assert result.tolist() == expected.tolist()
            ((first, stride),) = slice_windows(constant(data), *inputs)
            assert [first + i * stride for i in range(len(result))] == expected.tolist()


@pytest.mark.parametrize("end", [512, 10**9, 2**31 - 1, END])
def test_a_far_end_suits_short_and_long_inputs(end):
    lengths = [{"n": length} for length in (0, 7, 600)]
    assert check_against_arrays(lambda x: op.Slice(x, [0], [end]), [(n,)], lengths) == lengths
