"""Build the language models that benchmarks.generation takes, each in a folder of its own.

A folder has what onnxruntime-genai's builder writes for 4-bit weights, and `q4_0.gguf` from
llama.cpp's own quantizer. Both have blocks of 32. "llama-1b" has the layers of Llama 3.2 1B with
seeded weights, and SmolLM2's vocabulary.
"""

import argparse
import ctypes
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def smollm_checkpoint() -> Path:
    files = ["config.json", "model.safetensors", *TOKENIZER_FILES]
    return Path(snapshot_download(SMOLLM, allow_patterns=files))


def copy_tokenizer(folder: Path) -> None:
    source = smollm_checkpoint()
    for name in TOKENIZER_FILES:
        shutil.copyfile(source / name, folder / name)


def write_seeded_llama(folder: Path) -> Path:
    config = _config(smollm_checkpoint()) | LLAMA_1B
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,)),
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (hidden, hidden)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, hidden)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, hidden)),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{number}.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(0)

    def weights(shape: tuple[int, ...]) -> Any:
        values = np.ones(shape) if len(shape) == 1 else (rng.random(shape, np.float32) - 0.5) * 0.06
        return values.astype(ml_dtypes.bfloat16)

    tensors = {f"model.{name}.weight": weights(shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    copy_tokenizer(folder)
    return folder


def write_onnx(checkpoint: Path, folder: Path, precision: str) -> None:
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    command += ["-i", checkpoint.resolve(), "-o", folder.resolve(), "-p", precision, "-e", "cpu"]
    command += ["--extra_options", "hf_token=false"]
    with tempfile.TemporaryDirectory() as scratch:
        result = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"the model builder failed:\n{result.stderr[-2000:]}")


def write_gguf(checkpoint: Path, path: Path) -> None:
    import llama_cpp

    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    parameters.pure = True  # The embeddings too, as in the ONNX model.
    with tempfile.TemporaryDirectory() as scratch:
        _write_float_gguf(checkpoint, source := Path(scratch) / "float.gguf")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(parameters)):
            sys.exit("llama.cpp could not quantize the model")


def _write_float_gguf(checkpoint: Path, path: Path) -> None:
    """The benchmark feeds token numbers, so the file needs no tokenizer."""
    import gguf

    config = _config(checkpoint)
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(float(config["rope_theta"]))
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, array in load_file(checkpoint / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring pairs, and transformers the two halves of a head.
            array = array.reshape(count, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, (".weight",)), array.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _config(checkpoint: Path) -> dict[str, Any]:
    return json.loads((checkpoint / "config.json").read_text())


def main() -> None:
    checkpoints = {"smollm": lambda _: smollm_checkpoint(), "llama-1b": write_seeded_llama}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--only", choices=checkpoints)
    args = parser.parse_args()
    for name in [args.only] if args.only else checkpoints:
        folder = args.models / name
        if (folder / "q4_0.gguf").exists():
            continue
        with tempfile.TemporaryDirectory() as scratch:
            checkpoint = checkpoints[name](Path(scratch))
            write_onnx(checkpoint, folder, "int4")
            write_gguf(checkpoint, folder / "q4_0.partial")
        (folder / "q4_0.partial").rename(folder / "q4_0.gguf")


if __name__ == "__main__":
    main()
