"""Operators on strings, and on encoded images."""

import numpy as np
import pytest
from support.onnx_text import assert_matches_peer, parse
from support.peer import Free, check

from octavo.errors import InvalidValueError
from octavo.ops.core.build import evaluate

WORDS = np.array([["The", "cat", "sat"]], object)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_weighted_n_grams(mode):
    text = f"""g (int64[?, ?] x) => (y) {{ y = TfIdfVectorizer<mode = "{mode}",
        min_gram_length = 1, max_gram_length = 2, max_skip_count = 2, ngram_counts = [0, 2],
        pool_int64s = [0, 2, 1, 2, 2, 2], ngram_indexes = [0, 1, 2, 3],
        weights = [0.5, 2.0, 3.0, 4.0]>(x) }}"""
    assert_matches_peer(parse(text), x=np.random.default_rng(0).integers(0, 3, (3, 9)))


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_vocabulary_is_not_mistaken_for_an_earlier_one(kind):
    fixed = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "mode": "TF"}
    fixed |= {"ngram_counts": (0,), "ngram_indexes": (0, 1)}
    pool = ["cat", ""]
    for word, count in [("sat", 1), ("dog", 0), ("The", 1)]:
        pool[1] = word
        attributes = {**fixed, "pool_strings": pool if kind is list else tuple(pool)}
        assert evaluate("TfIdfVectorizer", [WORDS], attributes)[0].tolist() == [[1, count]]


def test_string_normalizer():
    attributes = {"stopwords": ("the",), "case_change_action": "UPPER"}
    assert evaluate("StringNormalizer", [WORDS], attributes)[0].tolist() == [["CAT", "SAT"]]


def test_failures_of_other_libraries_become_our_errors():
    with pytest.raises(InvalidValueError, match="cannot be read"):
        evaluate("RegexFullMatch", [WORDS], {"pattern": "("})
    with pytest.raises(InvalidValueError, match="cannot be decoded"):
        evaluate("ImageDecoder", [np.zeros(20, np.uint8)], {})


@pytest.mark.parametrize("delimiter", [{}, {"delimiter": " "}, {"delimiter": "--"}])
@pytest.mark.parametrize("limit", [{}, {"maxsplit": 0}, {"maxsplit": 1}])
def test_string_split(delimiter, limit):
    texts = np.array([["a b  c", "", " x--y----z"], ["--", "é\tü v", "one"]], object)
    check("StringSplit", Free(texts), outputs=2, typed=False, **delimiter, **limit)


@pytest.mark.parametrize(
    "pattern",
    [
        r"\d+",
        r"\w+",
        r"[[:alpha:]_]+\z",
        r"[^[:punct:]]*",
        r"(?i)ab.",
        r"a\\z|é",
        "[[:^alpha:]]+",
        "(?i)É",
        r"\p{L}",
    ],
)
def test_patterns_mean_what_they_do_in_re2(pattern):
    texts = np.array(["12", "١٢", "é", "aB_", "a\\z", "", "ab\n"], object)
    check("RegexFullMatch", Free(texts), pattern=pattern, typed=False)
