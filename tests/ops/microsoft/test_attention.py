import math

import numpy as np
import pytest
from support.peer import (
    Draw,
    Free,
    Length,
    arrays_of,
    assert_close,
    check,
    expansion,
    run_peer,
    run_symbolic,
)

from octavo.errors import InvalidValueError
from octavo.ops.core.build import evaluate

MASKS = [
    None,
    Free(np.int32([5, 2]), "b"),
    Free(np.int32([0, 3]), "b"),
    Free(np.int32([[1, 1, 0, 1, 0], [1, 0, 0, 0, 1]]), "b s"),
    Free(np.tri(5, dtype=np.int32)[None].repeat(2, axis=0), "b s s"),
]


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_masks(mask, unidirectional):
    # Adding the default of -10000 to a score costs ONNX Runtime three digits.
    draw, options = Draw(), {"num_heads": 2, "unidirectional": unidirectional, "tolerance": 3e-3}
    x, bias = Free(draw.floats(2, 5, 8), "b s"), draw.floats(24)
    relative = Free(draw.floats(1, 2, 5, 5), "_ _ s s")
    check(
        "com.microsoft.Attention", x, draw.floats(8, 24) / 3, bias, mask, None, relative, **options
    )
    check("com.microsoft.MultiHeadAttention", x, x, x, bias, mask, relative, **options)
    steps, zero = Free(draw.bytes(2, 5, 8), "b s"), np.uint8(128)
    scales = np.float32(0.01), draw.scales(24) / 5
    inputs = steps, draw.bytes(8, 24), bias, *scales, mask, zero, draw.bytes(24)
    check("com.microsoft.QAttention", *inputs, **options)


def test_attention_with_ranges_a_past_or_unequal_sizes():
    draw, name = Draw(), "com.microsoft.Attention"
    inputs = Free(draw.floats(2, 5, 8), "b s"), draw.floats(8, 24), draw.floats(24)
    ranges = Free(np.int32([5, 4, 1, 2]))
    check(name, Free(inputs[0].array), *inputs[1:], ranges, num_heads=2)
    check(name, *inputs, MASKS[1], num_heads=2, mask_filter_value=-2.0, scale=0.1)
    check(name, *inputs, num_heads=2, qkv_hidden_sizes=[6, 6, 12])
    past = Free(draw.floats(2, 2, 2, 3, 4), "_ b _ past")
    check(name, *inputs, None, past, num_heads=2, unidirectional=1, outputs=2)
    check(name, *inputs, num_heads=2, rotary_embedding_dim=32)


@pytest.mark.parametrize("features", [0, 4])
def test_attention_turns_queries_and_keys_as_gpt_neox_does(features):
    """ONNX Runtime has this only on GPUs, so its separate operators give the expected result."""
    draw = Draw()
    x, weights, past = draw.floats(2, 3, 8), draw.floats(8, 48) / 3, draw.floats(2, 2, 2, 4, 8)
    turned = features or 8
    angles = np.arange(7)[:, None] / 10000 ** (np.arange(0, turned, 2) / turned)
    tables = np.int64([4]), np.float32(np.cos(angles)), np.float32(np.sin(angles))
    q, k, v = np.split(x @ weights, 3, axis=2)
    options = {"num_heads": 2, "rotary_embedding_dim": turned}
    q, k = (run_peer("com.microsoft.RotaryEmbedding", [y, *tables], options)[0] for y in (q, k))
    inputs, options = [q, k, v, None, None, None, *past], {"num_heads": 2, "unidirectional": 1}
    y, *present = run_peer("com.microsoft.MultiHeadAttention", inputs, options, outputs=3)
    options |= {"do_rotary": 1, "rotary_embedding_dim": features, "outputs": 2}
    inputs = Free(x, "b s"), weights, None, None, Free(past, "_ b _ past")
    check("com.microsoft.Attention", *inputs, expected=[y, np.stack(present)], **options)


