"""`octavo chat`"""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import StrEnum
from functools import partial
from typing import Annotated, Any

import typer

import octavo
from octavo.cli import options
from octavo.cli.terminal import printable, working
from octavo.errors import InvalidValueError


class CacheType(StrEnum):
    INT8 = "int8"


def chat(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A decoder's file or folder, or a name on the Hub."),
    ],
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="Answer just this, and exit.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="A file, folder or Hub name, if the model has none."),
    ] = None,
    max_new_tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most tokens in an answer.")
    ] = 1024,
    temperature: Annotated[
        float, typer.Option(min=0, metavar="T", help="0 always takes the likeliest token.")
    ] = 0.7,
    top_k: Annotated[
        int | None, typer.Option(min=0, metavar="K", help="Draw from the K likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="P", help="Draw from those that make up this share."),
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(metavar="X", help="Above 1, discourages repeating a token.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, metavar="N", help="Repeats a run.")] = None,
    stop: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="End an answer before this. May be repeated."),
    ] = None,
    kv_cache: Annotated[
        CacheType | None, typer.Option(help="Keep the keys and values in this type.")
    ] = None,
    threads: options.Threads = None,
) -> None:
    """Talk to a language model.

    Each line is a message. /clear starts a new conversation, Ctrl-C cuts an answer short, and
    Ctrl-D or /exit ends the chat. A model with no chat template continues each line instead.

    \b
    octavo chat models/smollm "Why is the sky blue?"
    """
    with working("Loading"):
        cache: Any = kv_cache and kv_cache.value
        generator = octavo.TextGenerator(model, tokenizer, threads, kv_cache=cache)
    if system and not generator.has_chat_template:
        raise InvalidValueError("the model has no chat template, so it cannot take --system")
    stream = partial(
        generator.stream,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
    )
    is_interactive = prompt is None and sys.stdin.isatty()
    opening = [{"role": "system", "content": system}] if system else []
    messages = opening
    for line in _lines(is_interactive) if prompt is None else [prompt]:
        if prompt is None and line.strip() == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            pieces = stream(asked if generator.has_chat_template else line)
        except InvalidValueError as error:
            if not is_interactive:
                raise
            typer.echo(f"{printable(str(error))} (/clear starts a new conversation)", err=True)
            continue
        messages = [*asked, {"role": "assistant", "content": _show(pieces, is_interactive)}]


def _lines(is_interactive: bool) -> Iterator[str]:
    if is_interactive:
        with suppress(ImportError):  # Importing it gives `input` editing keys. Windows has its own.
            import readline  # noqa: F401
    with suppress(EOFError):
        while (line := input("> " if is_interactive else "")).strip() != "/exit":
            if line.strip():
                yield line


def _show(pieces: Iterable[str], is_interactive: bool) -> str:
    """Print an answer as it comes, and return it. Its control characters are spelled out."""
    shown = []
    with suppress(*[KeyboardInterrupt] if is_interactive else []):
        for piece in pieces:
            shown.append(piece)
            print("".join(map(_harmless, piece)), end="", flush=True)
    print(flush=True)
    return "".join(shown)


def _harmless(character: str) -> str:
    """Spaces of every kind are text, and so are the joiners in emoji and in Persian."""
    is_text = character in "\n\t\u200c\u200d" or unicodedata.category(character) == "Zs"
    return character if is_text else printable(character)
