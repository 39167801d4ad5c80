"""Elementwise operators, reductions, ranking, products and signals."""

from collections.abc import Iterator

import numpy as np

from benchmarks.operator_cases.case import Case, Fed, Inputs, case

_UNARY = """Abs Acos Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin
    Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu Identity Dropout"""
_BINARY = "Add Sub Mul Div Pow Min Max Sum Mean Equal Less Greater LessOrEqual GreaterOrEqual PRelu"
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"


def elementwise(make: Inputs) -> Iterator[Case]:
    shape = make.hidden.array.shape
    x, y = (Fed(make.uniform(0.05, 0.95, *shape)) for _ in range(2))
    i, j = (Fed(make.integers(1, 1000, *shape)) for _ in range(2))
    p, q = (Fed(make.floats(*shape) > 0) for _ in range(2))
    yield from (case(name, x) for name in _UNARY.split())
    yield from (case(name, x, y) for name in _BINARY.split())
    yield from (case(name, p, q) for name in ("And", "Or", "Xor"))
    yield from (case(f"Bitwise{name}", i, j) for name in ("And", "Or", "Xor"))
    yield from (case(f"{name}/int64", i, j) for name in ("Add", "Mul", "Div", "Mod"))
    wide = Fed(x.array.astype(np.float64))
    yield from (case(f"{name}/float64", wide) for name in ("Exp", "Log", "Sqrt", "Sigmoid", "Tanh"))
    yield case("Acosh", Fed(x.array + 1))
    yield case("BitShift", Fed(make.bytes(*shape)), np.uint8(3), direction="RIGHT")
    yield case("BitwiseNot", i)
    yield case("BitCast", x, to=6)
    yield case("Cast/float16", x, to=10)
    yield case("Cast/int64", x, to=7)
    yield case("CastLike", i, np.float32(0))
    yield case("Clip", x, np.float32(0.2), np.float32(0.8))
    yield case("Mod", x, y, fmod=1)
    yield case("Not", p)
    yield case("Pow/square", x, np.float32(2))
    yield case("Where", p, x, y)


def reductions(make: Inputs) -> Iterator[Case]:
    x = Fed(make.uniform(0.9, 1.1, *make.hidden.array.shape))
    yield from (case(f"Reduce{name}", x, [-1]) for name in _REDUCTIONS.split())
    yield from (case(f"Reduce{name}/columns", x, [1]) for name in ("Max", "Mean", "Prod"))
    yield case("ReduceSum/all", x)
    yield case("ReduceMax/short", make.fed(make.pick(8, 50_000), 4), [1])
    yield case("CumSum", x, -1)
    yield case("CumSum/columns", x, 1)
    yield case("CumProd", x, -1)
    vocabulary, pixels = make.fed(1, make.pick(100, 150_000)), make.pick(8, 256)
    for name in ("ArgMax", "ArgMin"):
        yield case(name, make.fed(*make.pick((4, 32), (80, 6625))), axis=-1)
    yield case("ArgMax/channels", make.fed(1, 21, pixels, pixels), axis=1)
    yield case("ArgMax/short", make.fed(make.pick(8, 20_000), 10), axis=1)
    yield case("TopK", vocabulary, [50], outputs=2)
    yield case("TopK/boxes", make.fed(1, make.pick(100, 8400)), [make.pick(10, 300)], outputs=2)
    yield case("TopK/rows", make.fed(make.pick(4, 2048), 64), [4], outputs=2)
    yield case("TopK/one", make.hidden, [1], outputs=2)
    yield case("TopK/sort", make.fed(4, count := make.pick(16, 5000)), [count], outputs=2)
    yield case("NonZero", Fed(make.image.array > 1))
    yield case("Unique", Fed(make.integers(0, 1000, make.pick(16, 20_000))), outputs=4)


def products(make: Inputs) -> Iterator[Case]:
    tokens, width = make.tokens, make.width
    w, heads = make.floats(width, width, scale=0.05), make.fed(1, 12, tokens, 64)
    scale, zero, signed_zero = np.float32(0.02), np.uint8(128), np.int8(0)
    a, b = Fed(make.bytes(tokens, width)), make.weights(width, width)
    yield case("MatMul", make.hidden, w)
    yield case("MatMul/batched", heads, make.fed(1, 12, 64, tokens))
    half = w.astype(np.float16)
    yield case("MatMul/float16", Fed(make.hidden.array.astype(np.float16)), half)
    yield case("MatMul/float16-row", Fed(half[:1]), np.tile(half, 4))
    yield case("MatMul/float64", Fed(make.hidden.array.astype(float)), w.astype(float))
    yield case("MatMul/int32", Fed(a.array.astype(np.int32)), b[:, :64].astype(np.int32))
    yield case("Gemm", make.fed(tokens, width), w, w[0], transB=1)
    yield case("Einsum", heads, heads, equation="bhqd,bhkd->bhqk")
    yield case("MatMulInteger", a, b, zero)
    yield case("QLinearMatMul", a, scale, zero, b, scale, signed_zero, np.float32(1), zero)
    yield case("QuantizeLinear", make.hidden, scale, zero)
    yield case("DequantizeLinear", a, scale, zero)
    yield case("DynamicQuantizeLinear", make.hidden, outputs=3)
    yield case("Det", make.fed(make.pick(2, 1000), 4, 4))


def signals(make: Inputs) -> Iterator[Case]:
    length, window = make.pick((512, 64), (48_000, 512))
    yield case("STFT", make.fed(1, length, 1), window // 4, make.uniform(0, 1, window), window)
    yield case("DFT", make.fed(make.pick(2, 300), window, 1), None, 1, onesided=1)
    yield from (case(f"{n}Window", Fed(np.array(window))) for n in ("Hann", "Hamming", "Blackman"))
    bands = Fed(np.array(window // 8))
    yield case("MelWeightMatrix", bands, window, 16_000, np.float32(0), np.float32(8000))


def randomness(make: Inputs) -> Iterator[Case]:
    for name in ("RandomNormal", "RandomUniform"):
        yield case(name, shape=make.hidden.array.shape)
        yield case(f"{name}Like", make.hidden)
    yield case("Bernoulli", Fed(make.uniform(0, 1, *make.hidden.array.shape)))
    yield case("Multinomial", make.fed(4, make.pick(100, 32_000)))
