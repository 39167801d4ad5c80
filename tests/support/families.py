"""A small graph for each family of kernels, shaped like a layer of a real model."""

import numpy as np

from support.nets import Net, normal, scales, whole_range

U8, I8, F32 = np.uint8, np.int8, np.float32
FAMILIES = {}


def _family(name):
    def register(outputs_of):
        def make():
            net = Net()
            return net, outputs_of(net, np.random.default_rng(0))

        FAMILIES[name] = make

    return register


def _requantized(net, rng, name, x, w, count, *rest, **attributes):
    right, result = (w, scales(rng, count), np.zeros(count, I8)), (F32(0.3), U8(100))
    return net.node(name, x, F32(0.02), U8(120), *right, *result, *rest, **attributes)


@_family("8-bit product")
def _(net, rng):
    x = net.input(whole_range(rng, U8, 15, 384), "m")
    return [_requantized(net, rng, "QLinearMatMul", x, whole_range(rng, I8, 384, 128), 128)]


@_family("dynamic product")
def _(net, rng):
    x, w = net.input(normal(rng, 15, 130), "m"), whole_range(rng, U8, 130, 70)
    y = net.node("com.microsoft.DynamicQuantizeMatMul", x, w, F32(0.002), U8(131), normal(rng, 70))
    return [net.Gelu(y)]


@_family("convolution")
def _(net, rng):
    x, w = net.input(whole_range(rng, U8, 1, 24, 7, 9), "n"), whole_range(rng, I8, 32, 24, 3, 3)
    bias = rng.integers(-9999, 9999, 32, np.int32)
    return [_requantized(net, rng, "QLinearConv", x, w, 32, bias, pads=[1] * 4)]


@_family("short product and table")
def _(net, rng):
    x = net.input(whole_range(rng, U8, 37, 24), "m")
    y = _requantized(net, rng, "QLinearMatMul", x, whole_range(rng, I8, 24, 80), 80)
    real = net.DequantizeLinear(y, F32(0.05), U8(100))
    return [net.QuantizeLinear(net.Mul(real, net.Sigmoid(real)), F32(0.03), U8(10))]


@_family("depthwise and pool")
def _(net, rng):
    x, w = net.input(whole_range(rng, U8, 1, 24, 9, 9), "n"), whole_range(rng, I8, 24, 1, 3, 3)
    y = _requantized(net, rng, "QLinearConv", x, w, 24, group=24, pads=[1] * 4)
    return [net.MaxPool(y, kernel_shape=[3, 3], strides=[2, 2])]


@_family("float product")
def _(net, rng):
    return [net.MatMul(net.input(normal(rng, 15, 100), "m"), normal(rng, 100, 128))]


@_family("4-bit product")
def _(net, rng):
    operands = net.input(normal(rng, 15, 128), "m"), whole_range(rng, U8, 64, 4, 16)
    operands += (scales(rng, 64, 4),)
    layout = {"K": 128, "N": 64, "block_size": 32, "accuracy_level": 4}
    return [net.node("com.microsoft.MatMulNBits", *operands, **layout)]


@_family("attention")
def _(net, rng):
    k, v = (net.input(normal(rng, 1, 2, 21, 64), "_ _ k") for _ in range(2))
    queries = (net.input(normal(rng, 1, 4, n, 64), f"_ _ q{n}") for n in (1, 19))
    return [net.Attention(q, k, v) for q in queries]


@_family("rows")
def _(net, rng):
    x = net.input(normal(rng, 5, 83), "m n")
    return [net.Softmax(x), net.ReduceSum(net.Tanh(x), [0]), net.Log(net.Abs(x))]


@_family("casts and copies")
def _(net, rng):
    x = net.input(1000 * normal(rng, 1, 8, 3, 21), "_ _ h w")
    casts = [net.Cast(x, to=code) for code in (2, 7, 10, 13)]
    half = net.Cast(net.input(net[casts[2]]), to=1)
    return [*casts, half, net.Round(x), net.DepthToSpace(casts[0], blocksize=2)]
