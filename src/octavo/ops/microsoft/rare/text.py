"""The tokenizer and the hash that scikit-learn's text vectorizers are exported with."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array
from octavo.errors import InvalidModelError, InvalidValueError, TooLargeError
from octavo.graph.assumptions import require_at_most
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.re2_patterns import compile_re2
from octavo.ops.core.table import operator

_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"
# Unlike RE2, the engine backtracks, so some patterns would never finish.
_SEARCH_SECONDS = 10


def _spans(pattern: Any, text: str, shortest: int) -> Iterator[tuple[int, int]]:
    """Find each match that has `shortest` characters. After a shorter one, move on by one."""
    position = 0
    while position <= len(text):
        for found in pattern.finditer(text, position, timeout=_SEARCH_SECONDS):
            start, end = found.span()
            if end - start >= shortest:
                yield start, end
            if end - start < max(shortest, 1):
                position = start + 1
                break
        else:
            return


def _split(pattern: Any, text: str) -> Iterator[str]:
    position = 0
    for start, end in _spans(pattern, text, 0):
        yield text[position:start]
        position = max(end, start + 1)
    yield text[position:]


def _tokens(text: str, separators: Sequence[str], tokenexp: str, shortest: int) -> list[str]:
    if tokenexp == "." or list(separators) == [""]:
        return list(text)
    if tokenexp:
        spans = _spans(compile_re2(tokenexp, longest=True), text, shortest)
        return [text[start:end] for start, end in spans]
    tokens = [text]
    for separator in separators:
        pattern = compile_re2(separator, longest=True)
        tokens = [part for old in tokens for part in _split(pattern, old) if len(part) >= shortest]
    return tokens


@operator("com.microsoft.Tokenizer", frozenset({"object"}))
def tokenize(
    x: Array,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Array:
    """Split each string along a new last axis, at `separators` or into matches of `tokenexp`."""
    if bool(separators) == bool(tokenexp):
        raise InvalidModelError("give either separators or tokenexp")
    require_at_most(1, mincharnum, f"mincharnum is {mincharnum}, but must be positive")
    if tokenexp == "." or list(separators) == [""]:
        require_at_most(mincharnum, 1, "mincharnum must be 1 to split into characters")
    if x.ndim not in (1, 2):
        raise InvalidValueError(f"X has shape {list(x.shape)}, but must have 1 or 2 axes")
    if not x.size:
        return x
    try:
        rows = [_tokens(text, separators, tokenexp, mincharnum) for text in x.flat]
    except TimeoutError:
        raise TooLargeError("a pattern takes too long to match; remove nested repetition") from None
    if mark and any(rows):
        rows = [[_START_OF_TEXT, *row, _END_OF_TEXT] for row in rows]
    y = np.full((x.size, max(map(len, rows))), pad_value, object)
    for padded, row in zip(y, rows, strict=True):
        padded[: len(row)] = row
    return y.reshape(*x.shape, y.shape[1])


def _rotated(x: Array, bits: int) -> Array:
    return x << bits | x >> (32 - bits)


def _murmur3(keys: Array, seed: int) -> Array:
    """MurmurHash3_x86_32 of each row of bytes."""
    length = keys.shape[1]
    words = np.pad(keys, [(0, 0), (0, -length % 4)]).view("<u4")
    words = _rotated(words * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    state = np.full(len(keys), seed % 2**32, np.uint32)
    for number, word in enumerate(words.T):
        state ^= word
        if number < length // 4:
            state = _rotated(state, 13) * 5 + np.uint32(0xE6546B64)
    state ^= length % 2**32
    state = (state ^ state >> 16) * np.uint32(0x85EBCA6B)
    state = (state ^ state >> 13) * np.uint32(0xC2B2AE35)
    return state ^ state >> 16


def _hash_rule(x: Value, *, positive: int, **_: int) -> TensorType:
    return TensorType(np.dtype(np.uint32 if positive else np.int32), x.shape)


_HASHED = frozenset({"object", "int32", "uint32", "int64", "uint64", "float32", "float64"})


@operator("com.microsoft.MurmurHash3", _HASHED, rule=_hash_rule)
def murmur_hash(x: Array, *, positive: int = 1, seed: int = 0) -> Array:
    """Hash each number's bytes, or each string's UTF-8."""
    if x.dtype.hasobject:
        by_length: dict[int, list[int]] = {}
        keys = [text.encode() for text in x.flat]
        for position, key in enumerate(keys):
            by_length.setdefault(len(key), []).append(position)
        hashes = np.empty(x.size, np.uint32)
        for length, positions in by_length.items():
            joined = np.frombuffer(b"".join(keys[i] for i in positions), np.uint8)
            hashes[positions] = _murmur3(joined.reshape(len(positions), length), seed)
    else:
        hashes = _murmur3(x.ravel().view(np.uint8).reshape(x.size, x.itemsize), seed)
    return hashes.view(np.uint32 if positive else np.int32).reshape(x.shape)
