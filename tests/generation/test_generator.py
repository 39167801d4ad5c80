"""`TextGenerator` on tiny models, against ONNX Runtime without a cache."""

import json
import shutil
from functools import cache, partial
from itertools import islice

import numpy as np
import onnx
import pytest
from support.command import octavo
from support.decoders import CONTEXT, KINDS, Reference, byte_codec, byte_tokenizer, write_folder

import octavo as oc
from octavo import errors
from octavo.generation.decoder import Decoder
from octavo.runtime.executor import Executor

GREEDY = {"temperature": 0, "ignore_eos": True}
PROMPTS = ["Hi", "A longer prompt, past the window. " * 17, "Why is the sky blue", "Snow is"]
QUESTION = [{"role": "user", "content": "Why is snow white?"}]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda kind: write_folder(tmp_path_factory.mktemp("decoder"), kind))


@pytest.fixture
def folder(folders, tmp_path):
    return shutil.copytree(folders("group query"), tmp_path / "model")


@pytest.fixture
def generator(folders):
    with oc.TextGenerator(folders("group query"), threads=1) as opened:
        yield opened


@pytest.fixture
def steps(monkeypatch):
    """The shape of the tokens of each run of a model."""
    shapes, extend = [], Decoder.extend

    def recording(self, batch, tokens):
        shapes.append(np.shape(tokens))
        return extend(self, batch, tokens)

    def recording_step(self, *arguments, repeat=Decoder._steps):
        for logits in repeat(self, *arguments):
            shapes.append((1, 1))
            yield logits

    monkeypatch.setattr(Decoder, "extend", recording)
    monkeypatch.setattr(Decoder, "_steps", recording_step)
    return shapes


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_text_alone_and_in_a_batch(folders, kind, steps):
    generator, reference = oc.TextGenerator(folders(kind), threads=2), Reference(kind)
    expected = [reference.greedy(prompt, 16) for prompt in PROMPTS]
    assert [generator.generate(prompt, 16, **GREEDY) for prompt in PROMPTS] == expected
    assert generator.generate(PROMPTS, 16, **GREEDY) == expected
    assert ((4, 1) in steps) == (kind not in ("switching", "stateless"))
    assert max(length for _, length in steps) == (578 + 15 if kind == "stateless" else 256)


@pytest.mark.parametrize("kind", ["group query", "spelled out"])
def test_sequences_of_a_batch_end_one_by_one(folders, kind, steps):
    generator, options = oc.TextGenerator(folders(kind)), {"stop_tokens": [*range(0, 256, 9)]}
    alone = [generator.generate(prompt, 40, 0, **options) for prompt in PROMPTS]
    assert generator.generate(PROMPTS, 40, 0, **options) == alone
    assert len({batch for batch, _ in steps}) > 2
    assert generator.generate([]) == [] and generator.generate(PROMPTS, 0) == [""] * 4


@pytest.mark.parametrize("int8_cache", [False, True])
@pytest.mark.parametrize("kind", ["group query", "spelled out"])
def test_a_batch_starts_and_shrinks_in_one_storage(folders, kind, int8_cache):
    decoder = Decoder(folders(kind) / "model.onnx", {}, 1, int8_cache=int8_cache)
    rng, singles = np.random.default_rng(0), [decoder.start() for _ in range(5)]
    for single, length in zip(singles, lengths := [9, 40, 21, 12, 30], strict=True):
        decoder.prefill(single, rng.integers(256, size=length).tolist())
    batch, caches = decoder.join(singles, lengths, 50), []
    for rows in (range(5), [4, 1, 2, 3], [0, 1, 3], [0, 2], [1]):
        caches.append(batch.states[-1])
        batch, singles = decoder.select(batch, rows), [singles[row] for row in rows]
        for tokens in rng.integers(256, size=(2, len(rows), 1)).tolist():
            alone = [decoder.extend(x, [new])[0] for x, new in zip(singles, tokens, strict=True)]
            np.testing.assert_allclose(decoder.extend(batch, tokens), alone, atol=1e-4)
    # Padding on the left has to move once the longest sequence is gone.
    stayed = [np.shares_memory(caches[0], cache) for cache in (*caches[1:], batch.states[-1])]
    assert stayed == [True] * 3 + [kind == "group query"] * 2


@pytest.mark.parametrize("kind", ["group query", "windowed", "spelled out"])
def test_an_int8_cache_gives_nearly_the_same_logits(folders, kind):
    decoder = Decoder(folders(kind) / "model.onnx", {}, 1, int8_cache=True)
    tokens, sequence = byte_codec().encode(PROMPTS[1]).ids, decoder.start()
    for length in (300, 301, 302, 320):
        got, want = (
            decoder.prefill(sequence, tokens[:length]),
            Reference(kind).logits(tokens[:length]),
        )
        assert 0 < np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)
    assert sorted((x.dtype.name, x.shape[2:]) for x in sequence.states) == [
        *[("float32", (320, 1))] * 2,
        *[("int8", (320, 16))] * 2,
    ]
    plan = decoder._program.variants[0].executor.plan
    assert len(plan.caches) == 4