def test_attention_with_a_past_buffer():
    draw, name, options = Draw(), "com.microsoft.Attention", {"num_heads": 2, "unidirectional": 1}
    inputs = Free(draw.floats(2, 3, 8), "b s"), draw.floats(8, 24), draw.floats(24), None
    buffer = draw.floats(2, 2, 2, 9, 4)
    y, present = run_peer(name, [*inputs, buffer[..., :4, :]], options, outputs=2)
    expected = [y, np.concatenate([present, buffer[..., 7:, :]], axis=3)]
    past = Free(buffer, "_ b _ most"), None, Length(np.int32([4]), "past")
    options |= {"past_present_share_buffer": 1, "outputs": 2}
    check(name, *inputs, *past, expected=expected, **options)


def test_multi_head_attention_with_caches():
    draw, name = Draw(), "com.microsoft.MultiHeadAttention"
    new = [Free(draw.floats(2, 3, 8), "b s") for _ in range(3)]
    past = [Free(draw.floats(2, 2, 4, 4), "b _ past") for _ in range(2)]
    check(name, *new, None, None, None, *past, num_heads=2, unidirectional=1, outputs=3)
    check(name, *new, None, None, None, *past, num_heads=2, outputs=4)
    check(name, new[0], *past, draw.floats(24), num_heads=2)


def test_the_last_causal_query_sees_all_of_more_keys_than_queries():
    draw, name = Draw(), "com.microsoft.MultiHeadAttention"
    q, k = Free(draw.floats(2, 1, 8), "b q"), Free(draw.floats(2, 5, 8), "b k")
    check(name, q, k, k, num_heads=2, unidirectional=1)


def test_causal_queries_start_level_with_the_first_of_more_keys():
    draw, name = Draw(), "com.microsoft.MultiHeadAttention"
    q, k = Free(draw.floats(2, 3, 8), "b q"), Free(draw.floats(2, 5, 8), "b k")
    check(name, q, k, k, num_heads=2, unidirectional=1)


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_masked_scores(mask, unidirectional):
    x, options = Free(Draw().floats(2, 5, 8), "b s"), {"num_heads": 2, "tolerance": 3e-3}
    name = "com.microsoft.MultiHeadAttention"
    check(name, x, x, x, None, mask, unidirectional=unidirectional, outputs=4, **options)


@pytest.mark.parametrize("masked", [False, True])
def test_a_past_buffer_with_beams(masked):
    draw, options = Draw(), {"num_heads": 2, "outputs": 4}
    new, bias = [Free(draw.floats(4, 1, 64)) for _ in range(3)], draw.floats(192)
    past = [Free(draw.floats(4, 2, 7, 32), "_ _ most") for _ in range(2)]
    length, beams = Length(np.int32([3]), "past"), Free(draw.integers(0, 2, 2, 2, 7), "_ _ most")
    mask = Free(np.int32([[1, 0, 1, 1]] * 4)) if masked else None
    inputs = *new, bias, mask, None, *past, length, beams
    check("com.microsoft.MultiHeadAttention", *inputs, **options)
    name = "com.microsoft.DecoderMaskedMultiHeadAttention"
    options |= {"past_present_share_buffer": 1, "output_qk": 1}
    check(name, *new, mask, None, *past, length, np.int32([2]), beams, bias, **options)
    check(name, *new, mask, None, *past, length, **options)
    check(name, new[0], *past, num_heads=2)


def test_several_tokens_after_a_past_buffer():
    draw, name = Draw(), "com.microsoft.MultiHeadAttention"
    new = [*(Free(draw.floats(2, 3, 8), "b s") for _ in range(3)), None, None, None]
    past, options = draw.floats(2, 2, 2, 9, 4), {"num_heads": 2, "unidirectional": 1}
    y, *present = run_peer(name, [*new, *past[..., :4, :]], options, outputs=3)
    expected = [y, *np.concatenate([present, past[..., 7:, :]], axis=3)]
    check(name, *new, *past, Length(np.int32([4]), "past"), outputs=3, expected=expected, **options)
    with pytest.raises(InvalidValueError, match="10 tokens do not fit in a past buffer of 9"):
        check(name, *new, *past, np.int32([7]), outputs=3, expected=expected, **options)


