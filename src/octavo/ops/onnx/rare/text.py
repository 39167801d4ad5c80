"""Operators on strings and on sequences of tokens."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidModelError, InvalidValueError
from octavo.graph.memoizing import memoized_by_identity
from octavo.ops.core.build import check_fits
from octavo.ops.core.operands import check_choice
from octavo.ops.core.re2_patterns import compile_re2
from octavo.ops.core.table import operator

_STRINGS = frozenset({"object"})
_CASE_CHANGES: dict[str, Any] = {"LOWER": str.lower, "UPPER": str.upper, "NONE": str}


@operator("StringConcat", _STRINGS)
def string_concat(X: Array, Y: Array) -> Array:
    return np.asarray(X + Y, object)


@operator("StringSplit", _STRINGS)
def string_split(X: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    """An empty string has no parts. With no delimiter, runs of spaces divide the parts."""

    def parts_of(text: str) -> list[str]:
        if not delimiter:
            text = text.strip(" ")
        if not text or maxsplit == 0:
            return [text] if text else []
        return re.split(re.escape(delimiter) or " +", text, maxsplit=max(maxsplit, 0))

    rows = [parts_of(text) for text in X.flat]
    counts = np.array([*map(len, rows)], np.int64).reshape(X.shape)
    width = counts.max(initial=0)
    padded = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return padded.reshape(*X.shape, width), counts


@operator("RegexFullMatch", _STRINGS)
def regex_full_match(X: Array, *, pattern: str) -> Array:
    compiled = compile_re2(pattern)
    return np.array([bool(compiled.fullmatch(text)) for text in X.flat], bool).reshape(X.shape)


@operator("StringNormalizer", _STRINGS)
def string_normalizer(
    X: Array,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "en_US",
    stopwords: Sequence[str] = (),
) -> Array:
    """Drop stop words and change case, by Unicode's rules."""
    check_choice("case_change_action", case_change_action, _CASE_CHANGES)
    if locale.startswith(("tr", "az", "lt")):  # Unicode gives only these their own case rules.
        raise InvalidValueError(f"the case rules of locale {locale} are not supported")
    if X.ndim == 0 or X.shape[:-1] not in ((), (1,)):
        raise InvalidValueError(f"X has shape {list(X.shape)}, but must be [C] or [1, C]")
    compared = _CASE_CHANGES["NONE" if is_case_sensitive else "LOWER"]
    dropped = set(map(compared, stopwords))
    kept = [_CASE_CHANGES[case_change_action](w) for w in X.flat if compared(w) not in dropped]
    return np.array(kept or [""], object).reshape(*X.shape[:-1], -1)


@operator("TfIdfVectorizer", _STRINGS | {"int32", "int64"})
def tf_idf_vectorizer(
    X: Array,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Array:
    """Count the pool's n-grams in each row."""
    check_choice("mode", mode, ("TF", "IDF", "TFIDF"))
    if X.ndim not in (1, 2):
        raise InvalidValueError(f"X has shape {list(X.shape)}, but must have 1 or 2 axes")
    pool = pool_strings if X.dtype.hasobject else pool_int64s
    attributes = tuple(pool), tuple(ngram_counts), tuple(ngram_indexes), tuple(weights)
    columns, scales = _vocabulary(*attributes)
    rows = np.atleast_2d(X).tolist()
    counts = np.zeros((len(rows), len(scales)), np.float32)
    for row, tokens in zip(counts, rows, strict=True):
        for length in range(max(min_gram_length, 1), min(max_gram_length, len(ngram_counts)) + 1):
            for step in range(1, 2 if length == 1 else min(max_skip_count, len(tokens)) + 2):
                grams = zip(*(tokens[i * step :] for i in range(length)), strict=False)
                for column in map(columns.get, grams):
                    if column is not None:
                        row[column] = 1 if mode == "IDF" else row[column] + 1
    if mode != "TF" and weights:
        counts *= scales
    return counts.reshape(*X.shape[:-1], counts.shape[1])


@memoized_by_identity
def _vocabulary(
    pool: Sequence[Any], starts: Sequence[int], indexes: Sequence[int], weights: Sequence[float]
) -> tuple[dict[tuple[Any, ...], int], Array]:
    """Return the column of each n-gram, and the weight of each column."""
    grams = _grams(pool, starts)
    if len(grams) != len(indexes) or min(indexes, default=-1) < 0:
        raise InvalidModelError(f"ngram_indexes must give a column to each of {len(grams)} n-grams")
    check_fits(np.dtype(np.float32), (max(indexes) + 1,))
    scales = np.ones(max(indexes) + 1, np.float32)
    if weights:
        scales[list(indexes)] = weights
    return dict(zip(grams, indexes, strict=True)), scales


def _grams(pool: Sequence[Any], starts: Sequence[int]) -> list[tuple[Any, ...]]:
    ends = [*starts[1:], len(pool)]
    return [
        tuple(pool[at : at + length])
        for length, (start, end) in enumerate(zip(starts, ends, strict=True), 1)
        for at in range(max(start, 0), min(end, len(pool)), length)
    ]
