"""Cases of ONNX Runtime's operators for newer language models, and of its rare ones."""

from collections.abc import Iterator

import numpy as np

from benchmarks.operator_cases.case import Case, Fed, Inputs, contrib


def experts(make: Inputs) -> Iterator[Case]:
    count, width, inner = make.pick((4, 64, 32), (32, 1024, 512))
    options = {"k": make.pick(2, 4), "activation_type": "swiglu", "swiglu_fusion": 1}
    shapes = (count, 2 * inner, width), (count, width, inner)
    biases = [make.floats(*shape[:2]) for shape in shapes]

    def quantized(bits: int, block: int) -> Iterator[np.ndarray]:
        for (*rows, depth), bias in zip(shapes, biases, strict=True):
            scales = make.uniform(0.05, 0.1, *rows, *([depth // block] if block else []))
            yield from (make.bytes(*rows, depth * bits // 8), scales / 2**bits, bias)

    first, second = (make.floats(*shape, scale=0.03) for shape in shapes)
    for phase, tokens in (("prefill", make.tokens), ("decode", 1)):
        x = make.fed(tokens, width), make.fed(tokens, count)
        yield contrib(f"MoE/{phase}", *x, first, biases[0], second, biases[1], **options)
        for bits, block, level in ((4, 0, 0), (4, 32, 0), (4, 32, 4), (8, 0, 0), (8, 32, 4)):
            name = f"QMoE/{phase} {bits} bits{' blocks' * bool(block)}{' int8' * bool(level)}"
            layout = {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
            yield contrib(
                name, *x, *quantized(bits, block), accuracy_level=level, **layout, **options
            )
    scores = make.fed(make.tokens, 8 * count), make.floats(8 * count, scale=0.1)
    yield contrib("MoEGroupRouter", *scores, top_k=8, n_group=8, topk_group=4)


def recurrent_layers(make: Inputs) -> Iterator[Case]:
    heads, size = make.pick((2, 16), (16, 128))
    width, state = heads * size, make.fed(1, heads, size, size)
    for phase, tokens in (("prefill", make.tokens), ("decode", 1)):
        rows = [make.floats(1, tokens, width, scale=size**-0.5) for _ in range(3)]
        gates = (
            Fed(make.uniform(-1, 0, 1, tokens, heads)),
            Fed(make.uniform(0, 1, 1, tokens, heads)),
        )
        counts = {"q_num_heads": heads, "kv_num_heads": heads}
        yield contrib(
            f"LinearAttention/{phase}", *map(Fed, rows), state, *gates, **counts, outputs=2
        )
        split = [Fed(x.reshape(1, tokens, heads, size)) for x in rows]
        yield contrib(
            f"GatedDeltaNet/{phase}", *split, None, *gates, state, qk_l2_norm=1, outputs=2
        )
        taps, options = make.floats(3 * width, 1, 4), {"activation": "silu", "outputs": 2}
        x, past = make.fed(1, 3 * width, tokens), make.fed(1, 3 * width, 3)
        yield contrib(f"CausalConvWithState/{phase}", x, taps, None, past, **options)
    x, cell = make.pick((8, 8), (100, 256))
    weights = make.weights(1, cell, 4 * cell)
    parameters = np.float32([0.002]), np.int8([0])
    inputs = make.fed(x, 1, cell), weights, weights, *[None] * 5, *parameters, *parameters
    yield contrib("DynamicQuantizeLSTM", *inputs, hidden_size=cell)


def small_layers(make: Inputs) -> Iterator[Case]:
    hidden, tokens, width = make.hidden, make.tokens, make.width
    row, streams = make.floats(width), make.fed(1, tokens, 4, width)
    ids = Fed(make.integers(0, 500, 1, tokens, dtype=np.int32))
    tables = make.floats(500, width), make.floats(500, width)
    yield contrib("EmbedLayerNormalization", ids, None, *tables, None, row, row, outputs=2)
    blocks = make.bytes(500, width // 2), ids, make.uniform(0.01, 0.02, 500, width // 32)
    yield contrib("GatherBlockQuantized", *blocks, block_size=32)
    packed = make.bytes(width * width // 2), make.uniform(0.01, 0.02, width * width // 64)
    yield contrib("MatMulBnb4", hidden, *packed, K=width, N=width, block_size=64, quant_type=1)
    caches = make.floats(500, 16), make.floats(500, 16)
    places = make.integers(0, 500, 3, 1, tokens)
    yield contrib("RotaryEmbedding", hidden, Fed(places[0]), *caches)
    sections = {"mrope_section": [8, 4, 4], "num_heads": width // 32}
    yield contrib("MRotaryEmbedding", hidden, Fed(places), *caches, **sections)
    yield contrib("GatedAdd", hidden, hidden, make.fed(1, tokens, 1))
    yield contrib("GatedRMSNorm", hidden, make.floats(32), hidden)
    yield contrib("LinearAttentionGate", hidden, row, row, hidden, outputs=2)
    yield contrib("ScaledSiLU", hidden, alpha=0.5)
    yield contrib("BranchwiseRMSNorm", streams, row)
    yield contrib("HyperConnectionPreMix", streams, make.fed(1, tokens, 4))
    mixes = make.fed(1, tokens, 4), make.fed(1, tokens, 4, 4)
    yield contrib("HyperConnectionPostMix", streams, hidden, *mixes)
    yield contrib("EngramGate", streams, streams, hidden, *make.floats(2, 4, width))


def rare(make: Inputs) -> Iterator[Case]:
    tokens, width, boxes = make.tokens, make.width, make.pick(2, 100)
    yield contrib("CDist", make.fed(tokens, width), make.floats(4 * tokens, width))
    yield contrib("Inverse", Fed(make.floats(tokens, 4, 4) + 8 * np.eye(4, dtype=np.float32)))
    corners = Fed(make.uniform(0, 1, boxes, 4)), Fed(np.zeros(boxes, np.int32))
    yield contrib("CropAndResize", make.image, *corners, np.int32([14, 14]))
    yield contrib("UnfoldTensor", make.hidden, size=7)
    yield contrib("DynamicTimeWarping", make.fed(*make.pick((4, 16), (100, 1500))))
    history = Fed(make.integers(0, 50, 4, tokens)), make.fed(4, make.pick(50, 32_000))
    yield contrib("NGramRepeatBlock", *history, ngram_size=3)
    yield contrib("MurmurHash3", Fed(make.integers(0, 999, tokens, 32, dtype=np.int32)))
    texts = Fed(np.array(["The quick brown fox jumps over the lazy dog. " * 4] * tokens, object))
    yield contrib("Tokenizer", texts, mark=0, mincharnum=1, pad_value="#", tokenexp="[a-zA-Z0-9_]+")
