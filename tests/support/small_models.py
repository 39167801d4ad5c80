"""Tiny ONNX models that reach every kernel family, weight layout and kind of stage.

Each function gives a model and feeds for it.
"""

import ml_dtypes
import numpy as np
import onnx

MODELS = {}


def _register(function):
    MODELS[function.__name__] = lambda: function(np.random.default_rng(0))
    return MODELS[function.__name__]


def model_of(text, **arrays):
    header = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} {text}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()
    )
    return model


def _floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def _scales(rng, *shape):
    return rng.uniform(0.01, 0.05, shape).astype(np.float32)


def _bytes(rng, dtype, *shape):
    return rng.integers(0, 256, shape, np.uint8).view(dtype)


@_register
def encoder(rng):
    text = """g (int64[B, T] ids) => (float[B, T, 19] y) {
        e = Gather(table, ids)
        n = LayerNormalization(e, gain, gain)
        q, s, z = DynamicQuantizeLinear(n)
        i = MatMulInteger(q, w, z, wz)
        f = Cast<to = 1>(i)
        m = Mul(s, ws)
        r = Mul(f, m)
        y = Gelu(r)
    }"""
    weights = {"table": _floats(rng, 11, 37), "gain": _floats(rng, 37), "ws": _scales(rng, 19)}
    weights |= {"w": _bytes(rng, np.uint8, 37, 19), "wz": _bytes(rng, np.uint8, 19)}
    return model_of(text, **weights), {"ids": rng.integers(0, 11, (2, 5))}


@_register
def convolutions(rng):
    text = """g (float[N, 6, H, W] x) => (float[N, 5] y) {
        q = QuantizeLinear(x, s, z)
        d = DequantizeLinear(q, s, z)
        k = DequantizeLinear<axis = 0>(w, ws)
        c = Conv<pads = [1, 1, 1, 1], strides = [1, 1], dilations = [1, 1], group = 2>(d, k)
        cq = QuantizeLinear(c, s, z)
        dq = QLinearConv<group = 8, pads = [1, 0, 1, 0], strides = [2, 1]>(
            cq, s, z, depthwise, ws, wz, s, z, bias)
        p = MaxPool<kernel_shape = [2, 2], strides = [1, 2], dilations = [1, 1]>(dq)
        f = DequantizeLinear(p, s, z)
        a = GlobalAveragePool(f)
        flat = Flatten(a)
        y = Gemm<transB = 1>(flat, last)
    }"""
    weights = {"w": _bytes(rng, np.int8, 8, 3, 3, 3), "ws": _scales(rng, 8) / 4}
    weights |= {"depthwise": _bytes(rng, np.int8, 8, 1, 3, 3), "wz": np.zeros(8, np.int8)}
    weights |= {"bias": rng.integers(-99, 99, 8, np.int32), "last": _floats(rng, 5, 8)}
    model = model_of(text, s=np.float32(0.04), z=np.uint8(120), **weights)
    return model, {"x": _floats(rng, 2, 6, 7, 8)}


@_register
def float_windows(rng):
    text = """g (float[N, 3, H, W] x) => (float[N, C, P, Q] y) {
        c = Conv<pads = [1, 2, 0, 1], strides = [2, 1], dilations = [1, 2]>(x, w)
        a = AveragePool<kernel_shape = [2, 3], pads = [1, 1, 0, 0], strides = [1, 1]>(c)
        j = Concat<axis = 1>(a, a)
        y = DepthToSpace<blocksize = 2>(j)
    }"""
    return model_of(text, w=_floats(rng, 18, 3, 3, 2)), {"x": _floats(rng, 1, 3, 9, 8)}


@_register
def blocks(rng):
    text = """g (float[T, 96] x) => (float[T, 21] y, float16[T, 21] h) {
        a = com.microsoft.MatMulNBits<K = 96, N = 40, bits = 4, block_size = 32,
            accuracy_level = 4>(x, w, ws)
        y = com.microsoft.MatMulNBits<K = 40, N = 21, bits = 4, block_size = 16>(a, v, vs, vz)
        narrow = Cast<to = 10>(a)
        h = com.microsoft.MatMulNBits<K = 40, N = 21, bits = 8, block_size = 16>(narrow, u, us)
    }"""
    short = _scales(rng, 120).astype(ml_dtypes.bfloat16).astype(np.float32)
    weights = {"w": _bytes(rng, np.uint8, 40, 3, 16), "ws": short, "vs": _scales(rng, 63)}
    weights |= {"v": _bytes(rng, np.uint8, 21, 3, 8), "vz": _bytes(rng, np.uint8, 42)}
    weights |= {"u": _bytes(rng, np.uint8, 21, 3, 16), "us": _scales(rng, 63).astype(np.float16)}
    return model_of(text, **weights), {"x": _floats(rng, 3, 96)}


