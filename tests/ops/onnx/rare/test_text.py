"""Operators on strings, and on encoded images."""

import numpy as np
import pytest
from support.peer import Free, check

from octavo.errors import InvalidValueError
from octavo.ops.core.build import evaluate

WORDS = np.array([["The", "cat", "sat"]], object)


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
