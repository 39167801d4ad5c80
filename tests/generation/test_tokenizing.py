"""Streams of text, and chat templates."""

import json

import pytest
from support.decoders import byte_codec, byte_tokenizer, tokenizer_of
from tokenizers import Tokenizer

from octavo.errors import InvalidModelError, InvalidValueError
from octavo.generation.chat_template import ChatTemplate
from octavo.generation.model_files import SideFiles
from octavo.generation.tokenizing import TextStream, Vocabulary


def pieces(tokenizer, prompt, tokens, stops=()):
    stream = TextStream(Vocabulary(tokenizer, SideFiles()), prompt, stops)
    added = [stream.add(token) for token in tokens if not stream.is_stopped]
    return list(filter(None, [*added, stream.finish()]))


def byte_pieces(text, stops=(), cut=None):
    prompt, tokens = (byte_codec().encode(part).ids for part in ("日本", text))
    return pieces(byte_tokenizer(), prompt, tokens[:cut], stops)


def test_characters_are_never_split():
    assert byte_pieces("aé語<end>🙂") == ["a", "é", "語", "🙂"]
    assert byte_pieces("a🙂", cut=-1) == ["a", "\N{REPLACEMENT CHARACTER}"]


def test_text_is_held_back_while_it_may_be_a_stop_string():
    assert byte_pieces("a\n\nb\n\n\nQ: c", ["\n\nQ:", "zz"]) == ["a", "\n\nb", "\n"]
    assert byte_pieces("abz", ["zz"]) == ["a", "b", "z"]


def test_a_word_keeps_the_space_that_starts_it():
    model = {"type": "WordLevel", "vocab": {"▁a": 0, "▁b": 1, "c": 2}, "unk_token": "c"}
    splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    tokenizer = tokenizer_of(model, splitter, "<s>")
    assert pieces(tokenizer, [0], [1, 2, 3, 0]) == [" b", "c", " a"]


def test_a_prompt_is_neither_cut_nor_padded(tmp_path):
    saved = json.loads(byte_tokenizer().to_str())
    cut = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    pad = {"direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    saved |= {"truncation": cut, "padding": {"strategy": {"Fixed": 9}, **pad}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    assert Vocabulary(tmp_path, SideFiles()).encode("abcd", {}) == [64, 65, 66, 67]
    own = Tokenizer.from_str(json.dumps(saved))
    compiled = [own.compile()] if hasattr(own, "compile") else []  # From version 1 on.
    for given in (own, *compiled):
        assert Vocabulary(given, SideFiles()).encode("abcd", {}) == [64, 65, 66, 67]
    assert own.padding and own.truncation


def test_templates_have_the_dialect_of_transformers():
    source = """\
  {% for m in messages %}
{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}
  {% endfor %}
{{ bos_token }}{{ strftime_now("%%") }}{{ thinking }}"""
    template = ChatTemplate(source, {"bos_token": "<s>"})
    assert template.render([{"a": "<é>"}, {}], {"thinking": 1}) == '{"a": "<é>"}<s>%1'


@pytest.mark.parametrize(
    "source",
    ["{{ ''.__class__.__mro__ }}", "{{ messages.append(1) }}", "{{ raise_exception('no') }}"],
)
def test_a_template_is_data(source):
    with pytest.raises(InvalidValueError, match="cannot render"):
        ChatTemplate(source, {}).render([], {})
    with pytest.raises(InvalidModelError, match="malformed"):
        ChatTemplate(source[:-2], {})
