"""`TextGenerator`: prompts in, text out."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from numbers import Integral
from random import Random
from typing import Any, Literal, Self, TypedDict, Unpack, overload

from octavo.dtypes.elements import Array
from octavo.errors import InvalidTypeError, InvalidValueError
from octavo.files import FilePath
from octavo.garbage import collection_paused, return_free_memory
from octavo.generation.decoder import MIN_CHUNK_TOKENS, Batch, Decoder
from octavo.generation.drafting import Drafter, StepCosts
from octavo.generation.model_files import SideFiles, find_model
from octavo.generation.sampling import Sampler, Sampling, check_number
from octavo.generation.tokenizing import Prompt, TextStream, Vocabulary
from octavo.ops.core.operands import check_choice

# More sequences than this decode little quicker together, and each has a cache to hold.
_MAX_BATCH = 16
# A cache starts with capacity for the prompt and at most this many new tokens, and can grow.
_MAX_RESERVED_TOKENS = 512


class Options(TypedDict, total=False):
    """The keywords of `generate` and `stream`. The page on generation describes them."""

    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_tokens: Sequence[int | str] | None
    ignore_eos: bool | None
    drafts: bool | None
    template_variables: Mapping[str, Any] | None


@dataclass
class _Sequence:
    """One prompt and what has been generated for it, up to `limit` tokens in all."""

    tokens: list[int]
    limit: int
    sampler: Sampler
    stop_tokens: set[int]
    text: TextStream
    drafts: bool
    is_finished: bool = False

    @property
    def reserved(self) -> int:
        return min(self.limit, len(self.tokens) + _MAX_RESERVED_TOKENS)

    def advance(self, logits: Array) -> str:
        """Choose a token, and return the text that is now certain."""
        token = self.sampler.choose(logits)
        self.tokens.append(token)
        piece = "" if token in self.stop_tokens else self.text.add(token)
        if token in self.stop_tokens or self.text.is_stopped or len(self.tokens) >= self.limit:
            self.is_finished = True
            piece += self.text.finish()
        return piece


class TextGenerator:
    """Generates text with a decoder model.

    `model` is an ONNX or `.octavo` file, a folder that has one, or a name on the Hugging Face Hub.
    `tokenizer` is needed if no tokenizer.json comes with it: a file, a folder, a Hub name, or a
    tokenizer of the `tokenizers` or `transformers` library. With `kv_cache="int8"` the keys and
    values take about a quarter of the memory, and long contexts decode sooner.
    """

    @collection_paused()
    def __init__(
        self,
        model: FilePath,
        tokenizer: Any = None,
        threads: int | None = None,
        *,
        kv_cache: Literal["int8"] | None = None,
    ) -> None:
        check_choice("kv_cache", kv_cache, (None, "int8"))
        if threads is not None:
            check_number("threads", threads, 1, kind=Integral)
        path, files = find_model(model)
        self._vocabulary = Vocabulary(tokenizer, files)
        return_free_memory()  # Parsing a tokenizer takes three times what it keeps.
        files = self._vocabulary.files
        configured: dict[str, Any] = {}
        for section in ((), ("inputs",), ("outputs",)):
            configured |= files.settings("genai_config.json", "model", "decoder", *section)
        self._decoder = Decoder(path, configured, threads, int8_cache=kv_cache == "int8")
        return_free_memory()
        self._end_tokens = {*_end_tokens(files), *self._vocabulary.special_token("eos_token")}
        limits = _context_length(files), self._decoder.signature.rotary_length
        self.context_length: int | None = min(filter(None, limits), default=None)
        self._step_costs = StepCosts()
        # The latest sequence, for the next turn to continue. Whoever uses it takes it out.
        self._latest: deque[tuple[list[int], Batch]] = deque(maxlen=1)

    @property
    def has_chat_template(self) -> bool:
        return self._vocabulary.has_chat_template

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompt_or_messages: Prompt,
        max_new_tokens: int = ...,
        temperature: float = ...,
        **options: Unpack[Options],
    ) -> str: ...

    @overload
    def generate(
        self,
        prompt_or_messages: Sequence[Prompt],
        max_new_tokens: int = ...,
        temperature: float = ...,
        **options: Unpack[Options],
    ) -> list[str]: ...

    def generate(
        self,
        prompt_or_messages: Any,
        max_new_tokens: int = 256,
        temperature: float = 0.7,
        **options: Unpack[Options],
    ) -> str | list[str]:
        """Return the text that continues a str, or the answer to a list of messages.

        For a list of such prompts, return a list. A temperature of 0 takes the likeliest tokens.
        """
        if not _is_batch(prompt_or_messages):
            return "".join(self.stream(prompt_or_messages, max_new_tokens, temperature, **options))
        sequences = self._sequences(prompt_or_messages, max_new_tokens, temperature, options)
        pieces: dict[int, list[str]] = {id(sequence): [] for sequence in sequences}
        for group in self._groups(sequences):
            for sequence, piece in self._decode_together(group):
                pieces[id(sequence)].append(piece)
        return ["".join(parts) for parts in pieces.values()]

    def stream(
        self,
        prompt_or_messages: Prompt,
        max_new_tokens: int = 256,
        temperature: float = 0.7,
        **options: Unpack[Options],
    ) -> Iterator[str]:
        """Yield the text of `generate` in pieces, each of whole characters, as it is generated."""
        if _is_batch(prompt_or_messages):
            raise InvalidTypeError("stream takes one prompt; give a list of them to generate")
        (sequence,) = self._sequences([prompt_or_messages], max_new_tokens, temperature, options)
        return filter(None, self._decode_alone(sequence))

    def close(self) -> None:
        """Release the weights and the cache. Closing twice does no harm."""
        self._latest.clear()
        self._decoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _sequences(
        self, prompts: Sequence[Prompt], max_new_tokens: int, temperature: float, options: Options
    ) -> list[_Sequence]:
        """Check everything before any work is done."""
        for name in options:
            check_choice("an option", name, Options.__annotations__)
        given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
        check_number("max_new_tokens", max_new_tokens, 0, kind=Integral)
        check_number("seed", given.get("seed", 0), 0, kind=Integral)
        sampling = Sampling(
            temperature,
            top_k=given.get("top_k", 0),
            top_p=given.get("top_p", 1.0),
            repetition_penalty=given.get("repetition_penalty", 1.0),
        )
        stops, variables = _listed(given.get("stop", ())), given.get("template_variables", {})
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise InvalidValueError("stop must be a str or a list of them, and none may be empty")
        stop_tokens = set(map(self._vocabulary.token, _listed(given.get("stop_tokens", ()))))
        stop_tokens |= set() if given.get("ignore_eos") else self._end_tokens

        sequences = []
        for number, prompt in enumerate(prompts):
            # Python promises the same numbers for a seed in every version.
            rng = Random(f"{given['seed']} {number}" if "seed" in given else None)
            tokens = self._vocabulary.encode(prompt, variables)
            limit = len(tokens) + max_new_tokens
            if self.context_length and len(tokens) >= self.context_length:
                raise InvalidValueError(
                    f"the prompt has {len(tokens):,} tokens, but the model's context holds "
                    f"{self.context_length:,}, its answer included; shorten the prompt"
                )
            sequence = _Sequence(
                tokens,
                min(limit, self.context_length or limit),
                Sampler(sampling, tokens, rng.random),
                stop_tokens,
                TextStream(self._vocabulary, tokens, stops),
                drafts=given.get("drafts", True) and self._decoder.takes_drafts,
                is_finished=not max_new_tokens,
            )
            sequences.append(sequence)
        return sequences

    def _groups(self, sequences: list[_Sequence]) -> Iterator[list[_Sequence]]:
        """Divide sequences into batches of similar lengths."""
        signature, together = self._decoder.signature, []
        for sequence in sorted(sequences, key=lambda sequence: len(sequence.tokens)):
            # A model switches its rotary embedding for a whole batch at once.
            may_switch = signature.switch_length and sequence.limit > signature.switch_length
            if may_switch or not signature.padding or sequence.is_finished:
                yield [sequence]
            else:
                together.append(sequence)
        yield from (together[i : i + _MAX_BATCH] for i in range(0, len(together), _MAX_BATCH))

    def _cached_start(self, sequence: _Sequence, reserved: int) -> Batch:
        """Return the cache of the start that a prompt shares with the latest sequence."""
        tokens, switch = sequence.tokens, self._decoder.signature.switch_length
        try:
            earlier, batch = self._latest.pop()
        except IndexError:
            earlier, batch = [], self._decoder.start()
        pairs = enumerate(zip(earlier, tokens, strict=False))
        shared = next((i for i, (a, b) in pairs if a != b), len(earlier))
        shared = min(shared, len(tokens) - MIN_CHUNK_TOKENS)
        if switch and len(earlier) > switch >= shared:
            shared = 0
        batch = self._decoder.rewind(batch, shared)
        batch.reserved = reserved
        return batch

    def _decode_alone(self, sequence: _Sequence) -> Iterator[str]:
        if sequence.is_finished:
            return
        batch, tokens = self._cached_start(sequence, sequence.reserved), sequence.tokens
        try:
            yield sequence.advance(self._decoder.prefill(batch, tokens))
            drafter = Drafter(tokens, sequence.limit, self._step_costs) if sequence.drafts else None
            with closing(self._decoder.follow(batch, tokens, drafter)) as steps:
                while not sequence.is_finished:
                    yield sequence.advance(next(steps))
        except (GeneratorExit, KeyboardInterrupt):  # The cache is as good as after the end.
            self._latest.append((tokens[: batch.lengths[0]], batch))
            raise
        self._latest.append((tokens[: batch.lengths[0]], batch))

    def _decode_together(self, group: list[_Sequence]) -> Iterator[tuple[_Sequence, str]]:
        """Each prompt is read by itself, so that no work goes into padding."""
        if len(group) == 1:
            yield from ((group[0], piece) for piece in self._decode_alone(group[0]))
            return
        lengths, pieces = [len(sequence.tokens) for sequence in group], []

        def read(sequence: _Sequence) -> Batch:
            single = self._cached_start(sequence, len(sequence.tokens))
            logits = self._decoder.prefill(single, sequence.tokens)
            self._latest.append((list(sequence.tokens), replace(single, is_shared=True)))
            pieces.append(sequence.advance(logits))
            return single

        batch = self._decoder.join(map(read, group), lengths, max(x.reserved for x in group))
        yield from zip(group, pieces, strict=True)
        while rows := [row for row, sequence in enumerate(group) if not sequence.is_finished]:
            if (count := len(rows)) < len(group):  # The last ones take the places that are free.
                rows = [rows.pop() if group[row].is_finished else row for row in range(count)]
                batch, group = self._decoder.select(batch, rows), [group[row] for row in rows]
            logits = self._decoder.extend(batch, [sequence.tokens[-1:] for sequence in group])
            for sequence, row_logits in zip(group, logits, strict=True):
                yield sequence, sequence.advance(row_logits)


def _is_batch(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and all(
        isinstance(p, str | list | tuple) for p in prompt
    )


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple | set | frozenset) else [items]


def _end_tokens(files: SideFiles) -> list[int]:
    sources = ("generation_config.json",), ("genai_config.json", "model"), ("config.json",)
    entries = [files.settings(*source).get("eos_token_id") for source in sources]
    first = next((entry for entry in entries if entry is not None), ())
    return [token for token in _listed(first) if isinstance(token, int)]


def _context_length(files: SideFiles) -> int | None:
    config = files.settings("config.json") | files.settings("config.json", "text_config")
    lengths = [
        files.settings("genai_config.json", "model").get("context_length"),
        *map(config.get, ("max_position_embeddings", "n_positions", "max_seq_len")),
    ]
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)
