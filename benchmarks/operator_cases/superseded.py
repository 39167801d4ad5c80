"""Operators that ONNX has retired, and those of ONNX Runtime that now have standard successors."""

from collections.abc import Iterator

import numpy as np

from benchmarks.operator_cases.case import Case, Fed, Inputs, case, contrib


def retired(make: Inputs) -> Iterator[Case]:
    image, hidden = make.image, make.hidden
    for name in ("Affine", "ParametricSoftplus", "ScaledTanh"):
        yield case(name, hidden, alpha=0.5, beta=0.25)
    yield case("Scale", hidden, scale=0.5)
    yield case("ImageScaler", image, scale=0.5, bias=make.floats(make.channels).tolist())
    yield case("Crop", image, border=[2] * 4)
    yield case("DynamicSlice", hidden, [0], [make.width // 2], [2])


def forerunners(make: Inputs) -> Iterator[Case]:
    image, hidden, tokens, width = make.image, make.hidden, make.tokens, make.width
    w, pads = make.floats(make.channels, make.channels, 3, 3, scale=0.05), Fed(np.int64([1] * 4))
    yield contrib("ConvTransposeWithDynamicPads", image, w, pads, strides=[2, 2])
    yield contrib("ExpandDims", hidden, np.int32(1))
    rows = Fed(make.integers(0, tokens, tokens, 1))
    yield contrib("GatherND", make.fed(tokens, width), rows)
    yield contrib("GridSample", image, Fed(make.uniform(-1, 1, 1, make.side, make.side, 2)))
    a, b = (make.integers(-999, 999, rows, width, dtype=np.int16) for rows in (tokens, 64))
    yield contrib("MatMulInteger16", Fed(a), b.T)
    yield contrib("Pad", image, [0, 0, 2, 2] * 2)
    yield contrib("Range", 0, Fed(np.array(make.pick(16, 100_000))))
    yield contrib("TransposeMatMul", hidden, make.floats(width, width, scale=0.05), transB=1)
    yield contrib("Trilu", make.fed(4, tokens, tokens))
    numbers = make.integers(0, 1000, make.pick(16, 20_000)).astype(np.float32)
    yield contrib("Unique", Fed(numbers), outputs=3)
