"""Run a decoder: read a prompt into a KV cache, and extend a batch of sequences token by token."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from octavo.compiler.decoder_edits import last_position, let_caches_grow, quantize_caches
from octavo.dtypes.elements import Array, element
from octavo.engine.plan_cache import PlanCache
from octavo.engine.program import Program
from octavo.errors import UnsupportedError
from octavo.formats.mapping import unchanged
from octavo.generation.signature import State, read_signature
from octavo.graph.model import Port
from octavo.graph.nodes import Graph, Node
from octavo.runtime.binding import allocate_outputs
from octavo.runtime.decoding_step import DecodingStep
from octavo.runtime.kv_cache import reserving_rows
from octavo.session.feeds import input_types
from octavo.session.sources import loading, refuse_closed, release
from octavo.session.synthetic_inputs import invent_shapes

# A prompt is read this many tokens at a time, which bounds the memory of its activations.
CHUNK_TOKENS = 256
# Shorter chunks would use the kernels for decoding, which round differently. Above this length, a
# token's cache entries are the same whichever chunk computes them.
MIN_CHUNK_TOKENS = 8
_POSITIONS = ("position_ids", "cache_position")


@dataclass
class Batch:
    """The states of some sequences, and how many tokens each has. Caches have the longest length,
    and capacity for `reserved` tokens. Unless it `is_shared`, nothing else uses them.
    """

    states: list[Array]
    lengths: list[int]
    reserved: int = 0
    is_shared: bool = False


class Decoder:
    def __init__(
        self, path: Path, configured: Mapping[str, Any], threads: int | None, *, int8_cache: bool
    ) -> None:
        with loading(path) as loaded:
            identity, self._mapped = loaded.identity, loaded.identity.mapped
            self._release = weakref.finalize(self, release, identity.values)
            self._release.atexit = False
            identity.confirm()
            self.signature = signature = read_signature(loaded.model, configured)
            nodes = loaded.model.graph.nodes()
            let_caches_grow(nodes)
            self._states = _quantized(signature.states, nodes) if int8_cache else signature.states
            logits = signature.logits
            inputs, ports = zip(
                *signature.controls.values(), *((s.past, s.port) for s in self._states), strict=True
            )
            outputs = [last_position(logits) if signature.logits_rank == 3 else logits]
            graph = Graph(list(inputs), [*outputs, *(state.present for state in self._states)])
            used = [v for node in graph.nodes() for v in (*node.operands, *node.outputs)]
            identity = identity._replace(
                digest=f"{identity.digest} for generation, {int8_cache=}, {logits.name!r}",
                values=list(dict.fromkeys([*identity.values, *inputs, *used])),
                confirm=lambda: None,
            )
            program = Program(graph, input_types(ports), threads, plans=PlanCache(identity))
        self._program: Program | None = program
        self._controls = [
            (role, element(p.dtype), len(p.shape or ()))
            for role, (_, p) in signature.controls.items()
        ]
        self._empty_states = _empty_states(
            self._states, ports, program, configured.get("head_size")
        )
        self._chunk = 1 if signature.controls["input_ids"][1].shape[1] == 1 else CHUNK_TOKENS  # type: ignore[index]

    def close(self) -> None:
        self._program = self._mapped = None
        self._release()

    def start(self) -> Batch:
        return Batch(self._empty_states, [0])

    def rewind(self, sequence: Batch, length: int) -> Batch:
        """Return a sequence in place of this one, with at most `length` of its tokens: that many,
        if it can."""
        length = min(length, held := sequence.lengths[0])
        has_only_caches = all(state.token_axis is not None for state in self._states)
        if length < held and (length < MIN_CHUNK_TOKENS or not has_only_caches):
            return self.start()
        if not sequence.is_shared:
            self._resize(sequence, length, length)
        states = []
        for state, x in zip(self._states, sequence.states, strict=True):
            kept = x[_window(state, slice(length))]
            states.append(kept.copy() if sequence.is_shared or kept.shape != x.shape else x)
        return Batch(states, [length])

    def _resize(self, sequence: Batch, length: int, needed: int) -> None:
        """Cut a sequence's caches, or give them capacity, without a second copy of them."""
        if executor := (self._program or refuse_closed()).decoding:
            inputs: list[Any] = [*[None] * len(self._controls), *sequence.states]
            with reserving_rows(sequence.reserved):
                executor.resize(inputs, length, needed)
            sequence.states = inputs[len(self._controls) :]

    def prefill(self, sequence: Batch, tokens: Sequence[int]) -> Array:
        """Bring one sequence up to these tokens, which begin with its own. Return the logits."""
        switch = self.signature.switch_length
        if not self._states or (switch and sequence.lengths[0] <= switch < len(tokens)):
            sequence.states, sequence.lengths = self._empty_states, [0]
        self._resize(sequence, sequence.lengths[0], len(tokens))
        while True:
            start = sequence.lengths[0]
            stop = start + self._chunk
            if switch and start <= switch < len(tokens):
                stop = max(stop, switch + 1)
            if not self._states or (self._chunk > 1 and stop + MIN_CHUNK_TOKENS > len(tokens)):
                stop = len(tokens)
            logits = self.extend(sequence, [tokens[start:stop]])
            if stop == len(tokens):
                return logits[0]

    def extend(self, batch: Batch, tokens: Sequence[Sequence[int]]) -> Array:
        """Add as many tokens to each sequence, and return float32 logits for the next ones."""
        program, count = self._program or refuse_closed(), len(tokens[0])
        feeds = self._feeds(batch.lengths, tokens)
        with unchanged(self._mapped), reserving_rows(batch.reserved):
            logits, *batch.states = program.run([*feeds.values(), *batch.states])
        batch.lengths = [length + count for length in batch.lengths]
        return logits.reshape(len(tokens), -1).astype(np.float32, copy=False)

    def follow(self, sequence: Batch, tokens: list[int]) -> Generator[Array, None, None]:
        """Yield logits for as long as the caller adds one token to `tokens` before each. The
        sequence is up to date only once this is closed."""
        while True:
            yield self.prefill(sequence, tokens)
            executor = (self._program or refuse_closed()).decoding
            if not executor or len(executor.plan.caches) < len(self._states):
                continue
            feeds = self._feeds(sequence.lengths, [tokens[-1:]])
            inputs = [*feeds.values(), *sequence.states]
            try:
                with executor.stepping(inputs) as step:
                    if step:
                        yield from self._steps(step, feeds, sequence.lengths, tokens)
            finally:
                sequence.states = inputs[len(feeds) :]

    def _steps(
        self, step: DecodingStep, feeds: dict[str, Array], lengths: list[int], tokens: list[int]
    ) -> Iterator[Array]:
        """Decode with the same arrays each time, until the step cannot go on."""
        (logits,) = allocate_outputs(step.outputs)
        if not step.point_to([*feeds.values(), logits]):
            return
        if "attention_mask" in feeds:
            step.use_ones(list(feeds).index("attention_mask"))
        set_token = feeds["input_ids"].fill
        set_positions = [feeds[role].fill for role in _POSITIONS if role in feeds]
        switch = self.signature.switch_length
        while self._program and lengths[0] != switch:
            set_token(tokens[-1])
            for set_position in set_positions:
                set_position(lengths[0])
            stamp = (mapped := self._mapped) and mapped.begin()
            try:
                if not step.run():
                    return
            finally:
                if mapped and stamp:
                    mapped.end(stamp)
            lengths[0] += 1
            yield logits

    def _feeds(self, lengths: list[int], tokens: Sequence[Sequence[int]]) -> dict[str, Array]:
        return {
            role: np.array(self._control(role, lengths, tokens), dtype, copy=None, ndmin=rank)
            for role, dtype, rank in self._controls
        }

    def _control(self, role: str, lengths: list[int], tokens: Sequence[Sequence[int]]) -> Any:
        past, count = max(lengths), len(tokens[0])
        match role:
            case "input_ids":
                return tokens
            case "attention_mask":
                mask = np.ones((len(lengths), past + count), np.int64)
                for row, length in zip(mask, lengths, strict=True):
                    if length < past:
                        (row[::-1] if self.signature.padding == "right" else row)[
                            : past - length
                        ] = 0
                return mask
            case "position_ids":
                return np.add.outer(lengths, range(count))
            case "cache_position":
                return range(past, past + count)
            case "token_type_ids":
                return np.zeros_like(tokens)
            case "use_cache_branch":
                return past > 0
        return 1  # Of the logits, only the last are to be kept.

    def join(self, sequences: Sequence[Batch]) -> Batch:
        """Return a batch of single sequences, padded to the longest."""
        if len(sequences) == 1:
            return sequences[0]
        lengths = [sequence.lengths[0] for sequence in sequences]
        states = []
        for number, state in enumerate(self._states):
            parts = [sequence.states[number] for sequence in sequences]
            if (axis := state.token_axis) is not None:
                parts = [self._padded(part, axis, max(lengths)) for part in parts]
            states.append(np.concatenate(parts, axis=state.batch_axis))
        return Batch(states, lengths)

    def _padded(self, cache: Array, axis: int, length: int) -> Array:
        widths, missing = [(0, 0)] * cache.ndim, length - cache.shape[axis]
        widths[axis] = (0, missing) if self.signature.padding == "right" else (missing, 0)
        return np.pad(cache, widths) if missing else cache

    def select(self, batch: Batch, rows: Sequence[int]) -> Batch:
        """Return some of a batch's sequences, without the padding that none of them needs."""
        lengths = [batch.lengths[row] for row in rows]
        longest = max(lengths)
        kept = slice(longest) if self.signature.padding == "right" else slice(-longest, None)
        states = [
            x[_window(state, kept)].take(rows, axis=state.batch_axis)
            for state, x in zip(self._states, batch.states, strict=True)
        ]
        return Batch(states, lengths, batch.reserved)


