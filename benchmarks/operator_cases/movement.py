"""Operators that move, index and create tensors."""

from collections.abc import Iterator

import numpy as np

from benchmarks.operator_cases.case import Case, Fed, Inputs, case


def rearranging(make: Inputs) -> Iterator[Case]:
    image, hidden, side = make.image, make.hidden, make.side
    yield from (case(name, image) for name in ("Flatten", "Shape", "Size"))
    yield case("Reshape", hidden, [make.tokens, -1])
    yield case("Squeeze", hidden, [0])
    yield case("Unsqueeze", hidden, [1])
    yield case("Transpose", image, perm=[0, 2, 3, 1])
    yield case("Transpose/heads", make.fed(1, make.tokens, 12, 64), perm=[0, 2, 1, 3])
    yield case("Concat", image, image, axis=1)
    yield case("Concat/short", *[make.fed(make.pick(8, 25_200), 2)] * 2, axis=1)
    yield case("Split", hidden, axis=2, num_outputs=2, outputs=2)
    yield case("Slice", hidden, [0], [make.width // 2], [2])
    yield case("Slice/strided", image, [0, 0], [side, side], [2, 3], [2, 2])
    yield case("Slice/reversed", hidden, [-1], [-(2**62)], [2], [-1])
    yield case("Expand", make.fed(1, 1, make.width), [1, make.tokens, 1])
    yield case("Tile", image, [1, 1, 2, 2])
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield case(f"Pad/{mode}", image, [0, 0, 2, 2, 0, 0, 2, 2], mode=mode)
    yield case("Pad/by-data", image, Fed(np.int64([0, 0, 2, 2] * 2)))
    yield case("CenterCropPad", image, [side - 2, side + 4], axes=[2, 3])
    yield case("DepthToSpace", image, blocksize=2, mode="CRD")
    yield case("SpaceToDepth", image, blocksize=2)
    yield case("Trilu", make.fed(4, make.tokens, make.tokens))
    lengths = Fed(make.integers(1, make.tokens, 4))
    yield case("ReverseSequence", make.fed(make.tokens, 4, make.width // 4), lengths)


def indexing(make: Inputs) -> Iterator[Case]:
    tokens, width, hidden = make.tokens, make.width, make.hidden
    rows, each = Fed(make.integers(0, tokens, tokens)), make.integers(0, width, 1, tokens, width)
    table, distinct = make.fed(tokens, width), Fed(make.rng.permutation(tokens)[::2, None].copy())
    yield case("Gather", make.floats(tokens, width), rows)
    yield case("Gather/last", hidden, Fed(make.integers(0, width, width // 2)), axis=2)
    yield case("GatherElements", hidden, Fed(each), axis=2)
    yield case("GatherND", table, Fed(make.integers(0, tokens, 16 * tokens, 2)))
    for reduction in ("none", "add"):
        updates, options = make.fed(tokens // 2, width), {"reduction": reduction}
        yield case(f"ScatterElements/{reduction}", hidden, Fed(each), hidden, axis=2, **options)
        yield case(f"ScatterND/{reduction}", table, distinct, updates, **options)
    cache = make.fed(1, 8, tokens, 64)
    yield case("TensorScatter", cache, make.fed(1, 8, 1, 64), Fed(np.int64([2])))
    boxes = make.pick(16, 25_200)
    yield case("Compress", make.fed(boxes, 6), Fed(make.floats(boxes) > 1), axis=0)


def creation(make: Inputs) -> Iterator[Case]:
    yield case("ConstantOfShape", Fed(np.int64(make.hidden.array.shape)))
    yield case("Range", 0, Fed(np.array(make.pick(16, 100_000))), 1)
    yield case("EyeLike", make.fed(make.width, make.width))
    yield case("OneHot", Fed(make.integers(0, 64, make.tokens)), make.width, np.float32([0, 1]))
