"""From prompts to tokens, and from tokens back to text as they come."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

from octavo.errors import InvalidModelError, InvalidTypeError, InvalidValueError, MissingFileError
from octavo.generation.model_files import SideFiles, find_tokenizer, needing_extra, read_text

if TYPE_CHECKING:
    from octavo.generation.chat_template import ChatTemplate

# Text to continue, its tokens, or the messages of a conversation.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

# What decoding gives for bytes that are not yet a whole character.
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Vocabulary:
    """A tokenizer with its special tokens and chat template."""

    def __init__(self, tokenizer: Any, model_files: SideFiles) -> None:
        with needing_extra():
            import tokenizers

        self.files, given = model_files, {}
        if hasattr(tokenizer, "backend_tokenizer"):  # It is from transformers.
            given = {"chat_template": tokenizer.chat_template, **tokenizer.special_tokens_map}
            tokenizer = tokenizer.backend_tokenizer
        if isinstance(tokenizer, tokenizers.Tokenizer):
            tokenizer = _parsed(tokenizer.to_str())  # The caller's own must keep its settings.
        elif tokenizer is None:
            if not (found := model_files.path("tokenizer.json")):
                raise MissingFileError(
                    f'there is no tokenizer.json in "{model_files.folders[0]}"; '
                    "give the tokenizer as a file, a folder or a Hub name"
                )
            tokenizer = _parsed(read_text(found))
        elif not isinstance(tokenizer, getattr(tokenizers, "CompiledTokenizer", ())):
            path, own = find_tokenizer(tokenizer)
            self.files = SideFiles(*model_files.folders, *own.folders)
            tokenizer = _parsed(read_text(path))
        self._tokenizer, self._encode = tokenizer, _without_length_limits(tokenizer)
        self.decode: Callable[[list[int]], str] = tokenizer.decode  # It skips special tokens.
        self._size = self._tokenizer.get_vocab_size()

        settings = self.files.settings("special_tokens_map.json")
        settings |= self.files.settings("tokenizer_config.json") | given
        self._special_tokens = {
            name: token
            for name, entry in settings.items()
            if name.endswith("_token")
            and isinstance(token := entry.get("content") if isinstance(entry, dict) else entry, str)
        }
        template = given.get("chat_template") or self.files.text("chat_template.jinja")
        self._template_source = _default_template(template or settings.get("chat_template"))

    @property
    def has_chat_template(self) -> bool:
        return self._template_source is not None

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._template_source is None:
            raise InvalidValueError("the model has no chat template; give the prompt as a str")
        with needing_extra():
            from octavo.generation.chat_template import ChatTemplate
        return ChatTemplate(self._template_source, self._special_tokens)

    def special_token(self, name: str) -> list[int]:
        """Return a list of the token that `name`, such as "eos_token", stands for, if any."""
        token = self._tokenizer.token_to_id(self._special_tokens.get(name, ""))
        return [] if token is None else [token]

    def token(self, token: int | str) -> int:
        """Check a token's number, or look up its text."""
        if not isinstance(token, str | Integral):
            raise InvalidTypeError(f"a token is an int or a str, not {type(token).__name__}")
        number = self._tokenizer.token_to_id(token) if isinstance(token, str) else int(token)
        if number is None or not 0 <= number < self._size:
            raise InvalidValueError(f"{token!r} is not one of the tokenizer's {self._size} tokens")
        return number

    def encode(self, prompt: Prompt, template_variables: Mapping[str, Any]) -> list[int]:
        if isinstance(prompt, str):
            tokens = self._encode_text(prompt, add_special_tokens=True)
        elif not isinstance(prompt, list | tuple):
            raise InvalidTypeError(
                f"a prompt is a str, or a list of messages or tokens, not {type(prompt).__name__}"
            )
        elif all(isinstance(token, Integral) for token in prompt):
            tokens = list(map(self.token, prompt))
        elif all(isinstance(message, Mapping) and "role" in message for message in prompt):
            text = self._template.render(prompt, template_variables)
            tokens = self._encode_text(text, add_special_tokens=False)
        else:
            raise InvalidTypeError('a message is a dict like {"role": "user", "content": "Hello"}')
        if not (tokens := tokens or self.special_token("bos_token")):
            raise InvalidValueError("the prompt is empty, and the model has no token to start with")
        return tokens

    def _encode_text(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidValueError(f"the prompt is not valid Unicode: {error}") from None
        return self._encode(text, add_special_tokens=add_special_tokens).ids


def _parsed(text: str) -> Any:
    """Return what encodes and decodes. From version 1 of `tokenizers` that is a compiled tokenizer;
    `transformers` requires an earlier version."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str(text)
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # The library has no class of its own.
        raise InvalidModelError(f"the tokenizer is not a valid tokenizer.json: {error}") from None


def _without_length_limits(tokenizer: Any) -> Callable[..., Any]:
    """Return a function that encodes with no padding or truncation."""
    if not hasattr(tokenizer, "no_padding"):
        return partial(tokenizer.encode, padding=None, truncation=None)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer.encode


def _default_template(entry: Any) -> str | None:
    """A configuration has one template, or a list of named ones."""
    if isinstance(entry, list):
        entry = {item.get("name"): item.get("template") for item in entry if isinstance(item, dict)}
    entry = entry.get("default") if isinstance(entry, dict) else entry
    return entry if isinstance(entry, str) and entry else None


class TextStream:
    """Turns tokens into pieces of text. It holds back part of a character, and text that may
    turn out to begin a stop string."""

    def __init__(self, vocabulary: Vocabulary, prompt: list[int], stops: Sequence[str]) -> None:
        self._decode, self._stops = vocabulary.decode, stops
        # A token's text depends on those before it, so it is decoded after the last that were
        # shown. Those must begin with a whole character, which has at most four bytes.
        tails = (prompt[-count:] for count in range(1, 5))
        self._shown = next((tail for tail in tails if _INCOMPLETE not in self._decode(tail)), [])
        self._waiting: list[int] = []
        self._held = ""
        self.is_stopped = False

    def add(self, token: int) -> str:
        self._waiting.append(token)
        text = self._waiting_text()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._shown, self._waiting = self._waiting, []
        return self._release(text, is_last=False) if self._stops else text

    def finish(self) -> str:
        """Return what was held back."""
        return "" if self.is_stopped else self._release(self._waiting_text(), is_last=True)

    def _waiting_text(self) -> str:
        before, after = self._decode(self._shown), self._decode(self._shown + self._waiting)
        # Bytes that are not UTF-8 can spoil the text of whole characters before them.
        return after[len(before) :] if after.startswith(before) else self._decode(self._waiting)

    def _release(self, text: str, *, is_last: bool) -> str:
        text = self._held + text
        if found := [position for stop in self._stops if (position := text.find(stop)) >= 0]:
            self.is_stopped = True
            return text[: min(found)]
        end = len(text)
        if not is_last:
            end = next((i for i in range(end) if self._may_stop(text[i:])), end)
        self._held = text[end:]
        return text[:end]

    def _may_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
