"""Run a decoder: read a prompt into a KV cache, and extend a batch of sequences token by token."""

from __future__ import annotations

import math
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from octavo.compiler.decoder_edits import last_positions, let_caches_grow, quantize_caches
from octavo.dtypes.elements import Array, element
from octavo.engine.plan_cache import PlanCache
from octavo.engine.program import Program
from octavo.errors import UnsupportedError
from octavo.formats.mapping import unchanged
from octavo.generation.drafting import MAX_STEP_TOKENS, Drafter
from octavo.generation.row_wise import is_row_wise
from octavo.generation.signature import State, read_signature
from octavo.graph.model import Port
from octavo.graph.nodes import Graph, Node, Value
from octavo.runtime.decoding_step import DecodingStep
from octavo.runtime.kv_cache import KVCacheExecutor, reserving_rows
from octavo.runtime.plan import ROWS_AXIS, HostStep
from octavo.session.feeds import input_types
from octavo.session.sources import loading, refuse_closed, release
from octavo.session.synthetic_inputs import invent_shapes

# A prompt is read this many tokens at a time, which bounds the memory of its activations.
CHUNK_TOKENS = 256
# Shorter chunks would use the kernels for decoding, which round differently. Above this length, a
# token's cache entries are the same whichever chunk computes them.
MIN_CHUNK_TOKENS = MAX_STEP_TOKENS + 1
_POSITIONS = ("position_ids", "cache_position")
_BY_TOKEN = ("input_ids", "token_type_ids", "scored", *_POSITIONS)
# An input that the decoder adds. Its length says how many of a step's tokens get logits.
_SCORED = Port("scored tokens", "tensor(int64)", [1, "scored tokens"], "int64")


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
            nodes, controls = loaded.model.graph.nodes(), dict(signature.controls)
            tokens, tokens_port = controls["input_ids"]
            self._chunk = 1 if tokens_port.shape and tokens_port.shape[1] == 1 else CHUNK_TOKENS
            has_rows = signature.logits_rank == 3
            self.takes_drafts = self._chunk > 1 and has_rows and is_row_wise(signature, nodes)
            if scored := Value() if self.takes_drafts else None:
                controls["scored"] = scored, _SCORED
            let_caches_grow(nodes)
            self._states = _quantized(signature.states, nodes) if int8_cache else signature.states
            logits = signature.logits
            inputs, ports = zip(
                *controls.values(), *((s.past, s.port) for s in self._states), strict=True
            )
            outputs = [last_positions(logits, tokens, scored) if has_rows else logits]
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
            (role, element(p.dtype), len(p.shape or ())) for role, (_, p) in controls.items()
        ]
        self._empty_states = _empty_states(
            self._states, ports, program, configured.get("head_size")
        )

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
            inputs = self._inputs(sequence)
            # Ctrl-C in the middle would leave caches that are partly gone.
            lengths, sequence.states, sequence.lengths = sequence.lengths, self._empty_states, [0]
            with reserving_rows(sequence.reserved):
                executor.resize(inputs, length, needed)
            sequence.states, sequence.lengths = inputs[len(self._controls) :], lengths

    def _inputs(self, batch: Batch) -> list[Any]:
        return [*[None] * len(self._controls), *batch.states]

    @property
    def _executor(self) -> KVCacheExecutor | None:
        """The latest plan's, if every state is a cache that it can keep in storage."""
        executor = (self._program or refuse_closed()).decoding
        holds_all = executor and len(executor.plan.caches) == len(self._states)
        return executor if holds_all and not any(s.batch_axis for s in self._states) else None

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
            logits, *states = program.run([*feeds.values(), *batch.states])
        batch.states, batch.lengths = states, [length + count for length in batch.lengths]
        return logits.reshape(len(tokens), -1).astype(np.float32, copy=False)

    def follow(
        self, sequence: Batch, tokens: list[int], drafter: Drafter | None
    ) -> Generator[Array, None, None]:
        """Yield logits for as long as the caller adds one token to `tokens` before each. The
        sequence is up to date only once this is closed."""
        while True:
            yield self.prefill(sequence, tokens)
            if not (executor := self._executor):
                continue
            # NumPy's sums may depend on the number of rows.
            if drafter and any(isinstance(step, HostStep) for step in executor.plan.steps):
                drafter = None
            controls = [*self._feeds(sequence.lengths, [tokens[-1:]]).values()]
            inputs = [*controls, *sequence.states]
            try:
                with executor.stepping(inputs) as step:
                    if step:
                        yield from self._steps(step, tokens, drafter)
            finally:
                states = inputs[len(controls) :]
                sequence.states, sequence.lengths = states, [states[0].shape[ROWS_AXIS]]

    def _steps(
        self, step: DecodingStep, tokens: list[int], drafter: Drafter | None
    ) -> Iterator[Array]:
        """Decode until the step cannot go on. A draft's row joins the cache, and its logits are
        given, only once the caller has chosen that very token."""
        arrays = _StepArrays(
            step, self._feeds([step.rows], [[0] * MAX_STEP_TOKENS], MAX_STEP_TOKENS)
        )
        while self._program and (rows := step.rows) != self.signature.switch_length:
            draft = drafter.draft()[: max(0, step.spare_rows - 1)] if drafter else []
            start = perf_counter()
            if not (logits := arrays.feed([tokens[-1], *draft])):
                return
            stamp = (mapped := self._mapped) and mapped.begin()
            try:
                if not step.run(len(logits)):
                    return
            finally:
                step.rows = min(step.rows, rows + 1)
                if mapped and stamp:
                    mapped.end(stamp)
            if drafter:
                drafter.costs.record(len(logits), perf_counter() - start)
            yield logits[0]
            for number, guess in enumerate(draft, 1):
                if tokens[-1] != guess:
                    break
                step.rows += 1
                yield logits[number]

    def _feeds(
        self, lengths: list[int], tokens: Sequence[Sequence[int]], scored: int = 1
    ) -> dict[str, Array]:
        control = partial(self._control, lengths, tokens, scored)
        return {
            role: np.array(control(role), dtype, copy=None, ndmin=rank)
            for role, dtype, rank in self._controls
        }

    def _control(
        self, lengths: list[int], tokens: Sequence[Sequence[int]], scored: int, role: str
    ) -> Any:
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
            case "scored":
                return [0] * scored
            case "use_cache_branch":
                return past > 0
        return 1  # Of the logits, only the last are to be kept.

    def join(self, singles: Iterable[Batch], lengths: list[int], reserved: int = 0) -> Batch:
        """Return a batch of single sequences of these lengths, padded to the longest. If they are
        made one at a time, so that each is dropped once it is copied, they take little memory."""
        first = next(singles := iter(singles))  # Running it has shown the plan.
        singles = chain([first], singles)
        if executor := self._executor:
            each, pads_left = map(self._inputs, singles), self.signature.padding == "left"
            with reserving_rows(reserved):
                inputs = executor.join(each, len(lengths), max(lengths), pads_left=pads_left)
            return Batch(inputs[len(self._controls) :], lengths, reserved)
        sequences = list(singles)
        states = []
        for number, state in enumerate(self._states):
            parts = [sequence.states[number] for sequence in sequences]
            if (axis := state.token_axis) is not None:
                parts = [self._padded(part, axis, max(lengths)) for part in parts]
            states.append(np.concatenate(parts, axis=state.batch_axis))
        return Batch(states, lengths, reserved)

    def _padded(self, cache: Array, axis: int, length: int) -> Array:
        widths, missing = [(0, 0)] * cache.ndim, length - cache.shape[axis]
        widths[axis] = (0, missing) if self.signature.padding == "right" else (missing, 0)
        return np.pad(cache, widths) if missing else cache

    def select(self, batch: Batch, rows: Sequence[int]) -> Batch:
        """Return in place of a batch some of its sequences, without the padding that none of them
        needs. None may move to a later row, and those that stay in theirs are seldom copied."""
        lengths = [batch.lengths[row] for row in rows]
        longest = max(lengths)
        starts_alike = self.signature.padding == "right" or longest == max(batch.lengths)
        inputs, executor = self._inputs(batch), self._executor
        if starts_alike and executor and executor.select(inputs, rows, longest):
            return Batch(inputs[len(self._controls) :], lengths, batch.reserved)
        kept = slice(longest) if self.signature.padding == "right" else slice(-longest, None)
        states = [
            x[_window(state, kept)].take(rows, axis=state.batch_axis)
            for state, x in zip(self._states, batch.states, strict=True)
        ]
        return Batch(states, lengths, batch.reserved)


