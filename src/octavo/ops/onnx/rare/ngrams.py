"""Counting a vocabulary's n-grams in rows of tokens."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, repeat
from typing import Any, NamedTuple

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidModelError, InvalidValueError
from octavo.ops.core.build import check_fits
from octavo.ops.core.operands import check_choice
from octavo.ops.core.table import operator


class _Level(NamedTuple):
    """One level of a trie. A node's key is its parent's position times the number of tokens, plus
    its own token's number. The keys ascend, and a node that is only a prefix has column -1."""

    keys: Array
    columns: Array


class _Vectorizer:
    def __init__(self, attributes: Mapping[str, Any]) -> None:
        check_choice("mode", attributes["mode"], ("TF", "IDF", "TFIDF"))
        self.mode, self.most_skipped = attributes["mode"], attributes["max_skip_count"]
        if self.most_skipped < 0:
            raise InvalidModelError(f"max_skip_count cannot be {self.most_skipped}")
        self.shortest = attributes["min_gram_length"]
        self.of_strings = bool(attributes["pool_strings"])
        pool = attributes["pool_strings"] or attributes["pool_int64s"]
        self.numbers = dict(zip(dict.fromkeys(pool), count(), strict=False))
        grams = _grams(self._numbered(pool), attributes["ngram_counts"])
        columns, total = np.array(attributes["ngram_indexes"], np.int64), sum(map(len, grams))
        if len(columns) != total or not total or columns.min() < 0:
            raise InvalidModelError(f"ngram_indexes must give a column to each of {total} n-grams")
        check_fits(np.dtype(np.float32), (width := int(columns.max()) + 1,))
        self.scales = np.ones(width, np.float32)
        if attributes["weights"] and self.mode != "TF":
            self.scales[columns] = attributes["weights"]
        self.levels = [*self._trie(grams, columns)][: max(attributes["max_gram_length"], 0)]

    def __call__(self, x: Array) -> Array:
        if x.ndim not in (1, 2):
            raise InvalidValueError(f"X has shape {list(x.shape)}, but must have 1 or 2 axes")
        if x.dtype.hasobject != self.of_strings:
            pool = "pool_strings" if x.dtype.hasobject else "pool_int64s"
            raise InvalidModelError(f"X is {x.dtype}, but there is no {pool}")
        shape = (*x.shape[:-1], len(self.scales))
        check_fits(self.scales.dtype, shape)
        y = np.zeros(shape, np.float32)
        flat, tokens = y.reshape(-1), self._numbered(x.ravel().tolist())
        if matches := [*self._matches(tokens, x.shape[-1])]:
            starts, columns = map(np.concatenate, zip(*matches, strict=True))
            found = starts // x.shape[-1] * len(self.scales) + columns
            np.add.at(flat, found, np.float32(1))
            flat[found] = self.scales[columns] * (1 if self.mode == "IDF" else flat[found])
        return y

    def _numbered(self, tokens: Sequence[Any]) -> Array:
        """Return each token's number, or -1."""
        return np.fromiter(map(self.numbers.get, tokens, repeat(-1)), np.int64, len(tokens))

    def _trie(self, grams: list[Array], columns: Array) -> Iterator[_Level]:
        """The first level has every token, so that a token's number is its position there."""
        nodes = np.zeros(len(columns), np.int64)
        for depth in range(max(n for n, listed in enumerate(grams, 1) if len(listed))):
            keys = nodes * len(self.numbers) + np.concatenate([g[:, depth] for g in grams[depth:]])
            distinct = np.unique(keys) if depth else np.arange(len(self.numbers))
            level = _Level(distinct, np.full(len(distinct), -1))
            nodes, ending = np.searchsorted(distinct, keys), len(grams[depth])
            level.columns[nodes[:ending]] = columns[:ending]
            nodes, columns = nodes[ending:], columns[ending:]
            yield level

    def _matches(self, tokens: Array, row_length: int) -> Iterator[tuple[Array, Array]]:
        """Yield where some n-grams start, and their columns."""
        known = np.flatnonzero(tokens >= 0)
        most_skipped = min(self.most_skipped, row_length) if len(self.levels) > 1 else 0
        for step in range(1, most_skipped + 2):
            starts, nodes = known, tokens[known]
            for depth, level in enumerate(self.levels):
                if depth:
                    inside = starts % row_length < row_length - depth * step
                    starts = starts[inside]
                    following = tokens[starts + depth * step]
                    keys = nodes[inside] * len(self.numbers) + following
                    nodes = np.minimum(level.keys.searchsorted(keys), len(level.keys) - 1)
                    goes_on = (level.keys[nodes] == keys) & (following >= 0)
                    starts, nodes = starts[goes_on], nodes[goes_on]
                if depth + 1 >= self.shortest and (depth or step == 1):
                    columns = level.columns[nodes]
                    yield starts[columns >= 0], columns[columns >= 0]


def _grams(pool: Array, starts: Sequence[int]) -> list[Array]:
    """Return a matrix of the n-grams for each n."""
    ends = [*starts[1:], len(pool)]
    parts = [pool[max(start, 0) : max(end, 0)] for start, end in zip(starts, ends, strict=True)]
    for length, part in enumerate(parts, 1):
        if len(part) % length:
            raise InvalidModelError(f"{len(part)} tokens of the pool do not make {length}-grams")
    return [part.reshape(-1, length) for length, part in enumerate(parts, 1)]


@operator("TfIdfVectorizer", frozenset({"object", "int32", "int64"}), prepared=_Vectorizer)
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
    return _Vectorizer(locals())(X)
