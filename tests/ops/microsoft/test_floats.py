import numpy as np
import pytest
from support.peer import Draw, Free, check, expansion

from octavo.errors import OctavoError

X = Free(Draw(9).floats(2, 3, 8), "b s")


def check_microsoft(name, *inputs, **options):
    check(f"com.microsoft.{name}", *inputs, **options)


def test_activations():
    bias = Draw().floats(8)
    check_microsoft("Gelu", X)
    check_microsoft("BiasGelu", X, bias)
    check_microsoft("FastGelu", X, bias)
    check_microsoft("QuickGelu", X, alpha=1.5)


def test_fused_products():
    draw = Draw()
    check_microsoft("FusedMatMul", X, X, transB=1, alpha=0.5)
    check_microsoft("FusedMatMul", X, X, transA=1, transBatchA=1, transBatchB=1)
    matrices = Free(draw.floats(3, 4), "m"), draw.floats(4, 5), draw.floats(5)
    check_microsoft("FusedGemm", *matrices, activation="LeakyRelu", activation_alpha=0.3)
    inputs = Free(draw.floats(1, 2, 5, 5)), draw.floats(3, 2, 1, 1), draw.floats(3)
    residual = Free(draw.floats(1, 3, 5, 5))
    for activation in ("Clip", "HardSigmoid"):
        options = {"activation": activation, "activation_params": [0.1, 0.6]}
        check_microsoft("FusedConv", *inputs, residual, **options)


@pytest.mark.parametrize("skip", [(2, 3, 8), (3, 8)])
def test_skip_normalizations(skip):
    draw = Draw()
    inputs = X, Free(draw.floats(*skip)), draw.floats(8), draw.floats(8)
    check_microsoft("SkipLayerNormalization", *inputs, draw.floats(8), outputs=4)
    check_microsoft("SkipSimplifiedLayerNormalization", *inputs, outputs=4, epsilon=0.1)


def test_embeddings():
    draw = Draw()
    words, segments, mask = (Free(draw.integers(0, top, 2, 3), "b s") for top in (9, 2, 2))
    shapes = (9, 8), (9, 8), (2, 8), (8,), (8,)
    tables = [draw.floats(*shape) for shape in shapes]
    check_microsoft("EmbedLayerNormalization", words, segments, *tables, mask, outputs=3)
    tables[2] = None
    check_microsoft("EmbedLayerNormalization", words, None, *tables, None, words, outputs=2)
    tables = [draw.bytes(*shape) for shape in shapes]
    parameters = *(draw.scales() for _ in shapes), *(draw.bytes() for _ in shapes)
    check_microsoft(
        "QEmbedLayerNormalization", words, segments, *tables, mask, *parameters, outputs=2
    )


@pytest.mark.parametrize(("queries", "keys", "values"), [(4, 2, 2), (2, 2, 4), (2, 2, 2)])
def test_linear_attention(queries, keys, values):
    draw = Draw()
    q, k, v = (Free(draw.floats(2, 3, heads * 4) / 2, "b s") for heads in (queries, keys, values))
    state = Free(draw.floats(2, values, 4, 4), "b")
    gates = Free(-draw.scales(2, 3, values * 4), "b s"), Free(draw.scales(2, 3, values), "b s")
    options = {"q_num_heads": queries, "kv_num_heads": values, "outputs": 2}
    check_microsoft("LinearAttention", q, k, v, state, *gates, **options)


def test_the_layers_around_linear_attention():
    draw = Draw()
    inputs = X, draw.floats(8, 1, 3), draw.floats(8), Free(draw.floats(2, 4, 8), "b")
    options = {"channels_last": 1, "dilation": 2, "activation": "silu", "outputs": 2}
    check_microsoft("CausalConvWithState", *inputs, **options)
    check_microsoft("LinearAttentionGate", X, draw.floats(8), draw.floats(8), X, outputs=2)
    check_microsoft("GatedRMSNorm", X, draw.floats(4), X)


@pytest.mark.parametrize("layout", [0, 1])
def test_multimodal_rotary_embedding(layout):
    draw = Draw()
    x, positions = draw.floats(2, 3, 32), draw.integers(0, 9, 3, 2, 3, dtype=np.int64)
    inputs = Free(x, "b s"), Free(positions, "_ b s"), draw.floats(9, 8), draw.floats(9, 8)
    check_microsoft(
        "MRotaryEmbedding", *inputs, mrope_section=[4, 2, 2], mrope_layout=layout, num_heads=2
    )