class _StepArrays:
    """The inputs and logits of one sequence's steps, which are the same arrays each time. `feeds`
    are those of a longest step."""

    def __init__(self, step: DecodingStep, feeds: dict[str, Array]) -> None:
        self._step, self._feeds, self._count = step, feeds, 0
        self._mask = None
        if "attention_mask" in feeds:
            self._mask = list(feeds).index("attention_mask")
            feeds["attention_mask"] = np.ones((1, step.capacity), feeds["attention_mask"].dtype)
        self._tokens = feeds["input_ids"].reshape(-1)
        self._positions = [feeds[role].reshape(-1) for role in _POSITIONS if role in feeds]
        ((self._shape, dtype),) = step.outputs
        self._logits = np.empty((MAX_STEP_TOKENS, math.prod(self._shape)), dtype)
        self._rows = list(self._logits)
        self._arrays: dict[int, list[Array]] = {}

    def feed(self, tokens: list[int]) -> list[Array]:
        """Make these the next step's tokens. Return where their logits will be, if it can run."""
        step, count = self._step, len(tokens)
        if count != self._count:
            if count not in self._arrays:
                self._arrays[count] = self._views(count)
            if not step.point_to(self._arrays[count]):
                return []
            if self._mask is not None:
                step.use_as_mask(self._mask)
            self._count = count
        for number, token in enumerate(tokens):
            self._tokens[number] = token
            for positions in self._positions:
                positions[number] = step.rows + number
        return self._rows[:count]

    def _views(self, count: int) -> list[Array]:
        feeds = (x[..., :count] if role in _BY_TOKEN else x for role, x in self._feeds.items())
        shape = self._shape if count == 1 else (1, count, -1)
        return [*feeds, self._logits[:count].reshape(shape)]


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