def test_key_lengths_followed_by_the_starts_of_packed_rows():
    draw, name = Draw(), "com.microsoft.MultiHeadAttention"
    q, k = Free(draw.floats(2, 3, 8)), Free(draw.floats(2, 5, 8))
    check(name, q, k, k, None, Free(np.int32([3, 2, 0, 3, 6, 0, 5, 10])), num_heads=2)


def group_query_inputs(length, totals, capacity, *, packed=False):
    draw, batch = Draw(), len(totals)
    new = [Free(draw.floats(batch, length, width), "b s") for width in (64, 32, 32)]
    if packed:
        new = [Free(draw.floats(batch, length, 128), "b s"), None, None]
    past = [draw.floats(batch, 2, capacity, 16) for _ in range(2)]
    return [
        *new,
        *(Free(cache, "b _ past") for cache in past),
        Free(np.int32(totals) - 1, "b"),
        Length(np.array(max(totals), np.int32), "total"),
        draw.floats(16, 8),
        draw.floats(16, 8),
    ]


GQA = "com.microsoft.GroupQueryAttention"
HEADS = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
STEPS = [(5, [5, 5], 0), (5, [5, 3], 0), (1, [7, 4], 6), (3, [7], 4), (1, [4], 9), (1, [1], 0)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rotary_interleaved": 1, "scale": 0.1},
        {"local_window_size": 3},
        {"local_window_size": 0},
        {"softcap": 1.5},
        {"softcap": -1.0},
        {"smooth_softmax": 1},
    ],
)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("step", STEPS)
def test_group_query_attention(step, packed, options):
    inputs = group_query_inputs(*step, packed=packed)
    check(GQA, *inputs, outputs=3, **HEADS, **options)


@pytest.mark.parametrize("step", [STEPS[0], *STEPS[2:5]])
def test_group_query_attention_with_positions_a_bias_and_sinks(step):
    draw, (length, totals, _) = Draw(1), step
    positions = Free(draw.integers(0, 9, len(totals), length, dtype=np.int64), "b s")
    bias = Free(draw.floats(1, 4, length, max(totals)), "_ _ s total")
    inputs = *group_query_inputs(*step), positions, bias
    check(GQA, *inputs, outputs=3, **HEADS)
    check(GQA, *inputs, draw.floats(4), outputs=3, **HEADS)


@pytest.mark.parametrize("options", [{}, {"softcap": 1.0, "local_window_size": 5}])
@pytest.mark.parametrize("qk_output", [1, 2])
def test_group_query_attention_gives_its_scores(qk_output, options):
    bias = Free(Draw(1).floats(1, 4, 3, 7), "_ _ s total")
    inputs = *group_query_inputs(3, [7], 4), None, bias, Draw(2).floats(4)
    check(GQA, *inputs, outputs=4, qk_output=qk_output, **HEADS, **options)


@pytest.mark.parametrize("names", ["b", "b added"])
@pytest.mark.parametrize("step", [(1, [5, 3], 5), (5, [5], 5), (2, [5], 7)])
def test_keys_and_values_that_another_layer_has_cached(step, names):
    inputs = group_query_inputs(*step)
    inputs[1:3] = [Free(x.array[:, :0], names) for x in inputs[1:3]]
    check(GQA, *inputs, outputs=3, local_window_size=4, **HEADS)


@pytest.mark.parametrize("window", [-1, 3])
def test_padded_chunks(window):
    inputs = [*group_query_inputs(3, [7, 4, 2], 9), *[None] * 7, Free(np.int32([3, 1, 0]), "b")]
    options = HEADS | {"local_window_size": window}
    want, got = (run(GQA, inputs, options, 3) for run in (run_peer, run_symbolic))
    is_token = np.arange(3) < inputs[-1].array[:, None]
    assert_close(got[0][is_token], want[0][is_token], 2e-5)
    assert_close(np.stack(got[1:]), np.stack(want[1:]), 2e-5)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("capacity", [3, 6])
