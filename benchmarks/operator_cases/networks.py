"""The layers of networks for images, speech and text."""

from collections.abc import Iterator

import numpy as np

from benchmarks.operator_cases.case import Case, Fed, Inputs, case, contrib


def normalizations(make: Inputs) -> Iterator[Case]:
    image, hidden = make.image, make.hidden
    by_channel, by_feature = make.uniform(1, 2, make.channels), make.uniform(1, 2, make.width)
    yield from (case(name, hidden) for name in ("Softmax", "LogSoftmax", "Hardmax"))
    yield case("Softmax/channels", image, axis=1)
    yield case("Softmax/short", make.fed(make.pick(8, 16_800), 2))
    yield case("LayerNormalization", hidden, by_feature, by_feature)
    yield case("RMSNormalization", hidden, by_feature)
    yield case("SimplifiedLayerNormalization", hidden, by_feature)
    yield case("BatchNormalization", image, *[by_channel] * 4)
    yield case("InstanceNormalization", image, by_channel, by_channel)
    yield case("GroupNormalization", image, by_channel, by_channel, num_groups=4)
    yield case("MeanVarianceNormalization", image)
    yield case("LpNormalization", hidden)
    yield case("LRN", image, size=5)
    scores, labels = make.fed(make.tokens, 1000), Fed(make.integers(0, 1000, make.tokens))
    yield case("NegativeLogLikelihoodLoss", scores, labels)
    yield case("SoftmaxCrossEntropyLoss", scores, labels)


def windows(make: Inputs) -> Iterator[Case]:
    image, channels, side = make.image, make.channels, make.side
    w, same = make.floats(channels, channels, 3, 3, scale=0.05), {"pads": [1] * 4}
    x, integers = Fed(make.bytes(*image.array.shape)), make.weights(*w.shape)
    scale, zero, halving = np.float32(0.02), np.uint8(128), {"strides": [2, 2]}
    yield case("Conv", image, w, **same)
    yield case("Conv/depthwise", image, w[:, :1].copy(), group=channels, **same)
    yield case("Conv/1d", make.fed(1, channels, side * side), w[..., 0].copy())
    yield case("ConvInteger", x, integers, zero, **same)
    yield case("QLinearConv", x, scale, zero, integers, scale, np.int8(0), np.float32(1), zero)
    yield case("ConvTranspose", image, w, **halving)
    yield case("DeformConv", image, w, make.fed(1, 18, side, side), **same)
    for name in ("MaxPool", "AveragePool", "LpPool"):
        yield case(name, image, kernel_shape=[3, 3], **same, **halving)
        yield case(f"Global{name}", image)
    heatmap = make.fed(1, 1, *make.pick((12, 16), (480, 640)))
    yield case("MaxPool/heatmap", heatmap, kernel_shape=[9, 9], pads=[4] * 4)
    volume = make.fed(1, 16, *make.pick((4, 4, 4), (16, 32, 32)))
    yield case("MaxPool/3d", volume, kernel_shape=[2] * 3, strides=[2] * 3)
    yield case("MaxPool/indices", image, kernel_shape=[2, 2], **halving, outputs=2)
    places = Fed(4 * np.arange(image.array.size).reshape(image.array.shape))
    yield case("MaxUnpool", image, places, kernel_shape=[2, 2], **halving)
    yield case("Col2Im", make.fed(1, 9 * 16, side * side), [side, side], [3, 3], **same)


def sampling(make: Inputs) -> Iterator[Case]:
    image, side = make.image, make.side
    photo, size = make.fed(1, 3, *make.pick((24, 32), (720, 1280))), make.pick(8, 224)
    for mode in ("nearest", "linear", "cubic"):
        yield case(f"Resize/{mode}-twice", image, None, np.float32([1, 1, 2, 2]), mode=mode)
        yield case(f"Resize/{mode}-photo", photo, None, None, [1, 3, size, size], mode=mode)
        grid = Fed(make.uniform(-1.1, 1.1, 1, side, side, 2))
        yield case(f"GridSample/{mode}", image, grid, mode=mode)
    for mode in ("linear", "cubic"):
        wanted, options = [1, 3, size, size], {"mode": mode, "antialias": 1}
        yield case(f"Resize/{mode}-antialias", photo, None, None, wanted, **options)
    pixels = Fed(make.bytes(1, *photo.array.shape[2:], 3))
    yield case("Resize/uint8", pixels, None, None, [1, size, size, 3], mode="linear", antialias=1)
    flow = Fed(make.uniform(-1, 1, *photo.array.shape[:1], size, size, 2))
    yield case("GridSample/warp", photo, flow, padding_mode="border", align_corners=1)
    yield case("AffineGrid", make.fed(1, 2, 3), [1, 3, size, size])


def detection(make: Inputs) -> Iterator[Case]:
    def boxes(count: int, extent: float, largest: float) -> np.ndarray:
        corners = make.uniform(0, extent - largest, count, 2)
        return np.hstack([corners, corners + make.uniform(1, largest, count, 2)])

    count, regions = make.pick((32, 4), (8400, 100))
    rois, images = boxes(regions, make.side, make.side / 2), Fed(np.zeros(regions, np.int64))
    bins = {"output_height": 7, "output_width": 7}
    yield case("RoiAlign", make.image, Fed(rois), images, sampling_ratio=2, **bins)
    yield case("RoiAlign/adaptive", make.image, Fed(rois), images, **bins)
    yield case("MaxRoiPool", make.image, Fed(np.pad(rois, [(0, 0), (1, 0)])), pooled_shape=[7, 7])
    found, overlap = Fed(boxes(count, 640, 100)[None]), np.float32([0.5])
    yield case("NonMaxSuppression", found, Fed(make.uniform(0, 1, 1, 1, count)), [300], overlap)
    scores = Fed(make.uniform(0, 1, 1, 80, count) ** 200)
    yield case("NonMaxSuppression/classes", found, scores, [100], overlap, np.float32([0.25]))


