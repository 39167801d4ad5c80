"""Nodes of old opsets, against ONNX Runtime where it runs them."""

import numpy as np
import pytest
from support.onnx_text import assert_matches_peer, assert_same, floats, parse, run

X = floats(2, 4, 5, 6)


def graph(opset, nodes, outputs="y", **arrays):
    return parse(f"g (float[2, 4, 5, 6] x) => ({outputs}) {{ {nodes} }}", opset, **arrays)


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (11, "y = Softmax(x)"),
        (11, "y = Softmax<axis = 3>(x)"),
        (7, "y = LogSoftmax<axis = 2>(x)"),
        (12, "y = Hardmax<axis = -2>(x)"),
        (11, "y = Softmax<axis = 0>(x)"),
        (9, "y = Slice<starts = [1, -3], ends = [3, 99], axes = [1, 3]>(x)"),
        (9, "y = Slice<starts = [1], ends = [2]>(x)"),
        (10, "y = Pad<pads = [0, 0, 1, 2, 0, 0, 3, 0], value = 1.5>(x)"),
        (10, 'y = Pad<pads = [0, 0, 1, 2, 0, 0, 3, 0], mode = "reflect">(x)'),
        (10, "y = Clip<max = 0.5>(x)"),
        (11, "t = Unsqueeze<axes = [0, -1]>(x) y = Squeeze<axes = [0]>(t)"),
        (12, "y = ReduceSum<axes = [1, 2], keepdims = 0>(x)"),
        (17, "y = ReduceMean<axes = [-1]>(x)"),
        (17, "y = ReduceMax(x)"),
        (11, "a, y = Split<axis = 1, split = [1, 3]>(x)"),
        (13, "a, y, b = Split<axis = 3>(x)"),
        (9, "y, i = TopK<k = 2>(x)"),
        (10, "y = Dropout<ratio = 0.3>(x)"),
        (7, "y = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)"),
        (9, 'y = Upsample<mode = "linear">(x, grow)'),
        (10, "y = Resize(x, grow)"),
        (10, "y = Resize(x, mixed)"),
        (10, 'y = Resize<mode = "linear">(x, mixed)'),
        (11, "y = Resize(x, empty, empty, sizes)"),
        (1, "y = SpaceToDepth<blocksize = 1>(x)"),
        (1, "y = DepthToSpace<blocksize = 2>(x)"),
        (9, "y = Scatter<axis = 1>(x, indices, updates)"),
        (16, 'y = GridSample<mode = "bicubic">(x, grid)'),
        (16, "y = GridSample(x, grid)"),
        (10, "y = RoiAlign<output_height = 2, output_width = 2>(x, boxes, batches)"),
        (7, "y = BatchNormalization<spatial = 0>(x, each, each, each, each)"),
        (17, "y = DFT(grid)"),
        (17, "y = HammingWindow(length)"),
    ],
)
def test_against_peer(opset, nodes):
    arrays = {
        "grow": np.float32([1, 1, 2, 1.5]),
        "mixed": np.float32([1, 1, 0.6, 1.5]),
        "empty": np.float32([]),
        "sizes": np.int64([2, 4, 7, 3]),
        "indices": np.ones((1, 1, 2, 2), np.int64),
        "updates": floats(1, 1, 2, 2),
        "grid": floats(2, 3, 3, 2),
        "boxes": np.float32([[0.5, 1, 4, 3]]),
        "batches": np.int64([1]),
        "each": abs(floats(4, 5, 6)),
        "length": np.array(7),
    }
    assert_matches_peer(graph(opset, nodes, **arrays), x=X)


@pytest.mark.parametrize(
    ("opset", "nodes", "expected"),
    [
        (6, "y = Add<broadcast = 1, axis = 1>(x, w)", X + floats(4)[:, None, None]),
        (6, "y = PRelu(x, w)", np.where(X < 0, X * floats(4)[:, None, None], X)),
        (1, "y = Relu<consumed_inputs = [0]>(x)", np.maximum(X, 0)),
        (1, "y = Reshape<shape = [8, -1]>(x)", X.reshape(8, -1)),
        (1, "y = Concat(x, x)", np.concatenate([X, X], 1)),
        (1, 'y = Cast<to = "DOUBLE">(x)', X.astype(np.float64)),
        (7, "t, y = Dropout(x)", np.ones_like(X)),
        (10, "t = Cast<to = 10>(x) y = Clip<min = 0.0>(t)", np.maximum(X, 0).astype(np.float16)),
    ],
)
def test_against_numpy(opset, nodes, expected):
    assert_same(run(graph(opset, nodes, w=floats(4)), x=X), [expected])


def test_group_normalization_had_parameters_for_each_group():
    nodes = "y = GroupNormalization<num_groups = 2>(x, s, b)"
    scale, bias = np.float32([2, 3]), np.float32([-1, 5])
    old, new = (
        graph(18, nodes, s=scale, b=bias),
        graph(21, nodes, s=scale.repeat(2), b=bias.repeat(2)),
    )
    assert_same(run(old, x=X), run(new, x=X))


def test_an_old_clip_has_the_largest_floats_for_its_bounds():
    model = parse("g (float[3] x) => (y) { y = Clip(x) }", 9)
    assert_matches_peer(model, x=np.float32([np.inf, 1, -np.inf]))