@pytest.mark.parametrize("activation", ["Celu", "ParametricSoftplus", "ScaledTanh", "Selu"])
def test_the_activations_of_fused_gemm(activation):
    draw = Draw()
    options = {"activation_alpha": 0.3, "activation_beta": 0.4, "activation_gamma": 0.7}
    matrices = Free(draw.floats(3, 4), "m"), draw.floats(4, 5)
    check_microsoft("FusedGemm", *matrices, activation=activation, **options)


def test_the_options_of_rotary_embeddings():
    draw = Draw()
    x, positions = Free(draw.floats(2, 3, 32), "b s"), draw.integers(0, 9, 3, 2, 3, dtype=np.int64)
    caches, options = (
        (draw.floats(9, 8), draw.floats(9, 8)),
        {"num_heads": 2, "is_packed_batching": 1},
    )
    inputs = x, Free(positions[0], "b s"), *caches
    check_microsoft("RotaryEmbedding", *inputs, rotary_embedding_dim=8, **options)
    inputs = x, Free(positions, "_ b s"), *caches
    check_microsoft("MRotaryEmbedding", *inputs, mrope_section=[1, 4, 3], scale=2.0, **options)


def test_a_causal_convolution_with_several_axes_of_channels():
    draw = Draw()
    x, state = Free(draw.floats(2, 5, 2, 3), "b s"), Free(draw.floats(2, 2, 2, 3), "b")
    options = {"channels_last": 1, "state_length": 0, "state_channels_last": -1, "outputs": 2}
    check_microsoft("CausalConvWithState", x, draw.floats(6, 1, 3), None, state, **options)


def test_an_output_that_cannot_be_given_is_refused():
    ones = np.ones(8, np.float32)
    with pytest.raises(OctavoError, match="beta needs the input b"):
        expansion("com.microsoft.LinearAttentionGate", [X, ones, ones], {}, outputs=2)
    with pytest.raises(OctavoError, match="state_update is not supported"):
        expansion("com.microsoft.CausalConvWithState", [X, Draw().floats(3, 1, 2)], {}, outputs=3)


def test_gates():
    draw = Draw()
    check_microsoft("GatedAdd", X, X, Free(draw.floats(2, 3, 1), "b s"))
    check_microsoft("ScaledSiLU", X, alpha=0.3)
    check_microsoft("ScaledSiLU", X, np.float32(2), alpha=0.3)
    key, query = (Free(draw.floats(2, 3, 4, 8), "b s") for _ in range(2))
    check_microsoft("EngramGate", key, query, X, *draw.floats(3, 4, 8), outputs=2, epsilon=0.1)


@pytest.mark.parametrize("branches", [0, 4])
def test_hyper_connections(branches):
    draw = Draw()

    def tokens(*shape):
        return Free(draw.floats(2, 3, *shape), "b s")

    streams = tokens(32) if branches else tokens(4, 8)
    for scale in (None, draw.floats(8), draw.floats(32), draw.floats(4, 8)):
        check_microsoft("BranchwiseRMSNorm", streams, scale, num_branches=branches)
    for gates in (tokens(4), tokens(4, 1), tokens(4, 8)):
        options = {"num_branches": branches}
        check_microsoft("HyperConnectionPreMix", streams, gates, reduction_scale=0.5, **options)
        for mix in (None, tokens(4, 4)):
            check_microsoft("HyperConnectionPostMix", streams, X, gates, mix, **options)


@pytest.mark.parametrize("tokens", [(2, 3), (6,)])
@pytest.mark.parametrize(("gate", "keyed"), [("none", ()), ("softplus", ()), ("sigmoid", (4,))])
def test_gated_delta_net(tokens, gate, keyed):
    draw = Draw()
    names = "b s" if len(tokens) == 2 else ""
    q, k, v = (draw.floats(*tokens, *shape) for shape in ((2, 4), (2, 4), (4, 6)))
    gates = Free(-draw.scales(*tokens, 4, *keyed), names), Free(draw.floats(*tokens, 4), names)
    rest = [None, *gates, Free(draw.floats(2, 4, 6, 4), names[:1])]
    rest += [] if gate == "none" else [draw.floats(4), draw.floats(4, *keyed)]
    options = {"gate_activation": gate, "beta_activation": "sigmoid", "qk_l2_norm": 1, "outputs": 2}
    check_microsoft("GatedDeltaNet", *(Free(x, names) for x in (q, k, v)), *rest, **options)
    packed = np.concatenate([x.reshape(*tokens, -1) for x in (q, k, v)], -1)
    check_microsoft("GatedDeltaNet", Free(packed, names), None, None, *rest, scale=0.3, **options)