def _window(state: State, tokens: slice) -> tuple[slice, ...]:
    return () if state.token_axis is None else (*[slice(None)] * state.token_axis, tokens)


def _quantized(states: list[State], nodes: list[Node]) -> list[State]:
    """Return the states with each float KV cache replaced by an int8 one and its scales."""
    caches = [s for s in states if s.token_axis is not None and "int" not in s.port.dtype]
    if any(len(state.port.shape or ()) != 4 or state.token_axis != 2 for state in caches):
        raise UnsupportedError('kv_cache="int8" needs caches of [batch, heads, tokens, head size]')
    edits = quantize_caches(nodes, [(state.past, state.present) for state in caches])
    edited = [state for state in states if state not in caches]
    for state, (integers, past_scales, present_scales) in zip(caches, edits, strict=True):
        name, shape = f"{state.port.name} scales", [*(state.port.shape or ())[:3], 1]
        scales = replace(state.port, name=name, dtype="float32", shape=shape)
        edited.append(replace(state, present=integers, port=replace(state.port, dtype="int8")))
        edited.append(replace(state, past=past_scales, present=present_scales, port=scales))
    return edited


def _empty_states(
    states: list[State], ports: Sequence[Port], program: Program, head_size: Any
) -> list[Array]:
    """Files may leave even the head size free, which the configuration or compiling reveals."""
    plan = program.variants[0].executor.plan if program.variants else None
    names = {size for s in states if s.token_axis is not None for size in (s.port.shape or ())[3:]}
    sizes = {name: head_size for name in names if isinstance(name, str) and head_size}
    invented = invent_shapes(ports, sizes, plan)
    arrays = []
    for state in states:
        shape = list(invented[state.port.name])
        if not isinstance((state.port.shape or ())[state.batch_axis], int):
            shape[state.batch_axis] = 1
        if state.token_axis is not None:
            shape[state.token_axis] = 0
        arrays.append(np.zeros(shape, element(state.port.dtype)))
    return arrays