@pytest.mark.parametrize("kind", ["group query", "spelled out"])
def test_an_answer_outgrows_the_capacity_of_its_cache(folders, kind, monkeypatch):
    monkeypatch.setattr("octavo.generation.generator._MAX_RESERVED_TOKENS", 5)
    runs, extend = [], Decoder.extend
    monkeypatch.setattr(Decoder, "extend", lambda *x: runs.append(1) or extend(*x))
    text = oc.TextGenerator(folders(kind)).generate("Hi", 90, **GREEDY)
    assert text == Reference(kind).greedy("Hi", 90) and len(runs) <= 5


def test_a_later_turn_reads_only_what_is_new(generator, folders, steps):
    first = [{"role": "user", "content": PROMPTS[1]}]
    answer = {"role": "assistant", "content": generator.generate(first, 5, **GREEDY)}
    steps.clear()
    later = generator.generate([*first, answer, *QUESTION], 9, **GREEDY)
    assert sum(length for _, length in steps) < 80
    fresh = oc.TextGenerator(folders("group query"))
    assert later == fresh.generate([*first, answer, *QUESTION], 9, **GREEDY)


@pytest.mark.parametrize("kind", ["group query", "spelled out"])
def test_prompts_that_start_alike_go_back_in_place_but_not_within_a_batch(folders, kind):
    generator, reference = oc.TextGenerator(folders(kind)), Reference(kind)
    prompts = [PROMPTS[1][:length] + "? Why is that" for length in (200, 100, 110, 500, 30)]
    expected, caches = [reference.greedy(prompt, 6) for prompt in prompts], []
    for prompt, text in zip(prompts, expected, strict=True):
        assert generator.generate(prompt, 6, **GREEDY) == text
        caches.append(generator._latest[0][1].states[0])
    assert [*map(np.shares_memory, caches, caches[1:])] == [True, True, False, True]
    assert generator.generate(prompts, 6, **GREEDY) == expected


def test_streams_may_be_abandoned_or_interleaved(generator):
    expected = [generator.generate(prompt, 12, **GREEDY) for prompt in PROMPTS[1:3]]
    next(generator.stream(PROMPTS[1], 12, **GREEDY))
    streams = [generator.stream(prompt, 12, **GREEDY) for prompt in PROMPTS[1:3]]
    texts = [next(stream) for stream in streams]
    assert [text + "".join(rest) for text, rest in zip(texts, streams, strict=True)] == expected


@pytest.mark.parametrize(("runs", "kept"), [(2, 256), (3, 512), (4, 578), (9, 583)])
def test_ctrl_c_keeps_the_cache(generator, monkeypatch, steps, runs, kept):
    """It is noticed when native code returns, here from a chunk of the prompt or from a step."""
    left, call = iter(range(runs - 1, -99, -1)), Executor.call_native

    def interrupted(*arguments):
        if not (has_more := call(*arguments)) and next(left) == 0:
            raise KeyboardInterrupt
        return has_more

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Executor, "call_native", interrupted)
        generator.generate(PROMPTS[1], 20, drafts=False, **GREEDY)
    ((tokens, batch),) = generator._latest
    assert len(tokens) == batch.states[0].shape[2] == kept
    prompt = PROMPTS[1] + "And so on?"
    steps.clear()
    assert generator.generate(prompt, 6, **GREEDY) == Reference("group query").greedy(prompt, 6)
    assert sum(length for _, length in steps) <= len(prompt) + 5 - min(kept, 578)


def test_messages_go_through_the_chat_template(generator):
    text = "user: Why is snow white?<end>\nassistant: "
    expected = Reference("group query").greedy(text, 8)
    assert generator.generate(QUESTION, 8, **GREEDY) == expected
    tokens = byte_codec().encode(text).ids
    assert generator.generate([QUESTION, text, tokens], 8, **GREEDY) == [expected] * 3


def test_a_seed_repeats_a_run_whatever_came_before(generator):
    sample = partial(generator.generate, max_new_tokens=20, temperature=2, top_k=40, top_p=0.9)
    first = sample(PROMPTS[1], seed=1)
    assert sample(PROMPTS[1], seed=2) != first != sample(PROMPTS[1])
    assert sample(PROMPTS[1], seed=1) == first
    assert len(set(sample(["Hi"] * 3, seed=1))) == 3


def test_the_model_ends_at_its_own_token(folder, steps):
    tokens = byte_codec().encode("Hi").ids
    likeliest = int(Reference("group query").logits(tokens).argmax())
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [likeliest]}))
    assert oc.TextGenerator(folder).generate("Hi", temperature=0) == ""
    assert steps == [(1, 2)]


