"""Tiny language models with seeded weights, in the forms that exporters give, and a tokenizer."""

import json

import numpy as np
import onnx
import onnxruntime
from tokenizers import Tokenizer

END, VOCABULARY, CONTEXT = 256, 257, 700
TEMPLATE = """\
{% for message in messages %}
{{ message.role }}: {{ message.content + eos_token }}
{% endfor %}
{% if add_generation_prompt %}assistant: {% endif %}"""

# As onnxruntime-genai's builder writes a decoder: the mask gives lengths, the head size is free.
GROUP_QUERY = """
    g (int64[B, S] input_ids, int64[B, T] attention_mask, float[B, 1, P, D] past_key,
       float[B, 1, P, D] past_value)
    => (float[B, S, 257] logits, float[B, 1, T, D] present_key, float[B, 1, T, D] present_value) {
        x = Gather(embeddings, input_ids)
        counts = ReduceSum<keepdims = 0>(attention_mask, ones)
        lasts = Sub(counts, ones)
        last = Cast<to = 6>(lasts)
        shape = Shape<start = 1>(attention_mask)
        total = Cast<to = 6>(shape)
        qkv = MatMul(x, projection)
        y, present_key, present_value = com.microsoft.GroupQueryAttention<
            num_heads = 2, kv_num_heads = 1, do_rotary = 1 WINDOW
        >(qkv, "", "", past_key, past_value, last, total, cos, sin)
        h = Add(x, y)
        logits = MatMul(h, head)
    }"""
WINDOW = ", local_window_size = 12, sliding_window_cache = 1"

# As PyTorch writes one: spelled out, with positions, and with names that say nothing.
SPELLED_OUT = """
    g (int64[B, S] in0, int64[B, T] in1, int64[B, S] in2, float[B, 2, P, 16] in3,
       float[B, 2, P, 16] in4)
    => (float[B, S, 257] out0, float[B, 2, T, 16] out1, float[B, 2, T, 16] out2) {
        tokens = Gather(embeddings, in0)
        places = Gather(positions, in2)
        x = Add(tokens, places)
        split = Reshape(x, heads)
        q = Transpose<perm = [0, 2, 1, 3]>(split)
        k = Sin(q)
        past = Concat<axis = -2>(in3)
        out2 = Concat<axis = -2>(past, k)
        out1 = Concat<axis = -2>(in4, q)
        kt = Transpose<perm = [0, 1, 3, 2]>(out2)
        scores = MatMul(q, kt)
        ranks = CumSum(in1, one)
        key_ranks = Unsqueeze(ranks, key_axes)
        query_places = Unsqueeze(in2, query_axes)
        query_ranks = Add(query_places, one)
        is_earlier = LessOrEqual(key_ranks, query_ranks)
        mask = Unsqueeze(in1, key_axes)
        is_token = Cast<to = 9>(mask)
        keep = And(is_earlier, is_token)
        masked = Where(keep, scores, lowest)
        weights = Softmax(masked)
        weighed = MatMul(weights, out1)
        moved = Transpose<perm = [0, 2, 1, 3]>(weighed)
        y = Reshape(moved, merged)
        h = Add(x, y)
        out0 = MatMul(h, head)
    }"""

# LongRoPE: the rotary tables change once the sequence passes 20 tokens.
_SWITCH = """
        is_long = Greater(shape, twenty)
        cosines = If(is_long) <
            then_branch = long () => (float[700, 8] a) { a = Neg(cos) },
            else_branch = short () => (float[700, 8] b) { b = Identity(cos) }>
        qkv ="""

KINDS = {
    "group query": GROUP_QUERY.replace("WINDOW", ""),
    "windowed": GROUP_QUERY.replace("WINDOW", WINDOW),
    "spelled out": SPELLED_OUT,
    "switching": GROUP_QUERY.replace("WINDOW", "")
    .replace("total, cos", "total, cosines")
    .replace("\n        qkv =", _SWITCH),
    "stateless": """g (int64[B, S] input_ids) => (float[B, S, 257] logits) {
        x = Gather(embeddings, input_ids)
        sums = CumSum(x, one)
        h = Sin(sums)
        logits = MatMul(h, head)
    }""",
}


def decoder(kind):
    rng, text = np.random.default_rng(0), KINDS[kind]
    angles = np.arange(CONTEXT)[:, None] / 100 ** (np.arange(8) / 8)
    floats = {
        "embeddings": rng.standard_normal((VOCABULARY, 32)),
        "positions": rng.standard_normal((CONTEXT, 32)),
        "projection": rng.standard_normal((32, 64)) / 3,
        "head": rng.standard_normal((32, VOCABULARY)) / 3,
        "cos": np.cos(angles),
        "sin": np.sin(angles),
        "lowest": np.finfo(np.float32).min,
    }
    integers = {"one": 1, "ones": [1], "twenty": [20], "key_axes": [1, 2], "query_axes": [1, 3]}
    integers |= {"heads": [0, 0, 2, 16], "merged": [0, 0, 32]}
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]> {text}'
    )
    for constants, dtype in ((floats, np.float32), (integers, np.int64)):
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.array(data, dtype), name)
            for name, data in constants.items()
            if name in text
        )
    return model


def tokenizer_of(model, splitter, special_token):
    """It is made from JSON, which every version of `tokenizers` reads."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = {"id": len(model["vocab"]), "content": special_token, "special": True, **flags}
    parts = {"model": model, "pre_tokenizer": splitter, "decoder": splitter}
    return Tokenizer.from_str(json.dumps({"version": "1.0", "added_tokens": [added], **parts}))


def byte_tokenizer():
    """Each byte is a token, so that a character may take several."""
    alphabet = [*range(33, 127), *range(161, 173), *range(174, 324)]
    model = {"type": "BPE", "vocab": {chr(x): i for i, x in enumerate(alphabet)}, "merges": []}
    splitter = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return tokenizer_of(model, splitter, "<end>")


def byte_codec():
    """What encodes and decodes, which from version 1 of `tokenizers` is a compiled tokenizer."""
    tokenizer = byte_tokenizer()
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def write_folder(folder, kind):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(decoder(kind), folder / "model.onnx")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "eos_token": {"content": "<end>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": CONTEXT}))
    if kind == "switching":
        builder_settings = {"model": {"decoder": {"head_size": 16}}}
        (folder / "genai_config.json").write_text(json.dumps(builder_settings))
    return folder


class Reference:
    """ONNX Runtime, given the whole sequence at each step."""

    def __init__(self, kind):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._session = onnxruntime.InferenceSession(decoder(kind).SerializeToString(), options)
        self._kind = kind

    def logits(self, tokens):
        ids = np.array([tokens])
        feeds, heads, rows = [ids, np.ones_like(ids)], 1, 12 if self._kind == "windowed" else 0
        if self._kind == "spelled out":
            feeds, heads = [*feeds, np.arange(len(tokens))[None]], 2
        feeds += [np.zeros((1, heads, rows, 16), np.float32)] * 2
        names = [port.name for port in self._session.get_inputs()]
        return self._session.run(None, dict(zip(names, feeds, strict=False)))[0][0, -1]

    def greedy(self, text, count):
        tokens = byte_codec().encode(text).ids
        for _ in range(count):
            tokens.append(int(self.logits(tokens).argmax()))
        return byte_codec().decode(tokens[-count:])