@_register
def narrow_weights(rng):
    text = """g (float[T, 33] x) => (float[T, 7] y, float[T, 5] blocked) {
        q = QuantizeLinear(x, s, z)
        d = DequantizeLinear(q, s, z)
        k = DequantizeLinear(w, s)
        y = MatMul(d, k)
        b = DequantizeLinear<axis = 0, block_size = 16>(v, vs)
        blocked = MatMul(x, b)
    }"""
    w, v = (rng.integers(-8, 8, (33, n)).astype(ml_dtypes.int4) for n in (7, 5))
    model = model_of(text, w=w, v=v, vs=_scales(rng, 3, 5), s=np.float32(0.04), z=np.uint8(9))
    return model, {"x": _floats(rng, 4, 33)}


@_register
def half_weights(rng):
    text = """g (float[T, 33] x) => (float[T, 21] y) {
        first = Cast<to = 1>(w)
        second = Cast<to = 1>(v)
        h = MatMul(x, first)
        y = Gemm<transB = 1>(h, second)
    }"""
    w, v = _floats(rng, 33, 18).astype(np.float16), _floats(rng, 21, 18).astype(ml_dtypes.bfloat16)
    return model_of(text, w=w, v=v), {"x": _floats(rng, 4, 33)}


@_register
def widened_weights(rng):
    text = """g (float[1, 1, T, 33] x, float[1, 1, P, 18] past)
            => (float[1, 1, T, 21] y, float[1, 1, S, 18] present) {
        h = MatMul(x, w)
        present = Concat<axis = 2>(past, h)
        second = Transpose(v)
        y = MatMul(h, second)
    }"""
    w, v = _floats(rng, 33, 18).astype(np.float16), _floats(rng, 21, 18).astype(ml_dtypes.bfloat16)
    model = model_of(text, w=w.astype(np.float32), v=v.astype(np.float32) * 2**-30)
    return model, {"x": _floats(rng, 1, 1, 4, 33), "past": _floats(rng, 1, 1, 3, 18)}


@_register
def decoder(rng):
    text = """g (float[B, T, 32] q, float[B, T, 16] k, float[B, 1, P, 16] past, int32[B] last,
                 int64[S] mask) => (float[B, T, 32] y, float[B, 1, S, 16] keys) {
        length = Size(mask)
        total = Cast<to = 6>(length)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1,
            do_rotary = 1, local_window_size = -1>(q, k, k, past, past, last, total, cos, sin)
    }"""
    feeds = {"q": _floats(rng, 1, 2, 32), "k": _floats(rng, 1, 2, 16)}
    feeds |= {"past": _floats(rng, 1, 1, 3, 16), "last": np.array([4], np.int32)}
    feeds["mask"] = np.ones(5, np.int64)
    return model_of(text, cos=_floats(rng, 9, 8), sin=_floats(rng, 9, 8)), feeds


@_register
def attention(rng):
    text = """g (float[B, T, 16] x, float[B, 1, 1, T] mask) => (float[B, 2, U, 8] y) {
        h = Reshape(x, heads)
        q = Transpose<perm = [0, 2, 1, 3]>(h)
        k = Transpose<perm = [0, 2, 3, 1]>(h)
        s = MatMul(q, k)
        m = Add(s, mask)
        p = Softmax<axis = -1>(m)
        o = MatMul(p, q)
        y = Slice(o, start, end, axis, step)
    }"""
    numbers = {"heads": [0, 0, 2, 8], "start": [1], "end": [9], "axis": [2], "step": [2]}
    return model_of(text, **numbers), {
        "x": _floats(rng, 2, 5, 16),
        "mask": _floats(rng, 2, 1, 1, 5),
    }


@_register
def stages(rng):
    text = """g (float[T, 20] x, bool choice) => (float[U, 20] y, float[U, 20] looked_up) {
        sums = ReduceSum<keepdims = 0>(x, one)
        positive = Greater(sums, zero)
        rows = Compress<axis = 0>(x, positive)
        y = If(choice) <
            then_branch = a () => (float[U, 20] t) { t = MatMul(rows, w) },
            else_branch = b () => (float[U, 20] e) { e = MatMul(rows, tied) }>
        best = ArgMax<axis = 1, keepdims = 0>(y)
        looked_up = Gather(tied, best)
    }"""
    weights = {"w": _floats(rng, 20, 20), "tied": _floats(rng, 20, 20)}
    model = model_of(text, one=[1], zero=np.float32(0), **weights)
    return model, {"x": _floats(rng, 6, 20), "choice": np.array(True)}
