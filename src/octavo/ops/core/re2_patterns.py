"""Regular expressions in RE2's syntax, which is the one that models use."""

import re
from functools import lru_cache
from typing import Any

from octavo.errors import InvalidValueError

# RE2's classes hold only ASCII. Each is given as the first and last characters of its ranges.
_CLASSES = {
    "alnum": "09AZaz",
    "alpha": "AZaz",
    "ascii": "\x00\x7f",
    "blank": "\t\t  ",
    "cntrl": "\x00\x1f\x7f\x7f",
    "digit": "09",
    "graph": "!~",
    "lower": "az",
    "print": " ~",
    "punct": "!/:@[`{~",
    "space": "\t\r  ",
    "upper": "AZ",
    "word": "09AZ__az",
    "xdigit": "09AFaf",
    "d": "09",
    "s": "\t\n\f\r  ",
    "w": "09AZ__az",
}
_WORD = "[0-9A-Z_a-z]"
_ESCAPE = r"\\x\{\w+\}|\\[pP]\{.*?\}|\\."
_MEMBER = re.compile(rf"\[:\^?\w+:\]|{_ESCAPE}", re.DOTALL)
_SET = rf"\[\^?+\]?+(?:{_MEMBER.pattern}|[^\]\\])*+\]"
# A quotation, a set in brackets, an escape, or the anchor of the end.
_PIECE = re.compile(rf"\\Q.*?(?:\\E|\Z)|{_SET}|{_ESCAPE}|\$", re.DOTALL)
_RUN = re.compile(rf"(?:{_SET}|\\[dswDSW]){{1,4}}\+", re.DOTALL)


def is_literal(pattern: str) -> bool:
    """Whether a pattern matches only its own text."""
    return set(pattern).isdisjoint(r"\.+*?()|[]{}^$")


def is_run(pattern: str) -> bool:
    """Whether a pattern is a few classes of characters, of which the last repeats, as `\\w\\w+` is.
    Its first match is then the longest, and is found without backtracking."""
    return _RUN.fullmatch(pattern) is not None


@lru_cache(maxsize=64)
def compile_re2(pattern: str, *, longest: bool = False) -> Any:
    """Compile a pattern for the `regex` package. Of the matches that start first, `longest`
    prefers the longest over the one that the pattern lists first."""
    import regex

    by_line = bool(re.search(r"\(\?[a-z]*m", pattern))

    def respelled(found: re.Match[str]) -> str:
        piece = found[0]
        if piece.startswith(r"\Q"):
            return regex.escape(piece[2:].removesuffix(r"\E"))
        if piece.startswith("["):
            return "[" + _MEMBER.sub(lambda member: _member(member[0]), piece[1:])
        if piece == r"\z" or (piece == "$" and not by_line):
            return r"\Z"
        if piece in (r"\b", r"\B"):
            after, before = ("!", "=") if piece == r"\b" else ("=", "!")
            return f"(?:(?<={_WORD})(?{after}{_WORD})|(?<!{_WORD})(?{before}{_WORD}))"
        return piece if _member(piece) == piece else f"[{_member(piece)}]"

    try:
        return regex.compile(_PIECE.sub(respelled, pattern), regex.POSIX if longest else 0)
    except (regex.error, RecursionError) as error:
        raise InvalidValueError(f"the pattern {pattern!r} cannot be read: {error}") from error


def _member(text: str) -> str:
    """Respell an escape or a named class as it would stand between brackets."""
    if text.startswith(r"\x{"):
        return rf"\U{text[3:-1]:0>8}"
    name = text.strip("\\[:^]")
    if name.lower() not in _CLASSES:
        return text
    codes = [ord(character) for character in _CLASSES[name.lower()]]
    if name.isupper() or "^" in text:
        codes = [0, *(code + (1 if i % 2 else -1) for i, code in enumerate(codes)), 0x10FFFF]
    ranges = zip(codes[::2], codes[1::2], strict=True)
    return "".join(rf"\U{first:08x}-\U{last:08x}" for first, last in ranges if first <= last)
