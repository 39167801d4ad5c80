"""The tokenizer and the hash that scikit-learn's text vectorizers are exported with."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial, reduce
from operator import methodcaller
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array, to_onnx
from octavo.errors import InvalidModelError, InvalidValueError, TooLargeError
from octavo.graph.assumptions import require_at_most
from octavo.graph.expression import Expr, apply, evaluate, literal, operand
from octavo.graph.nodes import TensorType, Value
from octavo.ops.core.build import call, compute, op
from octavo.ops.core.re2_patterns import compile_re2, is_literal, is_run
from octavo.ops.core.table import composite, operator
from octavo.ops.onnx.math.casting import cast_to
from octavo.ops.onnx.rare.text import padded_rows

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


def _splitter(separator: str) -> Callable[[str], Iterable[str]]:
    if separator and is_literal(separator):
        return methodcaller("split", separator)
    return partial(_split, compile_re2(separator, longest=True))


@lru_cache(maxsize=64)
def _run_finder(tokenexp: str) -> Callable[[str], list[str]]:
    """For a run of one class, it is quicker to blank out ASCII's other characters, and split."""
    pattern = compile_re2(tokenexp)
    members = {code for code in range(128) if pattern.fullmatch(chr(code))}
    if not members or any(chr(code).isspace() for code in members):
        return pattern.findall
    blanking = bytes(code if code in members else ord(" ") for code in range(256))

    def find(text: str) -> list[str]:
        if text.isascii():
            return text.encode().translate(blanking).decode().split()
        return pattern.findall(text)

    return find


def _tokenizer(
    separators: Sequence[str], tokenexp: str, shortest: int
) -> Callable[[str], list[str]]:
    if tokenexp == "." or list(separators) == [""]:
        return list
    if is_run(tokenexp) and shortest == 1:
        return _run_finder(tokenexp)
    if tokenexp:
        pattern = compile_re2(tokenexp, longest=True)
        return lambda text: [text[start:end] for start, end in _spans(pattern, text, shortest)]
    splitters = [*map(_splitter, separators)]

    def separated(text: str) -> list[str]:
        tokens = [text]
        for split in splitters:
            tokens = [part for old in tokens for part in split(old) if len(part) >= shortest]
        return tokens

    return separated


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
        rows = [*map(_tokenizer(separators, tokenexp, mincharnum), x.ravel().tolist())]
    except TimeoutError:
        raise TooLargeError("a pattern takes too long to match; remove nested repetition") from None
    if mark and any(rows):
        rows = [[_START_OF_TEXT, *row, _END_OF_TEXT] for row in rows]
    return padded_rows(rows, x.shape, pad_value)


def _rotated(x: Expr, bits: int) -> Expr:
    return apply("shift_left", x, bits) | apply("shift_right", x, 32 - bits)


def _mixed(state: Expr, word: Expr, *, is_whole: bool = True) -> Expr:
    """One round of MurmurHash3_x86_32. A last word that has fewer than four bytes gets less."""
    state ^= _rotated(word * 0xCC9E2D51, 15) * 0x1B873593
    return _rotated(state, 13) * 5 + 0xE6546B64 if is_whole else state


def _finished(state: Expr, length: int) -> Expr:
    state ^= length % 2**32
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ apply("shift_right", state, shift)) * factor
    return state ^ apply("shift_right", state, 16)


_U32 = np.dtype(np.uint32)
_HASHED = frozenset({"object", "int32", "uint32", "int64", "uint64", "float32", "float64"})


@composite("com.microsoft.MurmurHash3", _HASHED)
def murmur_hash(x: Value, *, positive: int = 1, seed: int = 0) -> Value:
    """Hash each number's bytes, or each string's UTF-8."""
    dtype, size = _U32 if positive else np.int32, x.dtype.itemsize
    if x.dtype.hasobject:
        return cast_to(call("octavo.HashStrings", x, seed=seed), dtype)

    def hashed(bits: Expr) -> Expr:
        words = (apply("shift_right", bits, shift).cast(_U32) for shift in range(0, 8 * size, 32))
        return _finished(reduce(_mixed, words, literal(seed % 2**32, _U32)), size).cast(dtype)

    return compute(hashed, op.BitCast(x, to=to_onnx(np.dtype(f"u{size}"))))


@operator("octavo.HashStrings", rule=lambda x, *, seed: TensorType(_U32, x.shape))
def hash_strings(x: Array, *, seed: int) -> Array:
    """Strings of one length are hashed together."""
    by_length: dict[int, list[int]] = {}
    keys = [text.encode() for text in x.flat]
    for position, key in enumerate(keys):
        by_length.setdefault(len(key), []).append(position)
    state, hashes = operand(0, _U32), np.empty(x.size, _U32)
    rounds = [_mixed(state, operand(1, _U32), is_whole=is_whole) for is_whole in (False, True)]
    for length, positions in by_length.items():
        joined = b"".join(keys[i] + bytes(-length % 4) for i in positions)
        words = np.frombuffer(joined, "<u4").reshape(len(positions), -(-length // 4))
        states = [np.full(len(positions), seed % 2**32, _U32)]
        for number, word in enumerate(words.T):
            states = evaluate([rounds[number < length // 4]], [*states, word])
        (hashes[positions],) = evaluate([_finished(state, length)], states)
    return hashes.reshape(x.shape)
