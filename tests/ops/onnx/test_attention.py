import numpy as np
import pytest
from support.peer import Draw, Free, check, expansion

from octavo.errors import InvalidIndexError
from octavo.ops.core.build import evaluate
from octavo.ops.internal import attention as heads


def operands(draw):
    keys = (Free(draw.floats(2, 2, 5, size), "b _ k") for size in (8, 6))
    return Free(draw.floats(2, 4, 3, 8), "b _ q"), *keys


@pytest.mark.parametrize("softcap", [0.0, 1.5])
@pytest.mark.parametrize("is_causal", [0, 1])
def test_attention_with_masks_and_a_past(is_causal, softcap):
    draw, options = Draw(), {"is_causal": is_causal, "softcap": softcap}
    check("Attention", *operands(draw), Free(draw.floats(2, 1, 3, 5), "b _ q k"), **options)
    check("Attention", *operands(draw), Free(draw.floats(3, 5) > -1, "q k"), scale=0.2, **options)
    past = (Free(draw.floats(2, 2, 4, size), "b _ past") for size in (8, 6))
    check("Attention", *operands(draw), None, *past, outputs=3, **options)


def test_a_scale_of_zero_weighs_every_key_alike():
    q, k, v = operands(Draw())
    means = v.array.mean(axis=2, keepdims=True).repeat(2, axis=1).repeat(3, axis=2)
    check("Attention", q, k, v, scale=0.0, expected=[means])


def test_a_causal_mask_is_never_built():
    nodes = expansion("Attention", operands(Draw()), {"is_causal": 1})
    assert nodes[-1] == "octavo.Attention"
    assert "MatMul" not in nodes


def test_visible_keys_in_several_chunks(monkeypatch):
    monkeypatch.setattr(heads, "SCORE_ELEMENTS", 40)
    draw = Draw()
    q, k, v = operands(draw)
    bias, visible = draw.floats(1, 4, 3, 5), np.array([[-2, 1, 9], [5, 3, 2]], np.int32)
    bias[:, 1] = -np.inf
    scores = q.array @ k.array.repeat(2, axis=1).mT * 0.3 + bias
    weights = np.exp(scores) * (np.arange(5) < visible[:, None, :, None])
    expected = weights / weights.sum(-1, keepdims=True).clip(1e-30) @ v.array.repeat(2, axis=1)
    check("octavo.Attention", q, k, v, bias, visible, scale=0.3, expected=[expected])


def test_append():
    past, new = np.arange(1.0, 7).reshape(2, 1, 3, 1), np.full((2, 1, 1, 1), 9.0)
    (present,) = evaluate("octavo.Append", [past, new, np.int32([3, 1]), np.array(4)], {})
    assert present.reshape(2, 4).tolist() == [[1, 2, 3, 9], [4, 9, 0, 0]]
    for start, length in ((-1, 4), (4, 9), (3, 3)):
        with pytest.raises(InvalidIndexError, match="past length"):
            evaluate("octavo.Append", [past, new, np.int32([start, 0]), np.array(length)], {})


@pytest.mark.parametrize("turned", [4, 8])
@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved, turned):
    draw = Draw()
    caches = draw.floats(9, turned // 2), draw.floats(9, turned // 2)
    positions = Free(draw.integers(0, 9, 2, 3, dtype=np.int64), "b s")
    options = {"interleaved": interleaved, "rotary_embedding_dim": turned, "num_heads": 2}
    for x in Free(draw.floats(2, 3, 16), "b s"), Free(draw.floats(2, 2, 3, 8), "b _ s"):
        check("RotaryEmbedding", x, *caches, positions, **options)
        check("com.microsoft.RotaryEmbedding", x, positions, *caches, **options)
        check("com.microsoft.RotaryEmbedding", x, Free(np.array([4])), *caches, **options)