@pytest.mark.parametrize("step", [(1, [2, 7, 11]), (2, [2, 2]), (8, [8]), (4, [9]), (7, [15])])
def test_a_sliding_window_cache(step, capacity, biased):
    (length, totals), options = step, HEADS | {"local_window_size": 3, "sliding_window_cache": 1}
    bias = Free(Draw(1).floats(1, 4, length, max(totals)), "_ _ s total") if biased else None
    inputs = *group_query_inputs(*step, capacity), None, bias
    expected = run_peer(GQA, inputs, options, outputs=3)
    for row, total in enumerate(totals):
        at_once = capacity - 2
        resident = total - at_once * max(0, math.ceil((total - capacity) / at_once))
        for present in expected[1:]:
            present[row, :, resident:] = 0  # These are unspecified.
    check(GQA, *inputs, outputs=3, expected=expected, **options)


def test_a_sliding_window_cache_must_hold_its_window():
    options = HEADS | {"local_window_size": 3, "sliding_window_cache": 1}
    with pytest.raises(InvalidValueError, match="a buffer of at least 3 rows, but it has 0"):
        evaluate(GQA, arrays_of(group_query_inputs(5, [5], 0)), options, 3)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("kind", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize("step", STEPS[:5])
def test_a_quantized_cache(step, kind, bits):
    draw, inputs = Draw(1), group_query_inputs(*step)
    for past in inputs[3:5]:
        past.array = draw.bytes(*past.array.shape[:3], 2 * bits).view("u1" if bits == 4 else "i1")
    shape = (1,) if kind == "PER_TENSOR" else (1, 2, 1, 16)
    scales = [draw.scales(*shape) * (16 if bits == 4 else 1) for _ in range(2)]
    options = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    check(GQA, *inputs, None, None, None, *scales, outputs=3, tolerance=1e-4, **HEADS, **options)


def test_group_query_attention_without_a_past_or_in_float16():
    name, inputs = "com.microsoft.GroupQueryAttention", group_query_inputs(5, [5, 5], 0)
    check(name, *inputs[:3], None, None, *inputs[5:], outputs=3, **HEADS)
    check(name, *inputs[:7], outputs=3, num_heads=4, kv_num_heads=2, causal=0)
    inputs = group_query_inputs(3, [7], 4)
    for x in inputs[:5]:
        x.array = x.array.astype(np.float16)
    caches = (cache.astype(np.float16) for cache in inputs[7:])
    check(name, *inputs[:7], *caches, outputs=3, tolerance=1e-2, **HEADS)


def test_group_query_attention_normalizes_each_head():
    name, inputs = "com.microsoft.GroupQueryAttention", group_query_inputs(3, [7], 4)
    weights = Draw(1).floats(2, 16)
    normalized = []
    for x, weight in zip(inputs, weights, strict=False):
        heads = x.array.reshape(1, 3, -1, 16)
        heads = heads / np.sqrt((heads**2).mean(axis=-1, keepdims=True) + 1e-6) * weight
        normalized.append(heads.reshape(1, 3, -1))
    expected = run_peer(name, [*normalized, *inputs[2:]], HEADS, outputs=3)
    check(name, *inputs, *[None] * 5, *weights, outputs=3, expected=expected, **HEADS)


def test_group_query_attention_takes_few_steps():
    inputs = group_query_inputs(1, [7], 6, packed=True)
    nodes = expansion("com.microsoft.GroupQueryAttention", inputs, HEADS, outputs=3)
    free = {"Reshape", "Transpose", "Slice", "octavo.Sizes", "octavo.Map", "Add", "Range"}
    expected = ["Gather", "Gather", "octavo.Append", "octavo.Append", "octavo.Attention"]
    assert sorted(node for node in nodes if node not in free) == expected