def test_the_context_bounds_prompt_and_answer(generator, steps):
    with pytest.raises(errors.InvalidValueError, match=r"has 700 tokens, but .* holds 700"):
        generator.stream("x" * CONTEXT)
    generator.generate("x" * (CONTEXT - 3), 10**12, **GREEDY)
    assert sum(length for _, length in steps) == CONTEXT - 1


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "the prompt is empty"),
        (None, {}, "a prompt is a str"),
        ("\ud800", {}, "not valid Unicode"),
        ([{"content": "x"}], {}, "a message is a dict"),
        ([{"role": "user", "content": None}], {}, "cannot render these messages"),
        ([300], {}, "300 is not one of the tokenizer's 257 tokens"),
        ("x", {"temperature": float("nan")}, "temperature is nan"),
        ("x", {"top_p": 1.5}, "top_p is 1.5, but must be a number from 0 to 1"),
        ("x", {"top_k": 0.5}, "top_k must be an integer"),
        ("x", {"max_new_tokens": -1}, "max_new_tokens is -1"),
        ("x", {"stop": [""]}, "none may be empty"),
        ("x", {"stop_tokens": ["<eot>"]}, "'<eot>' is not one of"),
        ("x", {"num_beams": 2}, "'num_beams', but it must be one of"),
    ],
)
def test_bad_arguments(generator, prompt, options, message):
    with pytest.raises(oc.OctavoError, match=message):
        generator.generate(prompt, **options)


def test_a_closed_generator_says_so(generator):
    stream = generator.stream("Hi", 200, **GREEDY)
    assert len(list(islice(stream, 5))) == 5
    generator.close()
    for use in (partial(generator.generate, "Hi"), partial(list, stream)):
        with pytest.raises(errors.ClosedError):
            use()


def test_files_may_be_apart_or_packed(folder, generator, tmp_path):
    expected = generator.generate(QUESTION, 6, **GREEDY)
    oc.pack(folder / "model.onnx", packed := tmp_path / "alone.octavo")
    with pytest.raises(errors.MissingFileError, match=r"no tokenizer\.json"):
        oc.TextGenerator(packed)
    assert oc.TextGenerator(packed, folder).generate(QUESTION, 6, **GREEDY) == expected
    bare = oc.TextGenerator(packed, byte_tokenizer())
    assert bare.context_length == CONTEXT and not bare.has_chat_template
    (folder / "onnx").mkdir()
    (folder / "model.onnx").rename(folder / "onnx/model_q4.onnx")
    assert oc.TextGenerator(str(folder)).generate(QUESTION, 6, **GREEDY) == expected
    shutil.copy(folder / "onnx/model_q4.onnx", folder / "onnx/model_q8.onnx")
    with pytest.raises(errors.InvalidValueError, match="has several models"):
        oc.TextGenerator(folder)


def test_a_hub_name_fetches_one_model(folder, generator, monkeypatch):
    hub, patterns = pytest.importorskip("huggingface_hub"), []

    def snapshot_download(repository, allow_patterns):
        assert repository == "owner/name"
        patterns.extend(allow_patterns)
        return folder

    (folder / "onnx").mkdir()
    (folder / "model.onnx").rename(folder / "onnx/model.onnx")
    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(hub, "list_repo_files", lambda _: ["onnx/model.onnx", "onnx/model_q4.onnx"])
    expected = generator.generate(QUESTION, 6, **GREEDY)
    for name in ("owner/name", "owner/name/onnx", "owner/name/onnx/model.onnx"):
        assert oc.TextGenerator(name).generate(QUESTION, 6, **GREEDY) == expected
    assert {pattern for pattern in patterns if not pattern.endswith((".json", ".jinja"))} == {
        "onnx/model.onnx*"
    }


def test_what_is_not_a_decoder_is_refused(folder):
    for missing in (folder / "none", "models/none.onnx"):
        with pytest.raises(errors.MissingFileError, match="does not exist"):
            oc.TextGenerator(missing)
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")
    with pytest.raises(errors.UnsupportedError, match="no integer input of tokens"):
        oc.TextGenerator(folder)
    for damaged in ("{", ""):
        (folder / "tokenizer_config.json").write_text(damaged)
        with pytest.raises(errors.InvalidModelError, match="not valid JSON"):
            oc.TextGenerator(folder)


def test_chat_keeps_a_conversation_and_spells_out_control_characters(folder, monkeypatch):
    asked, lines = [], iter(["one", "", "two", "/clear", "three", "/exit"])

    def stream(_, messages, **options):
        asked.append([message["content"] for message in messages])
        return iter(["a\x1b[2J", "\nb"])

    code, out, _ = octavo("chat", folder, "Hi", "--max-new-tokens", 9, "--kv-cache", "int8")
    assert code == 0 and len(out) > 1
    monkeypatch.setattr(oc.TextGenerator, "stream", stream)
    monkeypatch.setattr("builtins.input", lambda _: next(lines))
    assert octavo("chat", folder, "--system", "S") == (0, "a\\x1b[2J\nb\n" * 3, "")
    assert asked == [["S", "one"], ["S", "one", "a\x1b[2J\nb", "two"], ["S", "three"]]
