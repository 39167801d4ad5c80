"""Drafts change no bit of the logits or the cache, and are made only where they pay."""

from contextlib import closing
from functools import partial
from itertools import count

import numpy as np
import onnx
import pytest
from support.decoders import CONTEXT, KINDS, VOCABULARY, decoder, write_folder
from support.targets import EVERY_TARGET, choosing

import octavo as oc
from octavo.generation.decoder import Decoder
from octavo.generation.drafting import MAX_STEP_TOKENS, Drafter, StepCosts
from octavo.jit import targets
from octavo.runtime.decoding_step import DecodingStep

# What takes the place of a tiny model's last product.
BLOCKS = """
    normal = com.microsoft.SkipSimplifiedLayerNormalization(h, x, gain)
    by_head = Reshape(normal, head_shape)
    head_normal = SimplifiedLayerNormalization(by_head, head_gain)
    whole = Reshape(head_normal, whole_shape)
    active = com.microsoft.FastGelu(whole)
    logits = com.microsoft.MatMulNBits<K = 32, N = 257, block_size = 16, accuracy_level = 4>(
        active, nibbles, scales)"""
ONE_SCALE = """
    codes, scale, zero = DynamicQuantizeLinear(h)
    rounded = DequantizeLinear(codes, scale, zero)
    logits = MatMul(rounded, head)"""
ACROSS_TOKENS = """
    normal = SimplifiedLayerNormalization<axis = 1>(h, gain)
    logits = MatMul(normal, head)"""
BY_LENGTH = """
    length = Cast<to = 1>(shape)
    scaled = Div(h, length)
    logits = MatMul(scaled, head)"""


def opened(folder, kind, ending=None, int8_cache=False):
    model, rng = decoder(kind), np.random.default_rng(1)
    if ending:
        model.graph.node.pop()
        model.graph.node.extend(onnx.parser.parse_graph(f"g () => () {{{ending}}}").node)
        constants = {
            "gain": rng.random(32, np.float32),
            "head_gain": rng.random(16, np.float32),
            "head_shape": np.int64([0, -1, 16]),
            "whole_shape": np.int64([0, -1, 32]),
            "nibbles": rng.integers(0, 256, (VOCABULARY, 2, 8), np.uint8),
            "scales": rng.random(VOCABULARY * 2, np.float32),
        }
        tensors = map(onnx.numpy_helper.from_array, constants.values(), constants)
        model.graph.initializer.extend(tensors)
    onnx.save(model, folder / "model.onnx")
    return Decoder(folder / "model.onnx", {"head_size": 16}, 2, int8_cache=int8_cache)


class Oracle:
    """Knows the tokens to come. Its drafts have every length, and go wrong at every place."""

    def __init__(self, tokens, script):
        self._tokens, self._script, self._rng = tokens, script, np.random.default_rng(2)
        self.costs = StepCosts()

    def draft(self):
        length, wrong = self._rng.integers(MAX_STEP_TOKENS, size=2)
        guesses = self._script[len(self._tokens) :][:length]
        return [(token + (i == wrong)) % VOCABULARY for i, token in enumerate(guesses)]


@pytest.fixture
def counts(monkeypatch):
    """The number of tokens in each decoding step. The clock gives all steps the same time."""
    seen, run = [], DecodingStep.run
    monkeypatch.setattr(DecodingStep, "run", lambda step, n=1: seen.append(n) or run(step, n))
    monkeypatch.setattr("octavo.generation.decoder.perf_counter", count().__next__)
    return seen