def sequences(make: Inputs) -> Iterator[Case]:
    steps, units = make.pick((4, 16), (100, 256))
    for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        w, r = (make.floats(1, gates * units, units, scale=0.03) for _ in range(2))
        yield case(name, make.fed(steps, 1, units), w, r, hidden_size=units)
    heads = [make.fed(1, 12, make.tokens, 64) for _ in range(3)]
    yield case("Attention", *heads)
    angles = make.uniform(-1, 1, 1, make.tokens, 32)
    yield case("RotaryEmbedding", heads[0], angles, angles)


def microsoft(make: Inputs) -> Iterator[Case]:
    hidden, width, heads = make.hidden, make.width, make.width // 32
    row, w = make.floats(width), make.floats(width, width, scale=0.05)
    scale, zero, signed_zero = np.float32(0.02), np.uint8(128), np.int8(0)
    a, b = Fed(make.bytes(make.tokens, width)), make.weights(width, width)
    pixels = (Fed(make.bytes(*make.image.array.shape)), scale, zero)
    yield from (contrib(name, hidden) for name in ("Gelu", "FastGelu", "QuickGelu"))
    yield contrib("BiasGelu", hidden, row)
    yield contrib("FusedMatMul", hidden, w, alpha=0.5, transB=1)
    yield contrib("FusedGemm", make.fed(make.tokens, width), w, row, activation="Relu")
    filters = make.floats(make.channels, make.channels, 3, 3, scale=0.05)
    yield contrib("FusedConv", make.image, filters, activation="Relu")
    yield contrib("SkipLayerNormalization", hidden, hidden, row, row)
    yield contrib("SkipSimplifiedLayerNormalization", hidden, hidden, row)
    yield contrib("Attention", hidden, np.tile(w, 3), np.tile(row, 3), num_heads=heads)
    yield contrib("MultiHeadAttention", hidden, hidden, hidden, num_heads=heads)
    lengths = Fed(np.int32([make.tokens - 1])), np.int32(make.tokens)
    grouped = {"num_heads": heads, "kv_num_heads": heads, "outputs": 3}
    yield contrib("GroupQueryAttention", hidden, hidden, hidden, None, None, *lengths, **grouped)
    blocks = make.bytes(width, width // 32, 16), make.uniform(0.01, 0.02, width * width // 32)
    yield contrib("MatMulNBits", hidden, *blocks, K=width, N=width, block_size=32, accuracy_level=4)
    yield contrib("DynamicQuantizeMatMul", hidden, b, scale)
    yield contrib("MatMulIntegerToFloat", a, b, scale, scale, zero)
    yield contrib("QGemm", a, scale, zero, b, scale, signed_zero)
    yield contrib("QuantizeLinear", hidden, scale, zero)
    yield contrib("DequantizeLinear", *pixels)
    yield from (contrib(f"QLinear{n}", *pixels, *pixels, scale, zero) for n in ("Add", "Mul"))
    for name in ("Sigmoid", "LeakyRelu", "GlobalAveragePool"):
        yield contrib(f"QLinear{name}", *pixels, scale, zero)
    yield contrib("QLinearAveragePool", *pixels, scale, zero, kernel_shape=[2, 2], strides=[2, 2])
    yield contrib("QLinearSoftmax", a, scale, zero, np.float32(1 / 256), np.uint8(0), opset=13)
    yield contrib("QLinearConcat", np.float32(0.03), zero, *pixels, *pixels, axis=1)
    yield contrib("NhwcMaxPool", pixels[0], kernel_shape=[2, 2], strides=[2, 2])
    condition = Fed(make.image.array > 0)
    yield contrib("QLinearWhere", condition, *pixels, *pixels, np.float32(0.03), zero)
    integers, y = make.weights(*filters.shape), (np.float32(1), zero)
    yield contrib("QLinearConv", *pixels, integers, scale, signed_zero, *y)
    projection = np.tile(b, 3), np.tile(row, 3), np.float32(0.002), scale, None, zero
    yield contrib("QAttention", Fed(a.array[None]), *projection, num_heads=heads)
    ids, table = Fed(make.integers(0, 500, 1, make.tokens, dtype=np.int32)), make.bytes(500, width)
    tables = table, table, None, table[0], table[1], None
    parameters = (x for p in (scale, zero) for x in (p, p, None, p, p))
    yield contrib("QEmbedLayerNormalization", ids, None, *tables, *parameters, outputs=2)
    token, past = make.fed(1, 1, width), make.fed(1, heads, make.tokens, 32)
    cache = past, past, Fed(np.int32([make.tokens - 1]))
    options = {"num_heads": heads, "past_present_share_buffer": 1, "outputs": 3}
    yield contrib("DecoderMaskedMultiHeadAttention", *[token] * 3, None, None, *cache, **options)
