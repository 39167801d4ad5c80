"""Check text generation on real exports. Nothing is timed.

"greedy" compares the float SmolLM2's text with that of transformers, alone and in a batch.
"families" compares small models from onnxruntime-genai's builder, with seeded weights, with ONNX
Runtime, far past the sliding windows that Qwen2 and Gemma 2 get from it, and checks that drafts
leave their text as it is. "perplexity" is what an int8 cache costs the 4-bit SmolLM2.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
import transformers

import octavo as oc
from benchmarks.language_models import copy_tokenizer, smollm_checkpoint, write_onnx
from octavo.generation.decoder import Decoder

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Once upon a time, in a village at the foot of a mountain, there lived an old clockmaker who",
    topics["assert"][:1500],
]
WINDOW, TOLERANCE = 24, 1e-4
SMALL = {
    **{"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "vocab_size": 512},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512},
    **{"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2, "initializer_range": 0.08},
}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen2": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 0},
    "qwen3": {"head_dim": 64},
    "gemma2": {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": WINDOW},
    "phi3": {"sliding_window": WINDOW, "original_max_position_embeddings": 512},
}


def greedy(scratch: Path) -> bool:
    checkpoint, count = smollm_checkpoint(), 40
    write_onnx(checkpoint, scratch, "fp32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    expected = []
    for prompt in PROMPTS:
        given = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**given, max_new_tokens=count, do_sample=False)[0]
        expected.append(tokenizer.decode(tokens[given.input_ids.shape[1] :], True))
    with oc.TextGenerator(scratch) as generator:
        alone = [generator.generate(prompt, count, temperature=0) for prompt in PROMPTS]
        together = generator.generate(PROMPTS, count, temperature=0)
    print(f"greedy: alone {alone == expected}, in a batch {together == expected}")
    return alone == together == expected


def families(scratch: Path) -> bool:
    errors, kept = [], []
    tokens = np.random.default_rng(0).integers(3, SMALL["vocab_size"], 5 * WINDOW).tolist()
    for family, settings in FAMILIES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SMALL, **settings)
        checkpoint, folder = scratch / f"{family} checkpoint", scratch / family
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(checkpoint)
        copy_tokenizer(checkpoint)
        write_onnx(checkpoint, folder, "fp32")
        decoder = Decoder(folder / "model.onnx", {"head_size": 64}, None, int8_cache=False)
        sequence, lengths = decoder.start(), range(2 * WINDOW, len(tokens) + 1)
        logits = np.stack([decoder.prefill(sequence, tokens[:length]) for length in lengths])
        expected = _all_logits(folder / "model.onnx", tokens)[lengths[0] - 1 :]
        errors.append(abs(logits - expected).max() / abs(expected).max())
        print(f"{family}: logits differ from ONNX Runtime's by {errors[-1]:.1e} of the largest")
        with oc.TextGenerator(folder) as generator:
            generate = partial(generator.generate, tokens, 380, temperature=0, ignore_eos=True)
            kept.append(generate(drafts=True) == generate(drafts=False))
        print(f"{family}: takes drafts {decoder.takes_drafts}, with the same text {kept[-1]}")
    return all(kept) and all(error < TOLERANCE for error in errors)


def _all_logits(model: Path, tokens: list[int]) -> Any:
    """A windowed cache is a buffer, so every past is given room for all the tokens."""
    session, ids = ort.InferenceSession(model), np.array([tokens])
    controls = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    controls["position_ids"] = np.arange(len(tokens))[None]
    past = np.zeros((1, SMALL["num_key_value_heads"], len(tokens), 64), np.float32)
    feeds = {port.name: controls.get(port.name, past) for port in session.get_inputs()}
    return session.run(["logits"], feeds)[0][0]


def perplexity(scratch: Path) -> bool:
    """Four passages of 1,024 tokens from Python's language reference, decoded token by token."""
    write_onnx(smollm_checkpoint(), scratch, "int4")
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm_checkpoint())
    names = ("assignment", "execmodel", "formatstrings", "import")
    passages = np.array([tokenizer(topics[name]).input_ids[:1024] for name in names])
    results = []
    for int8_cache in (False, True):
        decoder = Decoder(scratch / "model.onnx", {"head_size": 64}, None, int8_cache=int8_cache)
        batch, losses = decoder.join([decoder.start()] * len(names), [0] * len(names)), []
        for tokens, following in zip(passages.T, passages.T[1:], strict=False):
            logits = decoder.extend(batch, tokens[:, None].tolist())
            logits -= logits.max(axis=1, keepdims=True)
            losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[range(4), following])
        results.append(np.exp(np.mean(losses)))
    print("perplexity: {:.3f} with a float32 cache, {:.3f} with int8".format(*results))
    return bool(results[1] < 1.02 * results[0])


def main() -> None:
    checks = {check.__name__: check for check in (greedy, families, perplexity)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=checks)
    only, failed = parser.parse_args().only, []
    for name in [only] if only else checks:
        with tempfile.TemporaryDirectory() as scratch:
            if not checks[name](Path(scratch)):
                failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