@pytest.mark.parametrize(
    ("kind", "ending", "int8_cache", "target"),
    [
        ("group query", None, False, None),
        ("windowed", None, True, None),
        ("group query", BLOCKS, False, None),
        ("group query", BLOCKS, True, "avx2"),
    ],
    ids=["float", "windowed", "blocks", "blocks on avx2"],
)
def test_logits_and_caches_keep_their_bits(tmp_path, counts, kind, ending, int8_cache, target):
    """The keys are first split at 256, and the splits' size then changes every 32."""
    script = np.random.default_rng(3).integers(VOCABULARY, size=400).tolist()

    def decode(start, with_drafts):
        tokens, sequence, rows = script[:start], model.start(), []
        sequence.reserved = start + 20
        model.prefill(sequence, tokens[:-1])
        drafter = Oracle(tokens, script) if with_drafts else None
        with closing(model.follow(sequence, tokens, drafter)) as steps:
            for token in script[start : start + 100]:
                rows.append(next(steps).tobytes())
                tokens.append(token)
        return rows, sequence.lengths, [(x.shape, x.tobytes()) for x in sequence.states]

    with choosing(EVERY_TARGET[target] if target else targets.current()):
        model = opened(tmp_path, kind, ending, int8_cache)
        assert model.takes_drafts
        for start in (3, *range(244, 252)):
            assert decode(start, with_drafts=True) == decode(start, with_drafts=False)
    assert set(counts) == set(range(1, MAX_STEP_TOKENS + 1))


@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        *((kind, None) for kind in KINDS if kind not in ("group query", "windowed")),
        *(("group query", ending) for ending in (ONE_SCALE, ACROSS_TOKENS, BY_LENGTH)),
    ],
    ids=lambda x: x and x.split("=")[0].strip(),
)
def test_models_whose_steps_matter_take_no_drafts(tmp_path, kind, ending):
    assert not opened(tmp_path, kind, ending).takes_drafts


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.2, "seed": 5, "top_k": 9},
        {"temperature": 0, "repetition_penalty": 1.02},
    ],
)
def test_a_conversation_is_the_same_in_fewer_steps(tmp_path, counts, options):
    folder = write_folder(tmp_path, "windowed")

    def converse(drafts):
        counts.clear()
        generate = partial(oc.TextGenerator(folder).generate, drafts=drafts, ignore_eos=True)
        texts = [generate("Hi", 200, **options)]
        texts.append(generate("Hi", 200, stop=texts[0][-20:-8], **options))
        texts.append(generate("Hi" + texts[0][:40], 61, **options))
        texts.append(generate("ab" * (CONTEXT // 2 - 40), 1000, **options))
        return texts, list(counts)

    (expected, singles), (texts, drafted) = converse(False), converse(True)
    assert texts == expected
    assert set(singles) == {1} and len(drafted) < len(singles) - 20


def drafts_along(script, start, seconds):
    """Return the drafts for a sequence, if a step of `n` tokens takes `seconds(n)`."""
    tokens, drafts = script[:start], []
    drafter = Drafter(tokens, len(script), StepCosts())
    while len(tokens) < len(script):
        drafts.append(draft := drafter.draft())
        assert len(tokens) + len(draft) < len(script)
        drafter.costs.record(len(draft) + 1, seconds(len(draft) + 1))
        for guess in [*draft, None]:
            tokens.append(script[len(tokens)])
            if tokens[-1] != guess:
                break
    return drafts


def test_a_draft_continues_the_longest_match_and_may_overlap_itself():
    costs = StepCosts()
    assert Drafter([1, 2, 3, 4], 99, costs).draft() == []
    tokens = [1, 2, 3, 4, 5, 6, 9, 3, 7, 1, 2]
    drafter = Drafter(tokens, 99, costs)
    tokens.append(3)
    assert drafter.draft()[:2] == [4, 5]
    drafter = Drafter(tokens := [8, 2**21] * 9, 99, costs)
    tokens.append(8)
    assert drafter.draft()[:3] == [2**21, 8, 2**21]


def test_drafts_follow_their_success_and_their_cost():
    rng = np.random.default_rng(4)
    quoted, noise = rng.permutation(1000).tolist() * 2, rng.integers(30, size=2000).tolist()
    assert len(drafts_along(quoted, 1000, lambda n: 0.9 + 0.1 * n)) < 160
    for script, seconds in ((noise, lambda n: 0.8 + 0.2 * n), (quoted[:1000] + noise, float)):
        drafts = drafts_along(script, 1000, seconds)
        assert sum(seconds(len(draft) + 1) for draft in drafts) < 1.02 * (len(script) - 1000)


def test_the_cost_recovers_from_pauses():
    costs = StepCosts()
    for tokens, seconds in [(1, 1), (3, 500)] * 4:
        costs.record(tokens, seconds)
    assert 0.5 < costs.first < 1.5
    for _ in range(2000):
        costs.record(1, 1)
    assert costs.first < 0.2
