"""Counting n-grams."""

import numpy as np
import pytest
from support.onnx_text import assert_matches_peer, parse
from support.peer import Free, check

from octavo.errors import InvalidModelError
from octavo.ops.core.build import evaluate


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_weighted_n_grams(mode):
    text = f"""g (int64[?, ?] x) => (y) {{ y = TfIdfVectorizer<mode = "{mode}",
        min_gram_length = 1, max_gram_length = 2, max_skip_count = 2, ngram_counts = [0, 2],
        pool_int64s = [0, 2, 1, 2, 2, 2], ngram_indexes = [0, 1, 2, 3],
        weights = [0.5, 2.0, 3.0, 4.0]>(x) }}"""
    assert_matches_peer(parse(text), x=np.random.default_rng(0).integers(0, 3, (3, 9)))


@pytest.mark.parametrize("seed", range(40))
def test_random_vocabularies(seed):
    """An n-gram's prefix may be missing from the pool, and so may every n-gram of some length."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers([0, 0, 1], 9)
    grams = [np.unique(rng.integers(0, 4, (size, n)), axis=0) for n, size in enumerate(sizes, 1)]
    pool, x = np.concatenate(grams, axis=None), rng.integers(0, 5, (3, rng.integers(1, 30)))
    shortest, longest = sorted(rng.integers(1, 4, 2).tolist())
    attributes = {"min_gram_length": shortest, "max_gram_length": longest, "mode": "TF"}
    attributes["max_skip_count"] = seed % 3
    attributes["ngram_counts"] = [0, grams[0].size, grams[0].size + grams[1].size]
    attributes["ngram_indexes"] = rng.permutation(sum(map(len, grams))).tolist()
    check("TfIdfVectorizer", Free(x), typed=False, pool_int64s=pool.tolist(), **attributes)
    words, pool = x[0].astype(str).astype(object), pool.astype(str).tolist()
    check("TfIdfVectorizer", Free(words), typed=False, pool_strings=pool, **attributes)


BIGRAMS = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0, "mode": "TF"}
BIGRAMS |= {"ngram_counts": [0, 0], "ngram_indexes": [0], "pool_int64s": [1, 2]}


@pytest.mark.parametrize("x", [[[0, 1], [2, 0]], [[], []]])
def test_no_n_gram_spans_two_rows(x):
    assert evaluate("TfIdfVectorizer", [np.int64(x)], BIGRAMS)[0].tolist() == [[0], [0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pool_int64s": [1, 2, 3]}, "3 tokens of the pool do not make 2-grams"),
        ({"ngram_indexes": [0, 1]}, "a column to each of 1 n-grams"),
        ({"max_skip_count": -1}, "max_skip_count cannot be -1"),
        ({"pool_int64s": [], "pool_strings": ["a", "b"]}, "there is no pool_int64s"),
    ],
)
def test_a_malformed_vocabulary(change, message):
    with pytest.raises(InvalidModelError, match=message):
        evaluate("TfIdfVectorizer", [np.int64([1, 2])], BIGRAMS | change)
