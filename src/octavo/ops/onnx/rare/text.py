"""Operators on strings."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidValueError
from octavo.ops.core.operands import check_choice
from octavo.ops.core.re2_patterns import compile_re2
from octavo.ops.core.table import operator

_STRINGS = frozenset({"object"})
_CASE_CHANGES: dict[str, Any] = {"LOWER": str.lower, "UPPER": str.upper, "NONE": str}


def padded_rows(rows: Sequence[list[str]], shape: Sequence[int], pad: str) -> Array:
    """Return a row for each position in `shape`, along a new last axis."""
    width = max(map(len, rows), default=0)
    flat = [pad] * (len(rows) * width)
    for number, row in enumerate(rows):
        flat[number * width : number * width + len(row)] = row
    return np.fromiter(flat, object, len(flat)).reshape(*shape, width)


@operator("StringConcat", _STRINGS)
def string_concat(X: Array, Y: Array) -> Array:
    return np.asarray(X + Y, object)


@operator("StringSplit", _STRINGS)
def string_split(X: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    """An empty string has no parts. With no delimiter, runs of spaces divide the parts."""

    def words_of(text: str) -> list[str]:
        text = text.strip(" ")
        if "  " in text and maxsplit != 0:
            return re.split(" +", text, maxsplit=max(maxsplit, 0))
        return text.split(" ", maxsplit) if text else []

    texts: list[str] = X.ravel().tolist()
    if delimiter:
        rows = [text.split(delimiter, maxsplit) if text else [] for text in texts]
    else:
        rows = [*map(words_of, texts)]
    return padded_rows(rows, X.shape, ""), np.array([*map(len, rows)], np.int64).reshape(X.shape)


@operator("RegexFullMatch", _STRINGS)
def regex_full_match(X: Array, *, pattern: str) -> Array:
    matches = map(compile_re2(pattern).fullmatch, X.ravel().tolist())
    return np.fromiter(map(bool, matches), bool, X.size).reshape(X.shape)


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
    words, compared = X.ravel().tolist(), _CASE_CHANGES["NONE" if is_case_sensitive else "LOWER"]
    if dropped := set(map(compared, stopwords)):
        words = [word for word in words if compared(word) not in dropped]
    kept = [*map(_CASE_CHANGES[case_change_action], words)]
    return np.array(kept or [""], object).reshape(*X.shape[:-1], -1)
